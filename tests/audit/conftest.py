from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from parity.jobs.audit import causes
from parity.jobs.audit.run import audit_run
from parity.locate import FIXTURES
from parity.trace.file import open_trace
from parity.trace.options import Options
from parity.trace.record import record_trace
from tests.audit import engine

DEEP_LAYERS = 6


@dataclass(frozen=True)
class Traced:
    """A trace, on whose tokens the NumPy engine can run."""

    trace: Path
    model: Path
    layers: int = 2

    @cache  # noqa: B019
    def _run(self, *arguments):
        tokens = [token for step in open_trace(self.trace).steps for token in step.tokens]
        return engine.run(tokens, *arguments, layers=self.layers)

    def arrays(self, *arguments, only=("l_out", "logits")):
        return {name: array.copy() for name, array in self._run(*arguments).items() if name.startswith(only)}

    def audit(self, path, **options):
        return audit_run(self.trace, path, self.model, **options)


@pytest.fixture(scope="session")
def small():
    return Traced(FIXTURES / "trace.gguf", FIXTURES / "model.gguf")


@pytest.fixture(scope="session")
def record_deep(pinned_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    model = engine.write_deep_model(folder / "model.gguf", DEEP_LAYERS)

    @cache
    def record(layers=None):
        path, prompt = folder / f"trace-{layers}.gguf", open_trace(FIXTURES / "trace.gguf").prompt
        record_trace(model, pinned_llama, prompt, path, Options(steps=1, layers=layers))
        return Traced(path, model, DEEP_LAYERS)

    return record


@pytest.fixture
def without_causes(monkeypatch):
    """The search for a cause is most of a failing audit's time."""
    monkeypatch.setattr(causes, "MAX_SEARCHED_NODES", 0)


@pytest.fixture
def save(tmp_path):
    """Writes arrays as the .npy files of a folder."""

    def save(arrays):
        for name, array in arrays.items():
            (tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / "mine" / f"{name}.npy", array)
        return tmp_path / "mine"

    return save
