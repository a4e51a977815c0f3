"""Measures how many of the planted bugs parity catches and explains: python -m tests.planted.catch_rate"""

import sys
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from parity.jobs.check.checker import Checker
from parity.jobs.check.run import run_check
from parity.jobs.request import Request
from tests.planted import nmse
from tests.planted.table import MANIFEST, PLANTED, TIMEOUT, build

BUGS = [name for name, planted in PLANTED.items() if planted.is_bug]
SOUND = [name for name, planted in PLANTED.items() if not planted.is_bug]


@dataclass(frozen=True)
class Measured:
    results: dict
    pass_nmse: set

    @property
    def missed(self):
        return [name for name in BUGS if not PLANTED[name].is_caught(self.results[name])]

    @property
    def convicted(self):
        return [name for name in SOUND if self.results[name].verdict in ("wrong", "crashed")]

    @property
    def misdiagnosed(self):
        return [name for name, planted in PLANTED.items() if not planted.is_explained(self.results[name])]

    def table(self):
        def share(names, among, wanted=True):
            return f"{sum((name in names) == wanted for name in among)} of {len(among)}"

        warned = [name for name in BUGS if PLANTED[name].cause == "warning"]
        failing = [name for name in BUGS if name not in (*self.missed, *warned)]
        convicted = [name for name in BUGS if self.results[name].verdict in ("wrong", "crashed")]
        matmuls = [name for name in convicted if self.results[name].op.startswith("matmul")]
        rows = {
            "Bugs that fail the check": f"{share(failing, BUGS)}; {len(warned)} more get a warning and exit 0",
            "Bugs called `wrong` or `crashed`": share(convicted, BUGS),
            "Matmuls among those that pass at NMSE 5e-4 on uniform inputs": share(self.pass_nmse, matmuls),
            "Bugs given the right cause": share(self.misdiagnosed, BUGS, False),
            "Correct kernels called `wrong` or `crashed`": share(self.convicted, SOUND),
            "Correct kernels given the expected cause": share(self.misdiagnosed, SOUND, False),
        }
        return "\n".join(["| Planted kernels | Result |", "|---|---|", *(f"| {a} | {b} |" for a, b in rows.items())])


def measure():
    with (
        TemporaryDirectory() as folder,
        Checker(Request.of(kernels=MANIFEST, lib=build(folder), timeout=TIMEOUT)) as checker,
    ):
        results = {result.kernel: result for result in run_check(checker).results}
        (only_build,) = checker.lineup.builds(())
        passing = {it.name for it in checker.kernels if nmse.passes(checker.subject(it, only_build))}
    return Measured(results, passing)


def main():
    measured = measure()
    width = max(map(len, PLANTED))
    for name, planted in PLANTED.items():
        result, kind = measured.results[name], "bug" if planted.is_bug else "correct"
        cause = result.cause or "warning" * bool(result.warnings)
        notes = "passes NMSE" * (planted.is_bug and name in measured.pass_nmse)
        notes += f"  EXPECTED {planted.verdict} {planted.cause}" * (name in measured.misdiagnosed)
        print(f"{name:{width}}  {kind:8}{result.verdict:13}{cause:27}{notes}".rstrip())
    print(f"\n{measured.table()}")
    return bool(measured.missed or measured.convicted or measured.misdiagnosed)


if __name__ == "__main__":
    sys.exit(main())
