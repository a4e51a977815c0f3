"""Builds the mutants if need be, runs both tools on a set of them, and prints the table. It needs Linux and AVX2.

A tool first runs on the mutant's op, and then more widely if it missed a mutant that is not labelled harmless.
Outcomes are kept in the folder, so a run goes on where the last one ended.
"""

import argparse
import os
import resource
import sys
from dataclasses import replace
from pathlib import Path

from bench.ggml_mutants import results
from bench.ggml_mutants.build import Build, make
from bench.ggml_mutants.mutants import SETS, Mutant
from bench.ggml_mutants.tools import TOOLS, UNMUTATED
from parity.errors import ParityError


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.ggml_mutants", description=__doc__)
    parser.add_argument("names", nargs="*", default=["B", UNMUTATED], help="A, B, a mutant, or `unmutated`")
    parser.add_argument("--folder", type=Path, default=Path("build/ggml-mutants"), help="for the build and outcomes")
    parser.add_argument("--seed", type=int, default=0, help="for a folder that has no build yet")
    parser.add_argument("--tool", choices=TOOLS, action="append", help="default: both")
    parser.add_argument("--narrow", action="store_true", help="leave out the wider runs")
    parser.add_argument("--again", action="store_true", help="replace the outcomes that are kept")
    return parser.parse_args()


def run(build: Build, tool: str, mutant: Mutant | None, wide: bool) -> None:
    outcome = replace(TOOLS[tool](build, mutant, wide), wide=wide)
    results.save(build, tool, mutant.name if mutant else UNMUTATED, outcome)
    summary = f"{outcome.verdict} in {outcome.cpu_seconds} s: {outcome.evidence[:100]}"
    print(f"{tool}: {mutant or UNMUTATED}: {summary}", file=sys.stderr)


def needs_wide_run(build: Build, tool: str, mutant: Mutant) -> bool:
    outcome = results.load(build, tool, mutant.name)
    if outcome and (outcome.wide or outcome.verdict == "convicted"):
        return False
    return results.effect(build, mutant) not in results.HARMLESS


def main() -> None:
    arguments = parse_arguments()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # many mutants crash
    build = Build(arguments.folder.resolve())
    if not build.listing.exists():
        make(build, arguments.seed, jobs=len(os.sched_getaffinity(0)))
    subjects = {mutant.name: mutant for mutant in build.mutants()} | {UNMUTATED: None}
    if unknown := set(arguments.names) - {*subjects, *SETS}:
        raise ParityError(f"There is no set or mutant named {min(unknown)}.")
    chosen = {name: mutant for name, mutant in subjects.items() if {name, name[0]} & set(arguments.names)}
    for tool in arguments.tool or TOOLS:
        for name, mutant in chosen.items():
            if arguments.again or not results.load(build, tool, name):
                run(build, tool, mutant, wide=False)
            if mutant and not arguments.narrow and needs_wide_run(build, tool, mutant):
                run(build, tool, mutant, wide=True)
    print(results.table(build, [mutant for mutant in chosen.values() if mutant]))


if __name__ == "__main__":
    try:
        main()
    except ParityError as error:
        sys.exit(f"error: {error}")
