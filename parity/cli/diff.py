"""`parity diff`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from parity.cli import shared
from parity.errors import ParityError
from parity.jobs.diff import diff_traces
from parity.judge.result import exit_status_of
from parity.reference.drift import diff_dumps
from parity.reference.dump import is_dump, read_dump
from parity.report.dump_views import drift_json, render_drift
from parity.report.outputs import Outputs
from parity.report.trace_views import SHOWN_NODES, diff_json, render_diff
from parity.selection import Selection, any_of
from parity.trace.user_arrays import holds_arrays


def diff(
    a: Annotated[Path, Argument(help="A trace or a dump.")],
    b: Annotated[
        Path, Argument(help="Another; or, for a trace, a folder of .npy files, or an .npz, .safetensors or .pt file.")
    ],
    against: Annotated[str | None, Option(help="For dumps: compare only this build.")] = None,
    select: Annotated[
        list[str] | None, Option("-k", help="For dumps: compare only the ops, cases and references that match.")
    ] = None,
    every: Annotated[
        bool, Option("--all", "--verbose", "-v", help="For traces: list every node that differs.")
    ] = False,
    sequence: shared.BatchSequence = None,
    json_file: shared.JsonFile = None,
) -> None:
    """Find the first divergence between two traces, or the ops that changed between two dumps."""
    outputs = Outputs(json_file, inputs=[a, b])
    if any(not holds_arrays(path) and is_dump(path) for path in (a, b)):
        drift = diff_dumps(read_dump(a), read_dump(b), against, Selection(any_of(select)))
        status = exit_status_of(bool(drift.changes), drift.unproved)
        shared.conclude(render_drift(drift), lambda: outputs.write("diff", drift_json(drift)), status, drift.unproved)
    if against or select:
        raise ParityError("--against and -k are for two dumps. Narrow a trace with `parity trace --layers` or --name.")
    found = diff_traces(a, b, sequence)
    view = render_diff(found, None if every else SHOWN_NODES)
    shared.conclude(view, lambda: outputs.write("diff", diff_json(found)), found.exit_status, found.unproved)
