"""Checks a ggml build on whole graphs: tiny models, or the user's own, run through its libllama."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from parity.errors import ParityError
from parity.jobs.check.checker import Checker
from parity.jobs.check.model_tally import ModelTally
from parity.judge.result import WHOLE_MODEL, Result
from parity.native.process import Crash, Worker
from parity.native.targets import Runtime
from parity.routes.job import Finished, run_models
from parity.routes.plans import TINY_ROUTES, Plan, own_plan, tiny_plans
from parity.subjects.backend import Backend
from parity.trace.defaults import best_build
from parity.trace.libllama import Installation, locate, locate_beside
from parity.trace.options import Options
from parity.verdicts import is_fault

OWN_MODEL = f"{WHOLE_MODEL} file"
TINY_MODELS = {f"{WHOLE_MODEL} {architecture}": architecture for architecture in TINY_ROUTES}


def model_names(checker: Checker) -> list[str]:
    """The names of the results that whole graphs can have: the model of the request, or else each tiny one."""
    return [OWN_MODEL] if checker.suite.model else list(TINY_MODELS)


def selected_models(checker: Checker, backend: Backend) -> list[str]:
    return [name for name in model_names(checker) if checker.selection.takes(name, backend.build.label)]


def check_models(checker: Checker, backend: Backend, names: Sequence[str]) -> list[Result]:
    """Runs the models of these names.

    No model's results depend on another's. Those of one call share a worker, which takes half a second to start.
    """
    build, passed = backend.build.label, Result("", backend.build.label, "native", "rounding", WHOLE_MODEL)
    tallies = {name: ModelTally(replace(passed, kernel=name, needs_bits=False), not backend.is_cpu) for name in names}
    waiting, why_waiting = list(names), ""
    with TemporaryDirectory(prefix="parity-models-") as folder:
        try:
            files = _installation(checker, backend)
            plans = {name: _plans(checker, backend, name, Path(folder)) for name in names}
            while waiting:
                _run_to_a_fault(checker, backend, files, waiting, plans, tallies)
        except ParityError as error:
            why_waiting = str(error).splitlines()[0].rstrip(".")
    results = []
    for name in names[: len(names) - len(waiting)]:
        for result in tallies[name].results():
            checker.digests[result.kernel, build] = tallies[name].digests[result.kernel]
            again = checker.request.command(name, build, None) if is_fault(result.verdict) else None
            results.append(replace(result, again=again))
        for gap in tallies[name].not_checked():
            checker.leave_out(build, gap.why, *gap.names)
    checker.leave_out(build, f"whole graphs, since {why_waiting}", *waiting)
    return results


def _installation(checker: Checker, backend: Backend) -> Installation:
    """The libllama that runs on this backend. Raises ParityError if there is none."""
    if backend.build.runtime.ran != "native":
        raise ParityError("libllama runs only on a CPU that has the build's instructions")
    if not checker.request.backend:
        return locate_beside(backend.build.label, backend.path)
    folder = Path(checker.request.llama or "")
    return locate(folder, best_build(folder))  # the CPU variant that ggml itself would load


def _plans(checker: Checker, backend: Backend, name: str, folder: Path) -> list[Plan]:
    if checker.suite.model:
        return [own_plan(checker.suite.model)]
    return tiny_plans(TINY_MODELS[name], folder, on_device=not backend.is_cpu)


def _run_to_a_fault(
    checker: Checker,
    backend: Backend,
    files: Installation,
    waiting: list[str],
    plans: dict[str, list[Plan]],
    tallies: dict[str, ModelTally],
) -> None:
    """Runs the waiting models in one worker, and takes each off the list. A fault ends the worker, whose memory it may
    have damaged."""
    request = checker.request
    seconds = max(math.ceil(backend.timeout), Options.timeout if checker.suite.model else 0)  # a real model is slow
    models = [plans[name] for name in waiting]
    worker = Worker(Runtime())
    try:
        for watch in backend.line_watches:
            watch.arm(worker)
        with closing(worker.stream(seconds, run_models, files, request.backend, models, request.seed)) as sent:
            for message in sent:
                tally = tallies[waiting[0]]
                tally.add(message)
                if isinstance(message, Finished) or tally.is_over:
                    waiting.pop(0)
                if tally.is_over or not waiting:
                    return
    except Crash as crash:
        tallies[name := waiting.pop(0)].add_crash(crash)
        if crash.kind == "timeout":
            raise ParityError(f"{name} hangs, and each of the others might take as long") from None
