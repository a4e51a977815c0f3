"""`parity check`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from parity.cli import shared
from parity.jobs.check.checker import Checker
from parity.jobs.check.run import run_check
from parity.jobs.request import Request
from parity.report.outputs import Outputs
from parity.report.progress_bar import progress_bar
from parity.report.terminal import render
from parity.selection import any_of
from parity.subjects.library import DEFAULT_TIMEOUT


def check(
    model: shared.Model = None,
    kernels: shared.Kernels = None,
    lib: shared.Lib = None,
    backend: Annotated[
        str | None, Option(help="Check this ggml device of the llama.cpp at --llama, like CUDA0, Vulkan0 or BLAS.")
    ] = None,
    isa: shared.Isa = None,
    against: Annotated[
        list[str] | None, Option(help="The references that pass: BUILD or BUILD/PATH, as a comma list.")
    ] = None,
    llama: shared.Llama = None,
    dumps: Annotated[Path | None, Option(help="Take expected bits from this dump.")] = None,
    select: shared.Select = None,
    effort: Annotated[
        str | None, Option(help="How many generated cases run: quick, standard or thorough. Default: standard.")
    ] = None,
    seed: Annotated[int, Option(help="Chooses the generated cases, and the rows that are sampled from MODEL.")] = 0,
    all_rows: Annotated[bool, Option("--all-rows", help="Check every row of MODEL.")] = False,
    require: shared.Require = None,
    accept: shared.Accept = None,
    timeout: shared.Timeout = DEFAULT_TIMEOUT,
    reproducers: Annotated[
        Path | None, Option(help="Save a C file for each wrong or crashed kernel in this folder.")
    ] = None,
    known_failures: shared.KnownFailures = None,
    write_known_failures: shared.WriteKnownFailures = None,
    verbose: shared.Verbose = False,
    json_file: shared.JsonFile = None,
    junit: shared.JunitFile = None,
    markdown: shared.MarkdownFile = None,
    html: shared.HtmlFile = None,
) -> None:
    """Compare kernels with llama.cpp, bit for bit."""
    inputs = [model, kernels, dumps, known_failures, *shared.library_paths(lib)]
    outputs = Outputs(json_file, junit, markdown, html, inputs, failures=write_known_failures)
    if backend:
        llama = shared.llama_or_installed(llama)
    request = Request.of(
        model=model,
        kernels=kernels,
        lib=lib,
        backend=backend,
        isa=isa,
        against=against,
        llama=llama,
        dumps=dumps,
        select=any_of(select),
        effort=effort,
        seed=seed,
        all_rows=all_rows,
        require=require,
        accept=accept,
        timeout=timeout,
        reproducers=reproducers,
        known_failures=known_failures,
        lists_failures=bool(write_known_failures),
    )
    with progress_bar() as progress, Checker(request, progress) as checker:
        report = run_check(checker)
    shared.conclude(render(report, verbose), lambda: outputs.write_report(report), report.exit_status, report.unproved)
