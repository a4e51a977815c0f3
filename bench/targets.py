"""Holds the results of `parity bench --llama DIR --json FILE` to the project's speed targets.

    python bench/targets.py bench.json [more.json ...]

A target is met if every shape meets it. Exits 1 if one is missed, or if none was measured.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from parity.jobs.bench.options import SHAPES

Result = dict[str, Any]
LEAST_MEMORY_SHARE = 0.9


@dataclass(frozen=True)
class Target:
    form: str  # gemm_packed or gemm_nt
    types: str
    tokens: tuple[int, ...]
    build: str
    ratio: float

    def takes(self, it: Result, build: str) -> bool:
        wanted = it["type"] in self.types.split() and it["tokens"] in self.tokens
        return wanted and it["kernel"].startswith(self.form) and it["build"] == build

    def verdict(self, results: list[Result]) -> str:
        if not all(it["ratio"] >= self.ratio or (it["memory_share"] or 0) >= LEAST_MEMORY_SHARE for it in results):
            return "missed"
        cells = {(it["type"], it["tokens"], it["rows"], it["k"]) for it in results}
        whole = len(self.types.split()) * len(self.tokens) * len(SHAPES.split(","))
        return "met" if len(cells) == whole else "partly measured" if cells else "not measured"


TARGETS = (
    Target("gemm_packed", "Q8_0 Q5_0", (32, 256), "avx512vnni", 4),
    Target("gemm_nt", "Q8_0 Q5_0", (256,), "avx512vnni", 3),
    Target("gemm_packed", "Q4_0", (32, 256), "avx512vnni", 2),
    Target("gemm_packed", "Q4_K Q5_K Q6_K", (32, 256), "avx512vnni", 1),
    Target("gemm_packed", "Q8_0 Q5_0 Q4_0", (32, 256), "avx2", 1.3),
    Target("gemm_packed", "Q8_0 Q5_0 Q4_0 Q4_K Q5_K Q6_K", (1,), "avx512vnni", 1.2),
)


def against_llama(path: str) -> list[Result]:
    report = json.loads(Path(path).read_text())
    builds = {it["build"] for it in report["builds"] if (it["peer"] or "").startswith("llama.cpp")}
    timed = (it for it in report["results"] if it["build"] in builds and it["ratio"] and it["section"] == "matmul")
    return [it for it in timed if f"{it['rows']}x{it['k']}" in SHAPES.split(",")]


def summary(results: list[Result]) -> str:
    ratios = [it["ratio"] for it in results]
    return f"{geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main(paths: list[str]) -> int:
    results, verdicts = [it for path in paths for it in against_llama(path)], []
    for target in TARGETS:
        own = [it for it in results if target.takes(it, target.build)]
        nearest = own or [it for it in results if target.takes(it, target.build.removesuffix("vnni"))]
        verdicts.append(target.verdict(own))
        figure = f"; {nearest[0]['build']}: {summary(nearest)}" if nearest else ""
        work = f"{target.form} {target.types} at {' and '.join(map(str, target.tokens))}"
        print(f"{work}, {target.build}, {target.ratio}x: {verdicts[-1]}{figure}")
    packed = [it for it in results if it["kernel"].startswith("gemm_packed")]
    others = [it for it in packed if not any(target.takes(it, target.build) for target in TARGETS)]
    for build in dict.fromkeys(it["build"] for it in others):
        own = [it for it in others if it["build"] == build]
        verdicts.append("met" if geometric_mean(it["ratio"] for it in own) >= 1 else "missed")
        print(f"{len(own)} other gemm_packed results, {build}, 1x on average: {verdicts[-1]}; {summary(own)}")
    return 0 if "met" in verdicts and "missed" not in verdicts else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
