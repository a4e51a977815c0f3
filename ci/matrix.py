"""Reads the table of targets for CI.

matrix.py jobs       the GitHub Actions matrix, as JSON
matrix.py runners    a GitHub runner for each architecture, as JSON
matrix.py runnable   the builds that this CPU can run, emulate or model once the cross tools are installed
matrix.py native     the builds that it runs itself
"""

import json
import sys

from parity.native.targets import ARCHITECTURES, Isa, isa_rows, isas

RUNNERS = {name: it.ci_runner for name, it in ARCHITECTURES.items() if it.ci_runner}


def can_run(isa: Isa) -> bool:
    return isa.is_native or bool(isa.qemu_cpu) or bool(isa.model and can_run(isa_rows()[isa.model]))


def answer(question: str) -> str:
    if question == "jobs":
        jobs = [
            {"isa": isa.name, "cc": cc, "os": RUNNERS[isa.arch]} for isa in isas().values() for cc in ("gcc", "clang")
        ]
        return json.dumps({"include": jobs})
    if question == "runners":
        return json.dumps(list(RUNNERS.values()))
    wanted = {"runnable": can_run, "native": lambda isa: isa.is_native}[question]
    return ",".join(isa.name for isa in isas().values() if wanted(isa))


if __name__ == "__main__":
    print(answer(sys.argv[1]))
