import pytest

from parity.native.targets import HOST_ARCH
from parity.reference.ggml_backend import build_backend


@pytest.fixture(scope="session")
def backend():
    """Ask for a llama.cpp first: the first use fetches the pin's headers."""
    if HOST_ARCH != "x86_64":
        pytest.skip("these tests run llama.cpp's x64 beside the backend")
    return build_backend()


@pytest.fixture
def with_backend(backend):
    return {"GGML_BACKEND_PATH": str(backend)}
