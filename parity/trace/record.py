"""Records a trace: a worker runs the model and sends its nodes, and this process writes them down."""

import os
from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from parity.errors import ParityError
from parity.inputs.gguf_reader import GgufFile
from parity.inputs.gguf_writer import GgufOutput
from parity.inputs.model import open_model
from parity.native.libm import probe_libm
from parity.native.process import WORKER_ENVIRONMENT, Crash, Job, JobArguments, Send, Worker
from parity.native.targets import Runtime
from parity.overwrite import Output, check_outputs
from parity.reference.pin import recorded_commit
from parity.trace.file import ARCHITECTURE, TRACE, Trace, TraceWriter, open_trace
from parity.trace.graph import Fingerprint, Node, OutputKind, Step, Storage
from parity.trace.libllama import Installation, Libllama, Model, known_api, locate
from parity.trace.observer import Observer
from parity.trace.options import Options

# llama.cpp reads these, and they can change its bits or its graph.
BIT_CHANGING_VARIABLES = ("GGML_CPU_", "LLAMA_ATTN_")
DEVICE_VARIABLES = ("GGML_",)
# What a fingerprint says of a device's run, beside those variables.
BACKEND, UNOBSERVED = "backend", "logits-without-recorder"
LONG_ROPE_FACTORS = "rope_factors_long.weight"


@dataclass(frozen=True)
class _Start:
    fingerprint: Fingerprint
    prompt: list[int]
    steps: int


def in_worker(
    seconds: int, job: Job[JobArguments], *args: JobArguments.args, **kwargs: JobArguments.kwargs
) -> Generator[Any, None, None]:
    """What a job that runs llama.cpp sends. An abort or a hang is only an error."""
    try:
        yield from Worker(Runtime()).stream(seconds, job, *args, **kwargs)
    except Crash as crash:
        why = f"{crash.what}; check that this build can run the model with these options"
        if crash.kind == "timeout":
            why = f"made no progress for {seconds} s; if it is slow and not hung, raise --timeout"
        raise ParityError(f"llama.cpp {why}\n{crash.output}".strip()) from None


