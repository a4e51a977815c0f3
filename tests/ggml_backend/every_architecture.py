"""`make architectures`: holds our kernels and our backend to x64 on each tiny model of the pin's test-llama-archs.

It prints a line for each model, and exits with status 1 if any has other logits or leaves us an op that we lack.
"""

import subprocess
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from parity.errors import ParityError
from parity.jobs.bench.llama_client import BACKEND_VARIABLE, INVARIANT_VARIABLE
from parity.jobs.replay.run import replay_trace
from parity.jobs.request import Request
from parity.native.targets import best_isa
from parity.reference.ggml_backend import build_backend
from parity.trace.defaults import tool_defaults
from parity.trace.libllama import locate
from parity.trace.options import Options
from parity.trace.record import record_trace
from tests.ggml_backend.cli_client import link_with_pin
from tests.ggml_backend.script_client import Script, ScriptClient

WRITER_FILES = ("tests/test-llama-archs.cpp", "common/common.cpp", "common/log.cpp")
SAME, REFUSED = "bit-identical", "refused"
LENGTH = 70  # of the text for the backend: enough for attention in tiles, with a tile left over


def write_models(llama, folder, pattern):
    """The models of the architectures whose whole names match a regular expression."""
    link_with_pin(program := folder / "test-llama-archs", [], WRITER_FILES, files := locate(llama, "x64"))
    command = [program, "--seed", "1", "--arch", f"^({pattern})$", "--out", folder]
    done = subprocess.run(command, cwd=files.cpu.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return sorted(folder.glob("*.gguf"))


def replayed(model, llama, trace_path):
    """How a trace of x64 replays on our kernels alone."""
    options = Options(steps=1, flash_attention=True, batch=3)
    trace = record_trace(model, llama, [5, 17, 3, 88, 41], trace_path, options)
    report = replay_trace(trace.path, Request.of(model=model, isa=best_isa().name))
    (chain,) = report.chains
    if (report.exit_status, report.logits_exact, chain.node_counts.by_numpy) == (0, True, 0):
        return SAME
    return f"status {report.exit_status}: {[gap.op for gap in chain.unsupplied] or chain.broken or chain.guilty[:1]}"


def _in_pieces(threads):
    pieces = range(3), [3], range(4, LENGTH - 2), [LENGTH - 2], [LENGTH - 1]
    script = Script(threads=threads, tokens=256, batch=256)
    for positions in pieces:
        script.decode((0, 0, positions))
    return script


def _beside_another_sequence():
    """The same text in two sequences of a unified cache, where the second has the first cells."""
    script = Script(tokens=256, batch=256, sequences=2, unified=1)
    script.decode((1, 0, range(5))).decode((0, 0, range(3)), (1, 0, [5])).decode((1, 0, [6]), (0, 0, [3]))
    return script.decode((0, 0, range(4, LENGTH - 1))).decode((0, 0, [LENGTH - 1]))


def _outcome(run, reference):
    if run.messages or any(run.statuses):
        return f"{run.messages[:1] or run.statuses}"
    return f"{len(unlike)} tokens differ" if (unlike := run.unlike(reference)) else SAME


class OnOurBackend:
    """Runs models on our backend, beside this CPU's best variant, and on x64 alone."""

    def __init__(self, llama, folder):
        self._x64, self._best = locate(llama, "x64"), locate(llama, tool_defaults(llama)[0])
        self._client, self._variables = ScriptClient(self._x64, folder), {BACKEND_VARIABLE: str(build_backend())}

    def in_the_same_batches(self, model):
        ours = self._client.run(model, _in_pieces(threads=2), self._best, self._variables)
        return _outcome(ours, self._client.run(model, _in_pieces(threads=1), self._x64, {}))

    def invariant(self, model):
        """Our logits in pieces and beside another sequence, against those of x64 in one batch."""
        ours = self._client.run(
            model, _beside_another_sequence(), self._best, {**self._variables, INVARIANT_VARIABLE: "1"}
        )
        if ours.messages and all(ours.statuses):
            return REFUSED
        return _outcome(ours, self._client.whole_texts(model, [LENGTH], self._x64, tokens=256, batch=256))


def _attempt(job, *arguments):
    """The job's outcome. One model that fails to run does not end the others."""
    try:
        return job(*arguments)
    except (AssertionError, ParityError) as error:
        return f"failed: {str(error)[-300:]!r}"


def main(llama: Path, pattern: Annotated[str, typer.Argument()] = ".*") -> None:
    counts = Counter()
    with TemporaryDirectory() as name:
        backend, models = OnOurBackend(llama, folder := Path(name)), write_models(llama, folder, pattern)
        for model in models:
            outcomes = {
                "replay": _attempt(replayed, model, llama, folder / "trace.gguf"),
                "backend": _attempt(backend.in_the_same_batches, model),
                "invariant": _attempt(backend.invariant, model),
            }
            print(f"{model.stem:28}", *(f"{job}: {outcome:14}" for job, outcome in outcomes.items()), flush=True)
            counts.update(outcomes.items())
    for (job, outcome), count in sorted(counts.items()):
        print(f"{job}: {count} of {len(models)} {outcome}")
    raise typer.Exit(0 if models and all(outcome in (SAME, REFUSED) for _, outcome in counts) else 1)


if __name__ == "__main__":
    typer.run(main)
