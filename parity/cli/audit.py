"""`parity audit`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from parity.cli import shared
from parity.jobs.audit.run import audit_run
from parity.report.audit_views import audit_json, render_audit
from parity.report.outputs import Outputs
from parity.report.progress_bar import progress_bar


def audit(
    trace: Annotated[Path, Argument(help="A trace from `parity trace`.")],
    arrays: Annotated[
        Path | None,
        Argument(help="Your engine's tensors: an .npz, .safetensors or .pt file, or a folder."),
    ] = None,
    model: Annotated[str | None, Option(help="The GGUF model that was traced. Default: the fixture.")] = None,
    arithmetic: Annotated[
        str | None, Option(help="What your engine computes in: float32, float16, bfloat16, or int8 activations.")
    ] = None,
    sequence: shared.BatchSequence = None,
    every: Annotated[bool, Option("--all", "--verbose", "-v", help="List every wrong tensor.")] = False,
    json_file: shared.JsonFile = None,
    html: shared.HtmlFile = None,
) -> None:
    """Find the first wrong op in a trace, or in your engine's arrays."""
    outputs = Outputs(json_file, html=html, inputs=[trace, arrays, model])
    with progress_bar() as progress:
        found = audit_run(trace, arrays, model, progress, arithmetic=arithmetic, sequence=sequence)
    view = render_audit(found, every)
    shared.conclude(view, lambda: outputs.write("audit", audit_json(found)), found.exit_status, found.unproved)
