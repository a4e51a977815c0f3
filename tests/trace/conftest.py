import pytest

from parity.inputs.model import open_model
from parity.locate import FIXTURES
from parity.trace.file import open_trace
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


@pytest.fixture(params=["pinned_llama", "conda_llama"])
def any_llama(request):
    return request.getfixturevalue(request.param)
