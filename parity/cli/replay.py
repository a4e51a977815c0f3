"""`parity replay`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from parity.cli import shared
from parity.jobs.replay.run import replay_trace
from parity.jobs.request import Request
from parity.report.outputs import Outputs
from parity.report.progress_bar import progress_bar
from parity.report.replay_views import render_replay
from parity.selection import any_of
from parity.subjects.library import DEFAULT_TIMEOUT


def replay(
    trace: Annotated[Path | None, Argument(help="A trace from `parity trace`. Default: the fixture's.")] = None,
    model: Annotated[str | None, Option(help="The GGUF model that was traced. Default: the fixture.")] = None,
    kernels: shared.Kernels = None,
    lib: shared.Lib = None,
    isa: Annotated[
        list[str] | None, Option(help="Builds, as a comma list, or all. Default: for your trace, our best native one.")
    ] = None,
    select: Annotated[list[str] | None, Option("-k", help="Only kernels that match; ours run the other ops.")] = None,
    require: shared.Require = None,
    accept: shared.Accept = None,
    timeout: shared.Timeout = DEFAULT_TIMEOUT,
    verbose: shared.Verbose = False,
    json_file: shared.JsonFile = None,
    junit: shared.JunitFile = None,
    markdown: shared.MarkdownFile = None,
    html: shared.HtmlFile = None,
) -> None:
    """Run a trace through a kernel library, node by node and up to the logits."""
    outputs = Outputs(json_file, junit, markdown, html, inputs=[trace, model, kernels, *shared.library_paths(lib)])
    request = Request.of(
        model=model,
        kernels=kernels,
        lib=lib,
        isa=isa,
        select=any_of(select),
        require=require,
        accept=accept,
        timeout=timeout,
    )
    with progress_bar() as progress:
        report = replay_trace(trace, request, progress)
    shared.conclude(
        render_replay(report, verbose), lambda: outputs.write_report(report), report.exit_status, report.unproved
    )
