"""Keeps each run's outcome in the build's folder, and makes the table of a set from them."""

import tomllib
from collections import Counter
from pathlib import Path

import msgspec

from bench.ggml_mutants.build import Build
from bench.ggml_mutants.mutants import Mutant
from bench.ggml_mutants.tools import TOOLS, UNMUTATED, Outcome

LABELS = Path(__file__).with_name("unnoticed.toml")
HARMLESS = ("equivalent", "unreachable")


def save(build: Build, tool: str, name: str, outcome: Outcome) -> None:
    (build.folder / tool).mkdir(exist_ok=True)
    (build.folder / tool / f"{name}.json").write_bytes(msgspec.json.encode(outcome))


def load(build: Build, tool: str, name: str) -> Outcome | None:
    path = build.folder / tool / f"{name}.json"
    return msgspec.json.decode(path.read_bytes(), type=Outcome) if path.exists() else None


def verdict(build: Build, tool: str, mutant: Mutant) -> str:
    outcome = load(build, tool, mutant.name)
    return outcome.verdict if outcome else "not run"


def effect(build: Build, mutant: Mutant) -> str:
    """`noticed` by a tool, or else the mutant's label. One that is `unlabelled` counts against both tools."""
    if any(verdict(build, tool, mutant) in ("convicted", "other bits") for tool in TOOLS):
        return "noticed"
    labels = tomllib.loads(LABELS.read_text())
    return next((label for label, reasons in labels.items() if str(mutant) in reasons), "unlabelled")


def table(build: Build, mutants: list[Mutant]) -> str:
    """Markdown: what each tool did with the mutants that change an output, and then each one that a tool missed."""
    effects = {mutant: effect(build, mutant) for mutant in mutants}
    harmful = [mutant for mutant in mutants if effects[mutant] not in HARMLESS]
    counts = ", ".join(f"{count} {label}" for label, count in Counter(effects.values()).most_common())
    lines = [f"{len(mutants)} mutants: {counts}.", ""]
    lines += [f"| Tool | Of {len(harmful)} that change an output | CPU seconds of a whole run |", "|---|---|---|"]
    for tool in TOOLS:
        verdicts = Counter(verdict(build, tool, mutant) for mutant in harmful)
        shares = ", ".join(f"{count} {word} ({count / len(harmful):.0%})" for word, count in verdicts.most_common())
        whole = load(build, tool, UNMUTATED)
        cost = f"{whole.cpu_seconds:.0f}, {whole.verdict} {whole.evidence}" if whole else "not run"
        lines.append(f"| {tool} | {shares} | {cost} |")
    lines += ["", f"| Mutant | Effect | {' | '.join(TOOLS)} |", "|---|---|---|---|"]
    for mutant in harmful:
        row = [verdict(build, tool, mutant) for tool in TOOLS]
        if set(row) != {"convicted"}:
            escaped = str(mutant).replace("|", r"\|")
            lines.append(f"| `{escaped}` | {effects[mutant]} | {' | '.join(row)} |")
    return "\n".join(lines)
