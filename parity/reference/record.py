"""Records a dump from the builds of a real llama.cpp."""

import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from parity.errors import ParityError, nearest
from parity.files import whole_or_nothing
from parity.native.targets import HOST_ARCH, Unavailable
from parity.ops import all_ops
from parity.ops.base import RECORDED_BUILDS, Case, Op, Reference
from parity.ops.suite import Suite
from parity.progress import Progress, no_progress
from parity.reference.dump import Dump, Stored, store, write_dump
from parity.reference.llama import Llama, fingerprint_of
from parity.selection import EVERYTHING, Selection
from parity.subjects.ggml import GgmlLibrary, GgmlSubject
from parity.subjects.ggml_files import base_library_of
from parity.subjects.library import CrashOnLoad

Family = list[GgmlLibrary]  # builds that run the very same code for an op; the first runs it for all


def _record_case(case: Case, family: Family) -> tuple[dict[Reference, Stored], list[str]]:
    outputs: dict[Reference, Stored] = {}
    failures = []
    for path in case.op.paths:
        outcome = (subject := GgmlSubject(family[0], case.op, path)).run(case)
        if outcome.output is not None:
            outputs |= dict.fromkeys((Reference(it.build.label, path) for it in family), store(outcome.output))
        elif outcome.fault:
            failures.append(f"{subject.kernel.name} {outcome.fault.what}")
    return outputs, failures


def _families(op: Op, builds: list[GgmlLibrary]) -> list[Family]:
    if not op.is_slow_to_set_up:
        return [[ggml] for ggml in builds]
    by_base: dict[Path | None, Family] = {}
    for ggml in builds:
        if ggml.build.runtime.arch == HOST_ARCH:
            by_base.setdefault(base_library_of(ggml.path), []).append(ggml)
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
    builds = builds or [name for name in llama.builds if name in RECORDED_BUILDS] or ["all"]
    dump, running, ops = Dump(suite.model_digest), [], all_ops()
    with ThreadPoolExecutor(os.cpu_count()) as threads, ExitStack() as stack:
        for name, build in llama.builds.items():
            if name not in builds and "all" not in builds:
                continue
            try:
                ggml = stack.enter_context(closing(build.open()))
                dump.fingerprints[name] = fingerprint_of(ggml)
                running.append(ggml)
            except (Unavailable, CrashOnLoad) as why:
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
