"""`parity bench`"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from parity.cli import shared
from parity.errors import ParityError
from parity.jobs.bench.options import SHAPES, TOKENS, Options, parse_shapes, parse_tokens
from parity.jobs.bench.run import run_benchmark
from parity.jobs.bench.whole_model import PROMPT_TOKENS, STEPS, bench_model
from parity.judge.result import exit_status_of
from parity.report.bench_views import bench_json, render_bench
from parity.report.model_bench_views import model_bench_json, render_model_bench
from parity.report.outputs import Outputs
from parity.report.progress_bar import progress_bar
from parity.selection import Selection, any_of, comma_list


def bench(
    model: Annotated[str | None, Argument(help="Time this GGUF model with and without our backend.")] = None,
    kernels: shared.Kernels = None,
    lib: shared.Lib = None,
    isa: Annotated[
        list[str] | None, Option(help="Builds, as a comma list, or all. Default: our best, or all of yours.")
    ] = None,
    llama: shared.Llama = None,
    against: Annotated[str | None, Option(help="The llama.cpp build to time. Default: that of the same ISA.")] = None,
    select: Annotated[list[str] | None, Option("-k", help="Only kernels that match, like 'packed and q4_k'.")] = None,
    shapes: Annotated[str, Option(help="Weight matrices, as a comma list of ROWSxK.")] = SHAPES,
    tokens: Annotated[str, Option(help="Batch sizes, as a comma list.")] = TOKENS,
    rounds: Annotated[int, Option(help="Samples of each side.")] = Options.rounds,
    threads: Annotated[int, Option(help="Also time this many threads, where a kernel splits rows.")] = Options.threads,
    peer: Annotated[
        list[Path] | None, Option(help="Also time the model in this build of llama.cpp or ik_llama.cpp. Repeatable.")
    ] = None,
    context: Annotated[int, Option(help="The tokens that a model reads, untimed, before its prompt.")] = 0,
    prompt_tokens: Annotated[int, Option(help="The length of a model's prompt.")] = PROMPT_TOKENS,
    steps: Annotated[int, Option(help="The tokens that a model then takes one at a time.")] = STEPS,
    json_file: shared.JsonFile = None,
    html: shared.HtmlFile = None,
) -> None:
    """Time kernels beside llama.cpp's fastest path, or without --llama beside our scalar code."""
    if model and (kernels or lib or select or html or (shapes, tokens) != (SHAPES, TOKENS)):
        raise ParityError("--kernels, --lib, -k, --shapes, --tokens and --html are for kernels, not for a model.")
    if not model and (peer or context):
        raise ParityError("--peer and --context are for a model, so name one.")
    outputs = Outputs(json_file, html=html, inputs=[model, kernels, *shared.library_paths(lib)])
    options = Options(
        manifest=kernels,
        libraries=lib or (),
        llama=llama,
        against=against,
        isas=comma_list(isa),
        selection=Selection(any_of(select)),
        shapes=parse_shapes(shapes),
        tokens=parse_tokens(tokens),
        rounds=rounds,
        threads=threads,
    )
    if model:
        with progress_bar() as progress:
            whole = bench_model(
                model,
                options,
                other_peers=peer or (),
                context=context,
                prompt_tokens=prompt_tokens,
                steps=steps,
                progress=progress,
            )
        write = partial(outputs.write, "bench-model", model_bench_json(whole))
        shared.present(render_model_bench(whole), write, int(whole.failed))
    with progress_bar() as progress:
        benchmark = run_benchmark(options, progress)
    status = exit_status_of(benchmark.failed, benchmark.unproved)
    write = partial(outputs.write, "bench", bench_json(benchmark))
    shared.present(render_bench(benchmark), write, status, benchmark.unproved)
