"""`python -m parity.fixtures_maker.dumps LLAMA`: records the fixed cases that fixtures/dumps.gguf lacks.

They go into one small part for each op, so the large file stays as it is. Any builds of the pin will do, and a part
keeps the outputs of the builds that are not at hand.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import typer

from parity.errors import ParityError
from parity.ops import all_ops
from parity.ops.base import Case, Op
from parity.ops.suite import Suite
from parity.reference.dump import EMBEDDED_DUMP, Dump, dump_key, parts_folder, read_one_file, write_dump
from parity.reference.llama import Llama, find_llama
from parity.reference.record import record


@dataclass(frozen=True)
class _SomeCases(Suite):
    chosen: Sequence[Case] = ()

    def cases(self, op: Op) -> Iterator[Case]:
        return (case for case in self.chosen if case.op == op)


def _still_valid(part: Dump, cases: list[Case]) -> Dump:
    """The part without the cases that are gone, or whose inputs have changed."""
    digests = {dump_key(case): case.digest for case in cases if part.digests.get(dump_key(case)) == case.digest}
    return replace(part, digests=digests, outputs={key: part.outputs[key] for key in digests})


def add_parts(llama: Llama, path: Path = EMBEDDED_DUMP) -> list[Path]:
    """Brings the parts of the dump at `path` up to date, and returns those that it wrote."""
    main, lacking, written = read_one_file(path), dict[str, list[Case]](), []
    for op in all_ops():
        for case in Suite().cases(op):
            if main.outputs_for(case) is None:
                lacking.setdefault(op.name, []).append(case)
    for name, cases in lacking.items():
        file = parts_folder(path) / f"{name}.gguf"
        earlier = read_one_file(file) if file.exists() else Dump(path=file)
        part = record(llama, _SomeCases(chosen=cases), earlier=_still_valid(earlier, cases))
        for fingerprint in part.fingerprints.values():
            main.admit(fingerprint)
        if (part.digests, part.outputs) != (earlier.digests, earlier.outputs):
            file.parent.mkdir(exist_ok=True)
            write_dump(part, file)
            written.append(file)
    return written


def main(llama: Path) -> None:
    """Record the fixed cases that the committed dump lacks, from the builds of the pin in a folder."""
    try:
        for file in add_parts(find_llama(llama)):
            print(f"wrote {file}")
    except ParityError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None


if __name__ == "__main__":
    typer.run(main)
