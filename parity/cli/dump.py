"""`parity dump`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from parity.cli import shared
from parity.inputs.model import open_model
from parity.ops.suite import Suite
from parity.overwrite import Output
from parity.reference.dump import DUMP, read_dump
from parity.reference.llama import find_llama
from parity.reference.record import record_to_file
from parity.report.dump_views import dump_json, render_dump
from parity.report.outputs import Outputs
from parity.report.progress_bar import progress_bar
from parity.selection import Selection, any_of, comma_list


def dump(
    output: Annotated[Path, Option("--output", "-o", help="The dump to write.")],
    model: shared.Model = None,
    llama: Annotated[
        Path | None, Option(help="An install prefix, build tree or library folder. Default: the one installed.")
    ] = None,
    builds: Annotated[list[str] | None, Option(help="A comma list, or all. Default: one of each known class.")] = None,
    extend: Annotated[Path | None, Option(help="A dump to start from. Only what it lacks is recorded.")] = None,
    select: shared.Select = None,
    json_file: shared.JsonFile = None,
) -> None:
    """Record what a real llama.cpp gives for every case."""
    # --extend is not listed among the inputs: -o may name the same dump, and no report replaces a dump.
    outputs = Outputs(json_file, inputs=[model], others=[Output("-o", output, DUMP)])
    llama = shared.llama_or_installed(llama)
    suite = Suite(open_model(model) if model else None)
    found, earlier = find_llama(llama), read_dump(extend) if extend else None
    with progress_bar() as progress:
        recorded = record_to_file(
            output, found, suite, comma_list(builds), Selection(any_of(select)), progress, earlier
        )
    shared.present(
        render_dump(recorded), lambda: outputs.write("dump", dump_json(recorded)), int(bool(recorded.crashes))
    )
