"""`parity trace`"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from parity.cli.shared import llama_or_installed, present
from parity.inputs.model import open_model
from parity.overwrite import Output
from parity.report.outputs import Outputs
from parity.report.progress_bar import progress_bar
from parity.report.trace_views import render_trace, trace_json
from parity.trace.defaults import tool_defaults
from parity.trace.file import TRACE
from parity.trace.libllama import locate
from parity.trace.options import Options, parse_layers
from parity.trace.prompt import parse_prompt
from parity.trace.record import record_trace
from parity.trace.size import expected_size, require_room, size_text


def trace(
    model: Annotated[str, Argument(help="A GGUF model: a path, or hf://ORG/REPO/FILE.gguf.")],
    output: Annotated[Path, Option("--output", "-o", help="The trace to write.")],
    llama: Annotated[Path | None, Option(help="An install prefix or a build tree. Default: the one installed.")] = None,
    prompt: Annotated[str | None, Option(help="The text to run.")] = None,
    prompt_file: Annotated[Path | None, Option(help="A file with the text to run.")] = None,
    tokens: Annotated[str | None, Option(help="Token ids in place of --prompt, like 1,504,338.")] = None,
    steps: Annotated[int, Option(help="Greedy decode steps after the prompt.")] = Options.steps,
    against: Annotated[str | None, Option(help="The build to run. By default the plainest, like x64.")] = None,
    backend: Annotated[str | None, Option(help="Run every layer on this ggml device, like CUDA0 or Vulkan0.")] = None,
    layers: Annotated[str | None, Option(help="Keep only these layers, like 0,4-6.")] = None,
    name: Annotated[
        list[str] | None, Option(help="Keep only nodes with such a name, like 'ffn_*'. May be repeated.")
    ] = None,
    defaults: Annotated[
        bool, Option("--defaults", help="Choose the build, threads and switches as llama.cpp's own tools would.")
    ] = False,
    threads: Annotated[int | None, Option(help="Threads for llama.cpp. By default 1.")] = None,
    batch: Annotated[int, Option(help="The most prompt tokens in one step.")] = Options.batch,
    blas: Annotated[bool, Option("--blas", help="Let llama.cpp use its BLAS backend.")] = False,
    repack: Annotated[bool, Option("--repack", help="Let llama.cpp repack weights.")] = False,
    flash_attention: Annotated[bool, Option("--flash-attention", help="Use flash attention.")] = False,
    cache_type_k: Annotated[str, Option(help="The type of the K cache, like q8_0.")] = Options.cache_type_k,
    cache_type_v: Annotated[str, Option(help="The type of the V cache.")] = Options.cache_type_v,
    timeout: Annotated[int, Option(help="The most seconds that llama.cpp may make no progress.")] = Options.timeout,
    json_file: Annotated[Path | None, Option("--json", help="Also list the nodes in this file.")] = None,
) -> None:
    """Record every node of a real llama.cpp run."""
    outputs = Outputs(json_file, inputs=[model, prompt_file], others=[Output("-o", output, TRACE)])
    text_or_ids = parse_prompt(prompt, tokens, prompt_file)
    llama = llama_or_installed(llama, locate)
    against, base = tool_defaults(llama, against) if defaults else (against, Options())
    options = replace(
        base,
        steps=steps,
        threads=base.threads if threads is None else threads,
        batch=batch,
        backend=backend,
        blas=blas or base.blas,
        repack=repack or base.repack,
        flash_attention=flash_attention or base.flash_attention,
        cache_type_k=cache_type_k.upper(),
        cache_type_v=cache_type_v.upper(),
        layers=parse_layers(layers),
        names=tuple(name or ()),
        timeout=timeout,
    )
    size = expected_size(locate(llama, against), open_model(model), text_or_ids, options)
    print(f"parity: the trace will take about {size_text(size)}", file=sys.stderr)
    require_room(output, size)
    with progress_bar() as progress:
        recorded = record_trace(
            model,
            llama,
            text_or_ids,
            output,
            options,
            against=against,
            progress=lambda done, total: progress(done, total, "recording"),
        )
    present(render_trace(recorded), lambda: outputs.write("trace", trace_json(recorded)))
