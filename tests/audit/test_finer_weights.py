"""An engine may run the float32 checkpoint that an F16 model was converted from."""

from functools import cache

import numpy as np
import pytest

from parity.inputs.model import open_model
from parity.jobs.audit.run import audit_arrays
from parity.locate import FIXTURES
from parity.trace.file import open_trace
from tests.audit import engine

TOKENS = open_trace(FIXTURES / "trace.gguf").prompt


@pytest.fixture(scope="module")
def f16_model(tmp_path_factory):
    return engine.write_deep_model(tmp_path_factory.mktemp("f16") / "model.gguf", 2, in_f16=True)


@pytest.fixture
def audit(pinned_llama, f16_model, tmp_path, without_causes):
    def audit(fault=None):
        ran = engine.run(TOKENS, "float32", fault, 1)
        np.savez(tmp_path / "mine.npz", **{name: ran[name] for name in ("embd", "l_out-0", "l_out-1", "logits")})
        return audit_arrays(tmp_path / "mine.npz", f16_model, pinned_llama, TOKENS, arithmetic="float32")

    return audit


def test_the_unrounded_weights_pass_and_a_fault_still_shows(audit):
    assert audit().exit_status == 0
    assert audit("scale").first_wrong.layer == 1


def test_an_engine_with_the_models_own_weights_gets_tighter_limits(audit, f16_model, monkeypatch):
    loose = {node.label: node.allowed for node in audit().nodes}

    @cache
    def rounded_weight(name):
        tensor = open_model(f16_model).tensors[f"{name}.weight"]
        return tensor.format.dequantize(tensor.data.reshape(-1, tensor.data.shape[-1]))

    monkeypatch.setattr(engine, "weight", rounded_weight)
    found = audit()
    assert found.exit_status == 0
    assert all(node.allowed < loose[node.label] / 5 for node in found.nodes if node.layer is not None)
