import numpy as np
import pytest

from parity.errors import ParityError
from parity.trace.options import Options
from parity.trace.record import record_trace
from tests.trace.tiny_models import write_tiny_qwen


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_qwen(tmp_path_factory.mktemp("qwen") / "qwen.gguf")


def test_a_devices_nodes_are_read_from_its_memory(vulkan, model, tmp_path):
    on_device, on_cpu = (
        record_trace(model, vulkan, [1, 2, 3], tmp_path / f"{name}.gguf", Options(steps=0, backend=name))
        for name in ("vulkan", "CPU")
    )
    assert on_device.fingerprint.environment["backend"] == "Vulkan0"
    assert "backend" not in on_cpu.fingerprint.environment
    (step,), (other,) = on_device.steps, on_cpu.steps
    assert step.nodes[-1].data.tobytes() == step.logits.tobytes() != other.logits.tobytes()
    assert np.linalg.norm(step.logits - other.logits) < 0.1 * np.linalg.norm(other.logits)


def test_blas_takes_the_products_of_a_batch(conda_llama, model, tmp_path):
    with_blas, without = (
        record_trace(model, conda_llama, [1, 2, 3, 4] * 8, tmp_path / f"{name}.gguf", Options(steps=0, backend=name))
        for name in ("BLAS", "CPU")
    )
    assert (with_blas.fingerprint.blas, without.fingerprint.blas) == (True, False)
    assert with_blas.steps[0].logits.tobytes() != without.steps[0].logits.tobytes()


def test_an_unknown_device_is_refused(conda_llama, model, tmp_path):
    with pytest.raises(ParityError, match="no device 'CUDA0'"):
        record_trace(model, conda_llama, [1], tmp_path / "trace.gguf", Options(backend="CUDA0"))
