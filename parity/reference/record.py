"""Records a dump from the builds of a real llama.cpp."""

import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from copy import deepcopy
from functools import partial
from itertools import chain
from pathlib import Path

from parity.errors import ParityError, nearest
from parity.native.elf import code_digest
from parity.native.targets import Unavailable
from parity.ops import all_ops
from parity.ops.base import RECORDED_BUILDS, Case, InLlama, Op, Reference, build_rank
from parity.ops.suite import Suite
from parity.overwrite import Output, check_outputs
from parity.progress import Progress, no_progress
from parity.reference.dump import DUMP, Dump, Stored, dump_key, store, write_dump
from parity.reference.llama import Llama, fingerprint_of
from parity.selection import EVERYTHING, Selection
from parity.subjects.ggml import GgmlLibrary, GgmlSubject
from parity.subjects.ggml_files import base_library_of
from parity.subjects.library import CrashOnLoad

Family = list[GgmlLibrary]  # builds that run the very same code for an op; the first runs it for all


def _record_case(
    case: Case, known: Mapping[Reference, Stored], family: Family
) -> tuple[dict[Reference, Stored], list[str]]:
    outputs: dict[Reference, Stored] = {}
    failures = []
    for path in InLlama.of(case.op).paths:
        references = (Reference(ggml.build.label, path) for ggml in family)
        lacking = [reference for reference in references if reference not in known]
        if not lacking:
            continue
        outcome = (subject := GgmlSubject(family[0], case.op, path)).run(case)
        if outcome.output is not None:
            outputs |= dict.fromkeys(lacking, store(outcome.output))
        elif outcome.fault:
            failures.append(f"{subject.kernel.name} {outcome.fault.what}")
    return outputs, failures


def _families(op: Op, builds: list[GgmlLibrary]) -> list[Family]:
    if not InLlama.of(op).is_slow_to_set_up:
        return [[ggml] for ggml in builds]
    by_base: dict[str, Family] = {}
    for ggml in builds:
        by_base.setdefault(code_digest(base_library_of(ggml.path) or ggml.path), []).append(ggml)
    return list(by_base.values())


def _starting_point(earlier: Dump | None, suite: Suite) -> Dump:
    if earlier is None:
        return Dump(suite.model_digest)
    if earlier.model_digest != suite.model_digest:
        raise ParityError(f"{earlier.path} was recorded from another model. Give --extend the same one.")
    return deepcopy(earlier)


def record(
    llama: Llama,
    suite: Suite,
    builds: Collection[str] = (),
    selection: Selection = EVERYTHING,
    progress: Progress = no_progress,
    earlier: Dump | None = None,
) -> Dump:
    """A build that cannot run, or a case that aborts, is listed in `left_out` and costs nothing else.
    With `earlier`, its outputs are kept, and only those that it lacks are computed."""
    for name in builds:
        if name not in (*llama.builds, "all"):
            raise ParityError(f"{llama.folder} has no build {name!r}. {nearest(name, llama.builds)}")
    selection.require_matches(chain(map(str, all_ops()), suite.case_names(all_ops())))
    builds = builds or [name for name in llama.builds if name in RECORDED_BUILDS] or ["all"]
    dump, running, ops, has_output = _starting_point(earlier, suite), [], all_ops(), False
    with ThreadPoolExecutor(os.cpu_count()) as threads, ExitStack() as stack:
        for name, build in llama.builds.items():
            if name not in builds and "all" not in builds:
                continue
            try:
                ggml = stack.enter_context(closing(build.open()))
                dump.admit(fingerprint_of(ggml))
                running.append(ggml)
            except (Unavailable, CrashOnLoad) as why:
                if name not in dump.fingerprints:
                    dump.skipped[name] = str(why)
        for done, op in enumerate(ops):
            progress(done, len(ops), str(op))
            for case in suite.cases(op) if running and selection.may_take(str(op), further=suite.tensor_names) else ():
                if selection.takes(str(op), case.name):
                    key, known = dump_key(case), dump.outputs_for(case) or {}
                    dump.digests[key], dump.outputs[key] = case.digest, dict(known)
                    for outputs, failures in threads.map(partial(_record_case, case, known), _families(op, running)):
                        dump.outputs[key] |= outputs
                        dump.failures += failures
                        dump.crashes += len(failures)
                    has_output |= bool(dump.outputs[key])
    if not has_output:
        raise ParityError("\n".join(["Nothing was recorded.", *(dump.left_out or ["No case matches -k."])]))
    dump.fingerprints = {name: dump.fingerprints[name] for name in sorted(dump.fingerprints, key=build_rank)}
    dump.failures = list(dict.fromkeys(dump.failures))
    return dump


def record_to_file(
    path: Path,
    llama: Llama,
    suite: Suite,
    builds: Collection[str],
    selection: Selection,
    progress: Progress,
    earlier: Dump | None = None,
) -> Dump:
    check_outputs([Output("-o", path, DUMP)])
    dump = record(llama, suite, builds, selection, progress, earlier)
    check_outputs([Output("-o", path, DUMP)])  # a file may have appeared during the minutes of recording
    write_dump(dump, path)
    dump.path = path
    return dump
