"""`python -m parity.jobs.check.record_layouts LLAMA`: records the layouts that the pin computes, and their bits."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import typer

from parity.jobs.check.nodes import tally_nodes
from parity.nodes import NODE_OPS
from parity.nodes.op import NodeOp
from parity.reference.llama import find_llama
from parity.samples.pinned import Pinned, layout_key, pinned, save_pinned
from parity.subjects.backend import Backend
from parity.subjects.library import DEFAULT_TIMEOUT

ASSERTS = "asserts"


def record(backends: Sequence[Backend], op: NodeOp) -> Pinned:
    """Runs every layout. Raises ValueError if a plain sample fails, which is a fault of the op's definition or of
    llama.cpp."""
    found, known_right = Pinned(), pinned(op.name).all_digests
    waiting = list(backends)
    while waiting:
        backend = waiting.pop()
        tally = tally_nodes(op, [backend], found, is_quick=False, known_right=known_right)[backend]
        found.unsupported.update(dict.fromkeys(tally.asserting, ASSERTS))
        for trial, failure in tally.failures.items():
            if trial.is_plain:
                raise ValueError(f"{failure.detail}, on {trial}")
            found.unsupported[layout_key(trial)] = failure.verdict
        failed = {trial.key for trial in tally.failures}
        known_right.update(digest for key, digest in tally.digests.items() if key not in failed)
        found.digests[backend.build.label] = " ".join(sorted(set(tally.digests.values())))
        if failed:  # those layouts are then tried in their parts, on every build
            waiting = list(backends)
    return found


def main(
    llama: Path,
    ops: list[str] = typer.Argument(None),  # noqa: B008
) -> None:
    """Record the named ops, or else all, on each build of LLAMA that runs natively."""
    with ExitStack() as cleanup:
        builds = (build for build in find_llama(llama).builds.values() if build.is_for_this_host)
        backends = [Backend(build.name, build.cpu_library, DEFAULT_TIMEOUT) for build in builds]
        backends = [cleanup.enter_context(closing(backend)) for backend in backends if backend.build.ran == "native"]
        has_failed = False
        for name in ops or NODE_OPS:
            try:
                found = record(backends, NODE_OPS[name])
            except ValueError as error:
                typer.echo(f"{name} is not recorded: the pin {error}")
                has_failed = True
                continue
            for layout, failure in found.unsupported.items():
                if failure != ASSERTS:
                    typer.echo(f"{name}, {layout}: {failure}")
            save_pinned(name, found)
    raise typer.Exit(has_failed)


if __name__ == "__main__":
    typer.run(main)
