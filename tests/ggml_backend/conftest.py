import pytest

from parity.native.targets import HOST_ARCH
from parity.reference.ggml_backend import build_backend
from parity.reference.llama import find_llama
from parity.trace.defaults import tool_defaults
from parity.trace.libllama import locate


@pytest.fixture(scope="session")
def backend():
    """Ask for a llama.cpp first: the first use fetches the pin's headers."""
    if HOST_ARCH != "x86_64":
        pytest.skip("these tests run llama.cpp's x64 beside the backend")
    return build_backend()


@pytest.fixture
def with_backend(backend):
    return {"GGML_BACKEND_PATH": str(backend)}


@pytest.fixture(scope="session")
def builds(pinned_llama):
    """The pin's CPU variants by role. The quick reference has no `sandybridge`, so there the oldest is `x64`."""
    oldest = "sandybridge" if "sandybridge" in find_llama(pinned_llama).builds else "x64"
    names = {"x64": "x64", "oldest": oldest, "best": tool_defaults(pinned_llama)[0]}
    return {role: locate(pinned_llama, name) for role, name in names.items()}


@pytest.fixture
def differing(builds):
    """A variant whose own logits are not x64's."""
    build = builds["best" if builds["oldest"] == builds["x64"] else "oldest"]
    if build.build in ("x64", "sse42"):
        pytest.skip("this build of the pin has no variant with AVX that this CPU runs")
    return build
