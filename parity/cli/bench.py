"""`parity bench`"""

from typing import Annotated

from typer import Exit, Option

from parity.cli import shared
from parity.cli.shared import show
from parity.jobs.bench.options import SHAPES, TOKENS, Options, parse_shapes, parse_tokens
from parity.jobs.bench.run import run_benchmark
from parity.report.bench_views import bench_json, render_bench
from parity.report.outputs import Outputs
from parity.report.progress_bar import progress_bar
from parity.selection import Selection, comma_list


def bench(
    kernels: shared.Kernels = None,
    lib: shared.Lib = None,
    isa: Annotated[
        list[str] | None, Option(help="Builds, as a comma list, or all. Default: our best, or all of yours.")
    ] = None,
    llama: shared.Llama = None,
    against: Annotated[str | None, Option(help="The llama.cpp build to time. Default: that of the same ISA.")] = None,
    select: Annotated[str, Option("-k", help="Only kernels that match, like 'packed and q4_k'.")] = "",
    shapes: Annotated[str, Option(help="Weight matrices, as a comma list of ROWSxK.")] = SHAPES,
    tokens: Annotated[str, Option(help="Batch sizes, as a comma list.")] = TOKENS,
    rounds: Annotated[int, Option(help="Samples of each side.")] = Options.rounds,
    threads: Annotated[int, Option(help="Also time this many threads, where a kernel splits rows.")] = Options.threads,
    json_file: shared.JsonFile = None,
    html: shared.HtmlFile = None,
) -> None:
    """Time kernels beside llama.cpp's fastest path, or without --llama beside our scalar code."""
    outputs = Outputs(json_file, html=html, spare=[kernels, *shared.library_paths(lib)])
    options = Options(
        manifest=kernels,
        libraries=lib or (),
        llama=llama,
        against=against,
        isas=comma_list(isa),
        selection=Selection(select),
        shapes=parse_shapes(shapes),
        tokens=parse_tokens(tokens),
        rounds=rounds,
        threads=threads,
    )
    with progress_bar() as progress:
        benchmark = run_benchmark(options, progress)
    show(render_bench(benchmark))
    outputs.write("bench", bench_json(benchmark))
    raise Exit(int(benchmark.failed))
