"""Runs a trace through each build of a kernel library."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path
from threading import Event

from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.results import Judged
from parity.jobs.audit.run import judge_trace
from parity.jobs.replay.chain import ChainRun
from parity.jobs.replay.kernel_choice import KernelChoice
from parity.jobs.replay.node_runner import NodeRunner
from parity.jobs.replay.numpy_stand_in import NUMPY, NumpyOrders
from parity.jobs.replay.results import Chain, NonFiniteNode, Place, Replay
from parity.jobs.request import Request, accepted_verdicts
from parity.jobs.traced_model import open_traced
from parity.judge.result import OTHER_LIBM, BuildStatus, Result, cannot_run, excused
from parity.native.targets import best_isa
from parity.ops.base import RECORDED_BUILDS
from parity.progress import Progress, no_progress
from parity.selection import Selection
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build, our_build
from parity.subjects.lineup import find_lineup
from parity.subjects.manifest import OUR_MANIFEST, our_manifest
from parity.trace.file import Trace
from parity.trace.nonfinite import first_nonfinite
from parity.verdicts import VERDICTS


def _results(runner: NodeRunner, choice: KernelChoice) -> Iterator[Result]:
    refusals = dict(choice.refusals)
    for subject, tally in runner.tallies.items():
        result = tally.result()
        yield replace(result, warnings=(*result.warnings, refusals.pop(subject))) if subject in refusals else result
    for subject, why in refusals.items():
        name, op = subject.kernel.name, str(subject.kernel.op)
        yield Result(name, subject.build, None, "skipped", op, cause="cannot-take-node", detail=why)


def _merged(results: Sequence[Result], builds: Sequence[Build], kernels: Sequence[Kernel]) -> tuple[Result, ...]:
    """One result for each kernel and build. Our stand-ins run beside every build, and keep their worst."""
    cells = {
        (result.kernel, result.build): result
        for result in sorted(results, key=lambda result: VERDICTS.index(result.verdict))
    }
    used = {result.kernel for result in results if result.build in {build.label for build in builds}}
    for build in builds:
        if build.path is not None:
            continue
        for kernel in kernels:
            if kernel.name in used:
                cells[kernel.name, build.label] = cannot_run(kernel, build)
    names = list(dict.fromkeys([*(kernel.name for kernel in kernels), *(result.kernel for result in results)]))
    labels = list(dict.fromkeys([*(build.label for build in builds), *(result.build for result in results)]))
    return tuple(sorted(cells.values(), key=lambda result: (names.index(result.kernel), labels.index(result.build))))


def _with_advice(result: Result, request: Request, traced: str, builds: Sequence[Build]) -> Result:
    """The result, with the `parity check` command that looks for its cause. A replay has no experiments of its own."""
    if result.verdict == "exact" or result.cause or result.build == NUMPY:
        return result
    against = (traced,) if traced in RECORDED_BUILDS else ()
    is_stand_in = all(result.build != build.label for build in builds)
    check = (
        Request(against=against) if is_stand_in else Request(kernels=request.kernels, lib=request.lib, against=against)
    )
    command = check.command(result.kernel, best_isa().name if is_stand_in else result.build, None)
    return replace(result, fix=f"`{command}` looks for the cause by experiment")


def _wrong_in_trace(trace: Trace, model: GgufFile, chains: Sequence[Chain], progress: Progress) -> Iterator[Judged]:
    """The nodes whose recorded output is outside its op's bound.

    A node whose bits a kernel gave has met the bound with that kernel's output, so only the others need judging.
    """
    doubted = {(guilty.place.step, guilty.place.label) for chain in chains for guilty in chain.guilty}
    is_whole = all(chain.node_counts.checked == chain.node_counts.total for chain in chains)
    if doubted or not is_whole:
        done, total = count(1), len(doubted) if is_whole else chains[0].node_counts.total
        only = doubted if is_whole else None
        judged = judge_trace(trace, model, lambda _: progress(next(done), total, "auditing the trace"), only)
        yield from (node for node in judged if node.verdict == "wrong")


def _nonfinite(trace: Trace) -> NonFiniteNode | None:
    if (found := first_nonfinite(trace)) is None:
        return None
    node = found.node
    return NonFiniteNode(Place(found.step, node.label, node.op, node.layer) if node else None, found.detail)


def _idle_kernels(kernels: Sequence[Kernel], results: Sequence[Result], chains: Sequence[Chain]) -> tuple[str, ...]:
    """The kernels that some build ran on no node. Ours may have run in their place, which says nothing of them."""
    ran = {(result.kernel, result.build) for result in results if result.verdict != "skipped"}
    return tuple(kernel.name for kernel in kernels if any((kernel.name, chain.build) not in ran for chain in chains))


def _idle_by_word(kernels: Sequence[Kernel], idle: Sequence[str], words: Sequence[str]) -> tuple[str, ...]:
    """The kernels of each word of -k that matches only idle ones."""
    names = []
    for word in words:
        matching = [kernel.name for kernel in kernels if Selection(word).takes(kernel.name, str(kernel.op))]
        if all(name in idle for name in matching):
            names += matching
    return tuple(dict.fromkeys(names))


def replay_trace(path: Path | None, request: Request, progress: Progress = no_progress) -> Replay:
    """Replays the trace at `path`, or the fixture's, in each build. Of the request it takes model, kernels, lib, isa,
    select, require, accept and timeout."""
    accept, selection = accepted_verdicts(request.accept), Selection(request.select)
    lineup = find_lineup(Path(request.kernels) if request.kernels else None, request.lib)
    require = lineup.known(request.require, "--require")
    selection.require_matches(name for kernel in lineup.kernels for name in (kernel.name, str(kernel.op)))
    kernels = [kernel for kernel in lineup.kernels if selection.takes(kernel.name, str(kernel.op))]
    trace, model = open_traced(path, request.model)
    progress(0, 0, "building")
    # A user's trace may be of a whole model, which would take many minutes in each emulated build of ours.
    by_default = [best_isa().name, *require] if path and not lineup.libraries else []
    builds = lineup.builds(request.isa or by_default)
    # Our best build for this host runs the ops that the library under test lacks.
    best, ours = best_isa().name, our_manifest()
    stand_ins = [replace(our_build(best), label=f"ours-{best}")] if lineup.libraries or request.select else []
    runnable, nodes_done, stopping = [build for build in builds if build.path], count(1), Event()
    numpy = NumpyOrders()
    nodes = sum(not node.is_view for step in trace.steps for node in step.nodes)

    def run(build: Build) -> tuple[Chain, list[Result]]:
        def after_node() -> None:
            if stopping.is_set():
                raise CancelledError
            progress(next(nodes_done), len(runnable) * nodes, "replaying")

        sources = [(build, lineup.manifest, kernels), *((stand_in, ours, ours.kernels) for stand_in in stand_ins)]
        with closing(KernelChoice(sources, numpy, request.timeout)) as choice:
            runner = NodeRunner(choice, trace.fingerprint)
            chain = ChainRun(build.label, trace, model, runner, after_node).run()
            results = list(_results(runner, choice))
        if not (chain.logits_exact or chain.guilty or chain.broken) and any(
            result.cause == OTHER_LIBM for result in results
        ):
            chain = replace(chain, broken="this host's libm is not the trace's; record the trace on this host")
        return chain, results

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        try:
            runs = list(threads.map(run, runnable))
        finally:  # after Ctrl-C or an error, the other builds must not run on for minutes
            stopping.set()
    chains = tuple(chain for chain, _ in runs)
    wrong_in_trace = tuple(_wrong_in_trace(trace, model, chains, progress))
    results = _merged([result for _, each in runs for result in each], builds, kernels)
    our_builds = {build.label for build in (stand_ins if lineup.libraries else (*builds, *stand_ins))} | {NUMPY}
    results = tuple(excused(result) if result.build in our_builds else result for result in results)
    results = tuple(_with_advice(result, request, trace.fingerprint.build, builds) for result in results)
    builds += [build for build in stand_ins if any(result.build == build.label for result in results)]
    statuses = [BuildStatus(build.label, build.ran, "", build.why_skipped, build.packages) for build in builds]
    if any(result.build == NUMPY for result in results):
        statuses.append(BuildStatus(NUMPY, "native", "NumPy orders of x64, not kernels"))
    used = {result.kernel for result in results if result.build not in our_builds}
    unused = tuple(kernel.name for kernel in kernels if kernel.name not in used)
    idle = _idle_kernels(kernels, results, chains)
    if lineup.manifest.path == OUR_MANIFEST:  # it has kernels for every op and type, and no model needs them all
        idle, unused = _idle_by_word(kernels, idle, selection.words), ()
    return Replay(
        results=results,
        builds=tuple(statuses),
        require=tuple(require),
        accept=accept,
        commented_out=lineup.commented_out,
        trace=str(trace.path),
        model=str(model.path),
        traced=trace.fingerprint,
        steps=len(trace.steps),
        chains=chains,
        unused=unused,
        logits_exact=bool(chains) and all(chain.logits_exact for chain in chains),
        wrong_in_trace=wrong_in_trace,
        nonfinite=_nonfinite(trace),
        output_kind=trace.steps[-1].output_kind,
        idle_kernels=idle,
        filtered=trace.filtered,
    )
