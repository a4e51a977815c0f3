"""The share of mechanical mutants of correct kernels that parity convicts.

A differential fuzzer, not parity, says which mutants change an output. The exit status is 1 if an unmutated kernel
fails, or if a survivor has neither a witness nor a reason in equivalent.toml. A miss lowers the figure only.
"""

import argparse
import os
import sys
from fnmatch import fnmatch
from pathlib import Path

from tests.mutants import checker, printing, witnesses
from tests.mutants.mutator import shuffled_mutants
from tests.mutants.outcomes import Outcome

SAMPLE = 360


def parse_arguments(argv):
    parser = argparse.ArgumentParser(prog="python -m tests.mutants.catch_rate", description=__doc__)
    parser.add_argument("--only", metavar="GLOB", default="*", help="the kernels, or the mutants' keys, to check")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes; default: the cores")
    parser.add_argument("--effort", default=argparse.SUPPRESS, help="passed to parity.check")
    parser.add_argument("--json", metavar="FILE", type=Path, help="write every mutant's outcome here")
    parser.add_argument("--refuzz", action="store_true", help="look for witnesses again, and rewrite witnesses.json")
    return parser.parse_args(argv)


def main(argv=None):
    arguments = parse_arguments(argv)
    options = {}
    if "effort" in arguments:
        options["effort"] = int(arguments.effort) if arguments.effort.isdigit() else arguments.effort
    sample = shuffled_mutants()[:SAMPLE]
    mutants = [it for it in sample if fnmatch(it.kernel, arguments.only) or fnmatch(it.key, arguments.only)]
    mutants.sort(key=lambda it: (it.kernel, it.line, it.key))
    if not mutants:
        sys.exit(f"No kernel or mutant matches {arguments.only}")

    unmutated = checker.check_originals(sorted({it.kernel for it in mutants}), **options)
    for kernel, (verdict, _, detail) in unmutated.items():
        if verdict not in ("exact", "rounding"):
            sys.exit(f"{kernel} is {verdict} without any mutation: {detail}")

    findings = witnesses.findings(sample, mutants, arguments.jobs, arguments.refuzz)
    verdicts = checker.check_mutants(mutants, arguments.jobs, **options)
    reasons = witnesses.reasons()
    outcomes = [
        Outcome(it, findings[it.key], verdicts[it.key], unmutated[it.kernel].verdict, reasons.get(it.key))
        for it in mutants
    ]
    print(printing.as_text(outcomes))
    if arguments.json:
        arguments.json.write_text(printing.as_json(outcomes) + "\n")
    return int(any(it.status == "unlisted" for it in outcomes))


if __name__ == "__main__":
    sys.exit(main())