def record_trace(
    model: str | Path,
    llama: Path,
    prompt: str | Sequence[int],
    output: Path,
    options: Options | None = None,
    *,
    against: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Trace:
    """Run `model` on text or token ids with the llama.cpp in the folder `llama`. `progress` counts steps."""
    options = options or Options()
    files, weights = locate(llama, against), open_model(model)
    check_output = partial(check_outputs, [Output("-o", output, TRACE)], [weights.path])
    check_output()
    least_context = _long_rope_context(weights) if options.long_context else 0
    run = in_worker(options.timeout, _run, files, weights.path, set(weights.tensors), prompt, options, least_context)
    with GgufOutput(output, ARCHITECTURE, check_output) as file, closing(run):
        writer, done = TraceWriter(file, weights), 0
        start: _Start = next(run)
        progress(done, start.steps)
        for message in run:
            match message:
                case _Start():
                    start = message
                case Storage():
                    writer.add_storage(message)
                case Node():
                    writer.add_node(message)
                case Step():
                    writer.end_step(message)
                    progress(done := done + 1, start.steps)
        if not writer.node_count:
            raise ParityError(
                "no node passes --layers and --name; layers count from 0, and names look like 'ffn_out-*'"
                if options.filtered
                else f"llama.cpp reported no node; check that {files.headers[0]} belongs to {files.llama}"
            )
        writer.finish(start.fingerprint, start.prompt, options.filtered)
    return open_trace(output)


def _long_rope_context(model: GgufFile) -> int:
    """The shortest context in which llama.cpp picks the rope factors that it picks for the model's whole context."""
    if LONG_ROPE_FACTORS not in model.tensors:
        return 0
    architecture = model.metadata["general.architecture"]
    whole = model.metadata.get(f"{architecture}.context_length", 0)
    original = model.metadata.get(f"{architecture}.rope.scaling.original_context_length", whole)
    return int(original) + 1 if whole > original else 0


@known_api()
def _run(
    send: Send,
    files: Installation,
    path: Path,
    weights: Collection[str],
    prompt: str | Sequence[int],
    options: Options,
    least_context: int,
) -> None:
    llama = Libllama(files, options.blas, options.backend)
    model = Model(llama, path, options)
    tokens = model.tokens_of(prompt)
    if model.kind != "decoder":  # an encoder's attention, like pooling, needs the whole prompt at once
        options = replace(options, batch=max(options.batch, len(tokens)))
    if (length := max(len(tokens) + options.steps, least_context)) >= 2**31:
        raise ParityError(f"{length:,} tokens are more than llama.cpp can number; give fewer --steps")
    batches = prompt_batches(model, tokens, options)
    only_embeds = model.kind == "embedding"
    steps = 1 if only_embeds else len(batches) + options.steps

    observer = Observer(llama, send, options, weights)
    contexts = [
        model.new_context(length, options.batch, callback, only_embeds) for callback in (observer.callback, None)
    ]
    fingerprint = fingerprint_of(llama, files, options)
    send(_Start(fingerprint, tokens, steps))
    for index in range(steps):
        kind: OutputKind = "embeddings" if index == 0 and model.kind != "decoder" else "logits"
        run_step = model.embed if kind == "embeddings" else model.decode
        # Side by side if each takes one thread; more threads than cores would spin at ggml's barriers.
        with ThreadPoolExecutor(2 if options.threads == 1 and not llama.device_name else 1) as pool:
            output, unobserved_output = pool.map(run_step, contexts, [batches[index]] * 2)
        observer.end_step()
        is_disturbed = output.tobytes() != unobserved_output.tobytes()
        if is_disturbed and llama.device_name:  # observing every node turns its fused kernels off
            noted = replace(fingerprint, environment=fingerprint.environment | {UNOBSERVED: "differ"})
            send(_Start(noted, tokens, steps))
        elif is_disturbed:
            raise ParityError(
                f"observing changed the {kind} of step {index}, so a trace would not show a real run; "
                "try one thread, no BLAS, and GGML_CPU_DISABLE_FUSION=1. If that does not help, "
                "an op may leave its output unwritten, which `parity check --lib` finds"
            )
        if index == 0 and model.kind == "encoder-decoder":
            observer.keep_for_decoder(output)
        chosen = int(np.argmax(output)) if kind == "logits" else None
        send(Step(tuple(batches[index]), (), output, chosen, kind))
        if chosen is not None and index == len(batches) - 1:
            batches.append([chosen])


def prompt_batches(model: Model, tokens: list[int], options: Options) -> list[list[int]]:
    """The tokens of each step before the first that gets a sampled one."""
    size = options.batch if model.kind == "decoder" else len(tokens)
    batches = [tokens[start : start + size] for start in range(0, len(tokens), size)]
    return [*batches, [model.decoder_start_token()]] if model.kind == "encoder-decoder" else batches


def fingerprint_of(llama: Libllama, files: Installation, options: Options) -> Fingerprint:
    prefixes = BIT_CHANGING_VARIABLES + DEVICE_VARIABLES if llama.device_name else BIT_CHANGING_VARIABLES
    variables = {k: v for k, v in sorted(os.environ.items()) if k.startswith(prefixes) and k not in WORKER_ENVIRONMENT}
    device = {BACKEND: llama.device_name} if llama.device_name else {}
    return Fingerprint(
        version=llama.text(llama.base.ggml_version()),
        commit=recorded_commit(llama.text(llama.base.ggml_commit()), files.base),
        build=files.build,
        compiler=files.compiler,
        threads=options.threads,
        batch=options.batch,
        blas=llama.has_blas,
        repack=options.repack,
        flash_attention=options.flash_attention,
        environment=device | variables,
        libm=probe_libm(),
        cache_type_k=options.cache_type_k,
        cache_type_v=options.cache_type_v,
        full_swa_cache=options.full_swa_cache,
    )
