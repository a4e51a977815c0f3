"""Times a whole model in llama.cpp, with and without our ggml backend, and compares the logits."""

import os
import statistics
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from parity.arrays import Floats
from parity.errors import ParityError, nearest
from parity.inputs.model import open_model
from parity.jobs.bench.llama_client import BACKEND_VARIABLE, LlamaClient, Run, Work
from parity.jobs.bench.options import Options
from parity.native.targets import best_isa, isas
from parity.progress import Progress, no_progress
from parity.reference.ggml_backend import build_backend
from parity.reference.llama import find_llama
from parity.trace.defaults import tool_defaults
from parity.trace.libllama import DEFAULT_BUILD, locate

PROMPT_TOKENS, STEPS = 256, 32
MOST_PROMPT_TOKENS, MOST_STEPS = 1 << 17, 1024


@dataclass(frozen=True)
class Side:
    """Tokens a second in each round, and the most memory in any."""

    prompt_rates: tuple[float, ...]
    decode_rates: tuple[float, ...]
    peak_bytes: int

    @property
    def prompt_rate(self) -> float:
        return statistics.median(self.prompt_rates)

    @property
    def decode_rate(self) -> float:
        return statistics.median(self.decode_rates)


@dataclass(frozen=True)
class Agreement:
    """Of our logits with those of one build of llama.cpp alone. The counts are of the run that differs most."""

    build: str
    logits: int
    differing: int
    largest_difference: float


@dataclass(frozen=True)
class ModelTiming:
    threads: int
    llama: Side
    ours: Side
    agreement: Agreement


@dataclass(frozen=True)
class ModelBenchmark:
    model: str
    prompt_tokens: int
    steps: int
    rounds: int
    isa: str
    load: tuple[float, float]
    timings: tuple[ModelTiming, ...]
    is_repeatable: bool  # our logits are the same in every round and on every thread count
    reference: Agreement | None  # with x64 on one thread, if this llama.cpp has it
    left_to_llama: tuple[str, ...]

    @property
    def failed(self) -> bool:
        return not self.is_repeatable or bool(self.reference and self.reference.differing)


def _side(work: Work, runs: list[Run]) -> Side:
    prompt_rates = tuple(work.prompt_tokens / run.prompt_seconds for run in runs)
    decode_rates = tuple(work.steps / run.step_seconds for run in runs)
    return Side(prompt_rates, decode_rates, max(run.peak_bytes for run in runs))


def _differing(one: Floats, other: Floats) -> int:
    return int(np.count_nonzero(one.view(np.uint32) != other.view(np.uint32)))


def _agreement(build: str, theirs: Floats, ours: list[Run]) -> Agreement:
    worst = max((run.logits for run in ours), key=lambda logits: _differing(logits, theirs))
    with np.errstate(invalid="ignore"):
        distance = np.nan_to_num(np.abs(worst - theirs), posinf=0).max()
    return Agreement(build, theirs.size, _differing(worst, theirs), float(distance))


def bench_model(
    model: str, options: Options, prompt_tokens: int, steps: int, progress: Progress = no_progress
) -> ModelBenchmark:
    for name, value, most in (("prompt-tokens", prompt_tokens, MOST_PROMPT_TOKENS), ("steps", steps, MOST_STEPS)):
        if not 1 <= value <= most:
            raise ParityError(f"--{name} must be from 1 to {most}, not {value}.")
    if len(options.isas) > 1:
        raise ParityError("A model is timed on one build of our kernels. Give --isa one name.")
    for name in options.isas:
        if name not in isas():
            raise ParityError(f"--isa: there is no build {name!r}. {nearest(name, isas())}")
    if not options.llama:
        raise ParityError("A model runs in llama.cpp, so give --llama DIR. `make reference` builds the pinned one.")
    work = Work(open_model(model).path.absolute(), prompt_tokens, steps)
    peer = locate(options.llama, tool_defaults(options.llama, options.against)[0])
    progress(0, 1, "building our backend")
    isa = options.isas[0] if options.isas else best_isa().name
    with_ours = {BACKEND_VARIABLE: os.environ.get(BACKEND_VARIABLE) or str(build_backend()), "PARITY_KERNELS_ISA": isa}
    counts, load = sorted({1, options.threads}), os.getloadavg()[0]
    alone: dict[int, list[Run]] = {threads: [] for threads in counts}
    ours: dict[int, list[Run]] = {threads: [] for threads in counts}
    turns = list(product(range(options.rounds), counts))
    with TemporaryDirectory(prefix="parity-bench-") as folder:
        client = LlamaClient(peer, Path(folder))
        for done, (_, threads) in enumerate(turns):
            progress(done, len(turns) + 1, f"threads: {threads}")
            ours[threads].append(client.run(work, peer, threads, with_ours, warm_up=True))
            alone[threads].append(client.run(work, peer, threads, {}, warm_up=True))
        all_ours, reference = [run for runs in ours.values() for run in runs], None
        if DEFAULT_BUILD in find_llama(options.llama).builds:
            progress(len(turns), len(turns) + 1, f"{DEFAULT_BUILD} on one thread")
            wanted = client.run(work, locate(options.llama, DEFAULT_BUILD), 1, {}).logits
            reference = _agreement(DEFAULT_BUILD, wanted, all_ours)
    timings = tuple(
        ModelTiming(n, _side(work, alone[n]), _side(work, ours[n]), _agreement(peer.build, alone[n][0].logits, ours[n]))
        for n in counts
    )
    return ModelBenchmark(
        model=model,
        prompt_tokens=prompt_tokens,
        steps=steps,
        rounds=options.rounds,
        isa=isa,
        load=(load, os.getloadavg()[0]),
        timings=timings,
        is_repeatable=not any(_differing(run.logits, all_ours[0].logits) for run in all_ours),
        reference=reference,
        left_to_llama=all_ours[0].left_to_llama,
    )
