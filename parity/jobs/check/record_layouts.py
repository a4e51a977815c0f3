"""`python -m parity.jobs.check.record_layouts LLAMA`: records the layouts that the pin does not compute correctly."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import typer

from parity.files import whole_or_nothing
from parity.jobs.check.nodes import NodeCheck, trials_of
from parity.nodes import NODE_OPS
from parity.nodes.op import NodeOp
from parity.reference.llama import find_llama
from parity.runners.ggml import Asserts
from parity.samples.layouts import DENSE
from parity.samples.pinned import TABLE, layout_key, unsupported_layouts
from parity.subjects.backend import Backend
from parity.subjects.ggml import Declined
from parity.subjects.library import DEFAULT_TIMEOUT


def failing_layouts(backend: Backend, op: NodeOp) -> dict[str, str]:
    """How the op fails on the backend, by the key of each layout in which it does.

    The dense layout is never excused: a failure there is a fault of the op's definition, or of llama.cpp.
    """
    check = NodeCheck(backend, op)
    failing: dict[str, str] = {}
    for trial in trials_of(op, is_quick=False):
        key = layout_key(trial.sample, trial.layout)
        if trial.layout == DENSE or key in failing:
            continue
        try:
            if failure := check.attempt(replace(trial, threads=1)):
                failing[key] = failure.verdict
        except Asserts:
            failing[key] = "asserts"
        except Declined:
            pass
    return failing


def main(llama: Path, ops: list[str] = typer.Argument(None)) -> None:  # noqa: B008
    """Record the named ops, or else all, on each build of LLAMA that runs natively."""
    table = {name: layouts for name, layouts in unsupported_layouts().items() if name in NODE_OPS}
    recorded: dict[str, dict[str, str]] = {name: {} for name in ops or NODE_OPS}
    for build in find_llama(llama).builds.values():
        with closing(Backend(build.name, build.cpu_library, DEFAULT_TIMEOUT)) as backend:
            if backend.build.ran != "native":
                continue
            for name in recorded:
                recorded[name] |= failing_layouts(backend, NODE_OPS[name])
    for name, layouts in recorded.items():
        for layout, failure in layouts.items():
            typer.echo(f"{name}: {layout}: {failure}")
    with whole_or_nothing(TABLE) as temporary:
        kept = {name: layouts for name, layouts in (table | recorded).items() if layouts}
        temporary.write_text(json.dumps(kept, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    typer.run(main)
