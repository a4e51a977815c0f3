from dataclasses import replace

import pytest

from parity.inputs.model import open_model
from parity.locate import FIXTURES
from parity.trace.file import TraceWriter, open_trace
from parity.trace.record import record_trace
from tests.trace.tiny_models import write_tiny_qwen


@pytest.fixture(scope="session")
def fixture_trace():
    return open_trace(FIXTURES / "trace.gguf")


@pytest.fixture(scope="session")
def fixture_model():
    return open_model(FIXTURES / "model.gguf")


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return write_tiny_qwen(tmp_path_factory.mktemp("qwen") / "qwen.gguf")


@pytest.fixture
def record_again(pinned_llama, tmp_path, monkeypatch):
    """Records with the pin, and keeps of the libm probe only the functions that the committed trace has."""

    def record(committed, model, prompt, options=None):
        def finish(self, fingerprint, *rest, real=TraceWriter.finish):
            libm = {name: fingerprint.libm[name] for name in committed.fingerprint.libm}
            real(self, replace(fingerprint, libm=libm), *rest)

        monkeypatch.setattr(TraceWriter, "finish", finish)
        again = record_trace(model, pinned_llama, prompt, tmp_path / "t", options)
        if again.fingerprint != committed.fingerprint:
            pytest.skip("this llama.cpp has another compiler or libm than the committed trace")
        return again

    return record


@pytest.fixture(params=["pinned_llama", "conda_llama"])
def any_llama(request):
    return request.getfixturevalue(request.param)
