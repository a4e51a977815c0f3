"""Sets parity's verdicts beside the fuzzer's findings, and counts them."""

from dataclasses import dataclass

from tests.mutants.checker import Verdict
from tests.mutants.mutator import Mutant
from tests.mutants.witnesses import Finding


@dataclass(frozen=True)
class Outcome:
    mutant: Mutant
    finding: Finding
    verdict: Verdict
    unmutated: str  # the verdict of the kernel as written
    reason: str | None  # from equivalent.toml

    @property
    def convicted(self):
        return self.verdict.verdict in ("wrong", "crashed")

    @property
    def told_apart(self):
        return self.unmutated == "exact" and self.verdict.verdict in ("rounding", "approximate")

    @property
    def status(self):
        if self.convicted:
            return "convicted" if self.finding.changes == "output" else "disputed"
        if self.finding.changes == "nothing":
            return "equivalent" if self.reason else "unlisted"
        return "missed" if self.finding.changes == "output" else "rounding"


def tally(outcomes):
    """A conviction counts only where the fuzzer has a witness, so the denominator does not depend on parity."""
    return {
        "mutants": len(outcomes),
        "change nothing": sum(it.finding.changes == "nothing" for it in outcomes),
        "change only rounding": sum(it.finding.changes == "rounding" for it in outcomes),
        "change an output": sum(it.finding.changes == "output" for it in outcomes),
        "convicted": sum(it.status == "convicted" for it in outcomes),
        "missed": sum(it.status == "missed" for it in outcomes),
    }


def tally_by_kernel(outcomes):
    kernels = sorted({it.mutant.kernel for it in outcomes})
    by_kernel = {kernel: tally([it for it in outcomes if it.mutant.kernel == kernel]) for kernel in kernels}
    return by_kernel | {"all": tally(outcomes)}


def told_apart(outcomes):
    """The survivors whose verdict fell from exact, by what they change."""
    changes = [it.finding.changes for it in outcomes if it.told_apart]
    return {kind: changes.count(kind) for kind in ("nothing", "rounding", "output")}
