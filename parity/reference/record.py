"""Records a dump from the builds of a real llama.cpp."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from parity.errors import ParityError, nearest
from parity.files import whole_or_nothing
from parity.inputs.case import Case, Op, all_ops
from parity.inputs.suite import Suite
from parity.native.isa import HOST_ARCH, Unavailable
from parity.native.process import Crash
from parity.reference.dump import Dump, Stored, store, write_dump
from parity.reference.live import LiveBuild
from parity.reference.llama import RECORDED_BUILDS, Llama
from parity.reference.names import Reference, paths_of
from parity.selection import EVERYTHING, Selection

Progress = Callable[[int, int, str], None]  # done, total, what comes next


# These quantizers lie wholly in libggml-base and take half a minute to set up their grids, ten times that under QEMU.
GRID_TYPES = ("IQ1", "IQ2", "IQ3")


def no_progress(done: int, total: int, what: str) -> None:
    pass


def _record_case(case: Case, family: list[LiveBuild]) -> tuple[dict[Reference, Stored], list[str]]:
    outputs: dict[Reference, Stored] = {}
    live, failures = family[0], []
    for path in paths_of(case.op.section):
        reference = Reference(live.build.name, path)
        try:
            if (output := live.run(path, case)) is not None:
                outputs |= dict.fromkeys((Reference(member.build.name, path) for member in family), store(output))
        except Crash as crash:
            # ggml's messages begin with the folder that it was built in, which says nothing and varies.
            message = crash.output.partition("\n")[0].rpartition("/ggml/")[2]
            failures.append(f"{reference} {crash.what} on {case.op}, case {case.name}: {message}")
    return outputs, failures


def _families(op: Op, builds: list[LiveBuild]) -> list[list[LiveBuild]]:
    """Builds that run the very same code for an op. The first of each family runs it for all."""
    if not (op.section == "quantize" and op.format.name.startswith(GRID_TYPES)):
        return [[live] for live in builds]
    by_base: dict[Path, list[LiveBuild]] = {}
    for live in builds:
        if live.build.arch == HOST_ARCH:
            by_base.setdefault(live.build.base_library, []).append(live)
    return list(by_base.values())


def record(
    llama: Llama,
    suite: Suite,
    builds: Collection[str] = (),
    selection: Selection = EVERYTHING,
    progress: Progress = no_progress,
) -> Dump:
    """A build that cannot run, or a case that aborts, is listed in `failures` and costs nothing else."""
    for name in builds:
        if name not in (*llama.builds, "all"):
            raise ParityError(f"{llama.folder} has no build {name!r}. {nearest(name, llama.builds)}")
    builds = () if "all" in builds else builds or [name for name in llama.builds if name in RECORDED_BUILDS]
    dump, running, ops = Dump(suite.model_digest), [], all_ops()
    with ThreadPoolExecutor(os.cpu_count()) as threads, ExitStack() as stack:
        for name, build in llama.builds.items():
            if builds and name not in builds:
                continue
            live = stack.enter_context(closing(LiveBuild(build)))
            try:
                dump.fingerprints[name] = live.fingerprint
                running.append(live)
            except (Unavailable, Crash) as why:
                dump.failures.append(f"{name} cannot run on this host: {why}")
        for done, op in enumerate(ops):
            progress(done, len(ops), str(op))
            for case in suite.cases(op) if running and selection.may_take(str(op), further=suite.tensor_names) else ():
                if selection.takes(str(op), case.name):
                    dump.digests[case.key], dump.outputs[case.key] = case.digest, {}
                    for outputs, failures in threads.map(partial(_record_case, case), _families(op, running)):
                        dump.outputs[case.key] |= outputs
                        dump.failures += failures
    if not any(dump.outputs.values()):
        raise ParityError("\n".join(["Nothing was recorded.", *(dump.failures or ["No case matches -k."])]))
    return dump


def record_to_file(
    path: Path, llama: Llama, suite: Suite, builds: Collection[str], selection: Selection, progress: Progress
) -> Dump:
    # Opened first, so that a bad path is refused before the minutes of recording.
    with whole_or_nothing(path) as temporary:
        dump = record(llama, suite, builds, selection, progress)
        write_dump(dump, temporary)
    dump.path = path
    return dump
