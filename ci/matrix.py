"""Reads the ISA table for CI.

matrix.py jobs       the GitHub Actions matrix, as JSON
matrix.py runnable   the builds that this CPU can run, emulate or model once the cross tools are installed
matrix.py native     the builds that it runs itself
"""

import json
import sys

from parity.native.isa import Isa, isa_rows, isas

RUNNERS = {"x86_64": "ubuntu-24.04", "aarch64": "ubuntu-24.04-arm"}


def can_run(isa: Isa) -> bool:
    return isa.is_native or bool(isa.qemu_cpu) or bool(isa.model and can_run(isa_rows()[isa.model]))


def answer(question: str) -> str:
    if question == "jobs":
        jobs = [
            {"isa": isa.name, "cc": cc, "os": RUNNERS[isa.arch]} for isa in isas().values() for cc in ("gcc", "clang")
        ]
        return json.dumps({"include": jobs})
    wanted = {"runnable": can_run, "native": lambda isa: isa.is_native}[question]
    return ",".join(isa.name for isa in isas().values() if wanted(isa))


if __name__ == "__main__":
    print(answer(sys.argv[1]))
