"""Times a whole model with our ggml backend and in each peer, and compares the logits."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np

from parity.arrays import Floats
from parity.errors import ParityError, nearest
from parity.inputs.model import open_model
from parity.jobs.bench.contenders import EVERY_SETTING, Contender, Side, in_the_running
from parity.jobs.bench.llama_client import BACKEND_VARIABLE, INVARIANT_VARIABLE, LlamaClient, Settings, Work
from parity.jobs.bench.options import Options
from parity.native.targets import best_isa, isas
from parity.progress import Progress, no_progress
from parity.reference.ggml_backend import build_backend
from parity.reference.llama import find_llama, find_subject
from parity.trace.defaults import best_build
from parity.trace.libllama import DEFAULT_BUILD, files_of, locate

PROMPT_TOKENS, STEPS = 256, 32
MOST_TOKENS, MOST_STEPS = 1 << 17, 1024
TILED_FROM_TOKENS, USUAL_BATCH = 64, 512  # llama.cpp's


@dataclass(frozen=True)
class Agreement:
    """Of our logits with those of one build of llama.cpp alone. The counts are of the run that differs most."""

    build: str
    logits: int
    differing: int
    largest_difference: float


@dataclass(frozen=True)
class PeerTiming:
    name: str  # the build of `--llama`, or a folder given with `--peer`
    flash_attention: bool
    repack: bool
    side: Side


@dataclass(frozen=True)
class ModelTiming:
    threads: int
    llama: Side  # the build of `--llama`, at its default settings
    ours: Side
    agreement: Agreement
    peers: tuple[PeerTiming, ...]  # each build at each choice of settings

    @property
    def fastest_on_the_prompt(self) -> PeerTiming:
        return max(self.peers, key=lambda peer: peer.side.prompt_rate)

    @property
    def fastest_in_decoding(self) -> PeerTiming:
        return max(self.peers, key=lambda peer: peer.side.decode_rate)


@dataclass(frozen=True)
class ModelBenchmark:
    model: str
    context: int  # the tokens before the prompt
    prompt_tokens: int
    steps: int
    rounds: int
    isa: str
    is_batch_invariant: bool  # our backend ran with `PARITY_BATCH_INVARIANT=1`
    load: tuple[float, float]
    timings: tuple[ModelTiming, ...]
    is_repeatable: bool  # our logits are the same in every round and on every thread count
    reference: Agreement | None  # with x64 on one thread, if this llama.cpp has it
    left_to_llama: tuple[str, ...]

    @property
    def failed(self) -> bool:
        return not self.is_repeatable or bool(self.reference and self.reference.differing)


def _differing(one: Floats, other: Floats) -> int:
    return int(np.count_nonzero(one.view(np.uint32) != other.view(np.uint32)))


def _agreement(build: str, theirs: Floats, ours: Sequence[Floats]) -> Agreement:
    worst = max(ours, key=lambda logits: _differing(logits, theirs))
    with np.errstate(invalid="ignore"):
        distance = np.nan_to_num(np.abs(worst - theirs), posinf=0).max()
    return Agreement(build, theirs.size, _differing(worst, theirs), float(distance))


def _is_batch_invariant() -> bool:
    return os.environ.get(INVARIANT_VARIABLE) == "1"


def _agreement_with_x64(client: LlamaClient, llama: Path, work: Work, ours: Sequence[Floats]) -> Agreement | None:
    if DEFAULT_BUILD not in find_llama(llama).builds:
        return None
    x64 = locate(llama, DEFAULT_BUILD)
    if not _is_batch_invariant():
        return _agreement(DEFAULT_BUILD, client.run(work, x64, 1, {}).logits, ours)
    # x64 reads everything as one prompt, in batches of equal size so that each takes its tiled path.
    tokens = work.context + work.prompt_tokens + work.steps
    batch = math.ceil(tokens / math.ceil(tokens / USUAL_BATCH))
    last = client.run(Work(work.model, tokens, steps=0), x64, 1, {}, Settings(batch=batch)).logits
    return _agreement(DEFAULT_BUILD, last, [logits[-1:] for logits in ours])


def _timing(ours: Contender, peers: Sequence[Contender]) -> ModelTiming:
    llama = peers[0]
    return ModelTiming(
        threads=ours.threads,
        llama=llama.side,
        ours=ours.side,
        agreement=_agreement(llama.name, llama.runs[0].logits, [run.logits for run in ours.runs]),
        peers=tuple(PeerTiming(it.name, it.settings.flash_attention, it.settings.repack, it.side) for it in peers),
    )


def _check_sizes(context: int, prompt_tokens: int, steps: int) -> None:
    for name, value, least, most in (
        ("context", context, 0, MOST_TOKENS),
        ("prompt-tokens", prompt_tokens, 1, MOST_TOKENS),
        ("steps", steps, 1, MOST_STEPS),
    ):
        if not least <= value <= most:
            raise ParityError(f"--{name} must be from {least} to {most}, not {value}.")
    if _is_batch_invariant() and context + prompt_tokens + steps < TILED_FROM_TOKENS:
        raise ParityError(
            f"With {INVARIANT_VARIABLE}=1, --context, --prompt-tokens and --steps must add up to {TILED_FROM_TOKENS} "
            "or more, or the logits cannot be checked."
        )


def _chosen_isa(names: Sequence[str]) -> str:
    if len(names) > 1:
        raise ParityError("A model is timed on one build of our kernels. Give --isa one name.")
    if names and names[0] not in isas():
        raise ParityError(f"--isa: there is no build {names[0]!r}. {nearest(names[0], isas())}")
    return names[0] if names else best_isa().name


def bench_model(
    model: str,
    options: Options,
    *,
    other_peers: Sequence[Path] = (),
    context: int = 0,
    prompt_tokens: int = PROMPT_TOKENS,
    steps: int = STEPS,
    progress: Progress = no_progress,
) -> ModelBenchmark:
    _check_sizes(context, prompt_tokens, steps)
    isa = _chosen_isa(options.isas)
    if not options.llama:
        raise ParityError("A model runs in llama.cpp, so give --llama DIR. `make reference` builds the pinned one.")
    work = Work(open_model(model).path.absolute(), prompt_tokens, steps, context)
    host = locate(options.llama, options.against or best_build(options.llama))
    builds = {host.build: host}
    builds |= {str(folder): files_of(find_subject(folder), best_build(folder)) for folder in other_peers}
    progress(0, 1, "building our backend")
    with_ours = {BACKEND_VARIABLE: os.environ.get(BACKEND_VARIABLE) or str(build_backend()), "PARITY_KERNELS_ISA": isa}
    counts, load = sorted({1, options.threads}), os.getloadavg()[0]

    with TemporaryDirectory(prefix="parity-bench-") as folder:
        clients = {name: LlamaClient(files, Path(mkdtemp(dir=folder))) for name, files in builds.items()}
        ours = {n: Contender("ours", clients[host.build], host, work, n, variables=with_ours) for n in counts}
        sides = list(product(builds, EVERY_SETTING))
        peers = {n: [Contender(name, clients[name], builds[name], work, n, how) for name, how in sides] for n in counts}
        turns = list(product(range(options.rounds), counts))
        for done, (_, threads) in enumerate(turns):
            progress(done, len(turns) + 1, f"threads: {threads}")
            for contender in (ours[threads], *in_the_running(peers[threads])):
                contender.take_turn()
        progress(len(turns), len(turns) + 1, f"{DEFAULT_BUILD} on one thread")
        our_logits = [run.logits for contender in ours.values() for run in contender.runs]
        reference = _agreement_with_x64(clients[host.build], options.llama, work, our_logits)

    return ModelBenchmark(
        model=model,
        context=context,
        prompt_tokens=prompt_tokens,
        steps=steps,
        rounds=options.rounds,
        isa=isa,
        is_batch_invariant=_is_batch_invariant(),
        load=(load, os.getloadavg()[0]),
        timings=tuple(_timing(ours[n], peers[n]) for n in counts),
        is_repeatable=not any(_differing(logits, our_logits[0]) for logits in our_logits),
        reference=reference,
        left_to_llama=ours[1].runs[0].left_to_llama,
    )
