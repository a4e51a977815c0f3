"""`parity compare`"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from parity.cli import shared
from parity.jobs.compare import compare_builds
from parity.jobs.request import Request
from parity.judge.known_failures import known_failures_text
from parity.report.compare_views import comparison_json, comparison_markdown, render_comparison
from parity.report.outputs import Outputs
from parity.report.progress_bar import progress_bar
from parity.selection import any_of
from parity.subjects.library import DEFAULT_TIMEOUT


def compare(
    base: Annotated[Path, Argument(help="The build before the change: a folder with llama.cpp, or a libggml-cpu.")],
    changed: Annotated[Path, Argument(help="The build with the change.")],
    backend: Annotated[str | None, Option(help="Compare this ggml device, like CUDA0. Default: the CPU.")] = None,
    build: Annotated[str | None, Option(help="Which CPU variant, where a folder has several.")] = None,
    select: shared.Select = None,
    effort: Annotated[str | None, Option(help="How many generated cases run: quick, standard or thorough.")] = None,
    same_bits: Annotated[bool, Option("--same-bits", help="Fail on any change of bits, even a sound one.")] = False,
    timeout: shared.Timeout = DEFAULT_TIMEOUT,
    known_failures: shared.KnownFailures = None,
    write_known_failures: shared.WriteKnownFailures = None,
    verbose: shared.Verbose = False,
    json_file: shared.JsonFile = None,
    markdown: shared.MarkdownFile = None,
) -> None:
    """Say which ops a change to llama.cpp gave other bits, and whether they are still right."""
    outputs = Outputs(
        json_file, markdown=markdown, inputs=[base, changed, known_failures], failures=write_known_failures
    )
    request = Request(
        backend=backend,
        select=any_of(select),
        effort=effort,
        timeout=timeout,
        known_failures=known_failures,
        lists_failures=bool(write_known_failures),
    )
    with progress_bar() as progress:
        comparison = compare_builds(base, changed, request, build, same_bits, progress)
    write = partial(
        outputs.write,
        "compare",
        comparison_json(comparison),
        markdown=lambda: comparison_markdown(comparison),
        failures=lambda: known_failures_text(comparison.faults),
    )
    shared.conclude(render_comparison(comparison, verbose), write, comparison.exit_status, comparison.unproved)
