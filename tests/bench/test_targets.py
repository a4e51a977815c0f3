import json
import runpy

import pytest

from parity.jobs.bench.options import SHAPES, parse_shapes
from parity.locate import ROOT

main = runpy.run_path(str(ROOT / "bench/targets.py"))["main"]
Q4_0 = "gemm_packed Q4_0 at 32 and 256, avx512vnni, 2x: "


def report(folder, ratios, build="avx512vnni", peer="llama.cpp"):
    cells = [(tokens, shape) for tokens in (32, 256) for shape in parse_shapes(SHAPES)]
    shared = {"kernel": "gemm_packed_q4_0_q8_0", "section": "matmul", "type": "Q4_0", "memory_share": None}
    results = [
        {**shared, **shape._asdict(), "build": build, "tokens": tokens, "ratio": ratio}
        for (tokens, shape), ratio in zip(cells, ratios, strict=False)
    ]
    (folder / "bench.json").write_text(json.dumps({"builds": [{"build": build, "peer": peer}], "results": results}))
    return [str(folder / "bench.json")]


@pytest.mark.parametrize(
    ("ratios", "setting", "verdict", "status"),
    [
        ([2] * 6, {}, "met; avx512vnni: 2.00", 0),
        ([9] * 5 + [1.9], {}, "missed", 1),
        ([9] * 5, {}, "partly measured", 1),
        ([0.5] * 6, {"build": "avx512"}, "not measured; avx512: 0.50", 1),
        ([9] * 6, {"peer": "our scalar code"}, "not measured\n", 1),
    ],
)
def test_only_its_own_build_at_every_shape_meets_a_target(tmp_path, capsys, ratios, setting, verdict, status):
    assert main(report(tmp_path, ratios, **setting)) == status
    assert Q4_0 + verdict in capsys.readouterr().out
