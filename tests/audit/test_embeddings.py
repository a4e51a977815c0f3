"""Embedding models, and the other architectures, without a trace. llama.cpp's own tensors stand for an engine's."""

import numpy as np
import pytest
from gguf import PoolingType

from parity.inputs.tiny_models.encoders import bert
from parity.jobs.audit.run import audit_arrays
from parity.trace.options import Options
from parity.trace.record import record_trace
from tests.trace import architectures

TOKENS = architectures.PROMPT[:7]


@pytest.fixture
def audit(pinned_llama, tmp_path):
    def audit(arrays):
        np.savez(tmp_path / "mine.npz", **{f"t{index}": array for index, array in enumerate(arrays)})
        return audit_arrays(tmp_path / "mine.npz", tmp_path / "model.gguf", pinned_llama, TOKENS)

    return audit


def layer_outputs(trace):
    """The last tensor of each layer, for the tokens of all the steps."""
    steps = [{node.layer: node for node in step.nodes if not node.is_view} for step in trace.steps]
    layers = [layer for layer in steps[0] if layer is not None]
    return [
        np.concatenate(
            [step[layer].values().reshape(len(each.tokens), -1) for step, each in zip(steps, trace.steps, strict=True)]
        )
        for layer in layers
    ]


@pytest.mark.parametrize("pooling", [PoolingType.MEAN, PoolingType.CLS])
def test_an_embedding_is_checked_with_its_pooling(pinned_llama, tmp_path, audit, pooling):
    bert(tmp_path / "model.gguf", pooling=pooling)
    trace = record_trace(tmp_path / "model.gguf", pinned_llama, TOKENS, tmp_path / "trace.gguf")
    layers, embedding = layer_outputs(trace), trace.steps[0].output
    assert audit([*layers, embedding / np.linalg.norm(embedding)]).exit_status == 0
    assert audit(layers).exit_status == 2
    last_token = next(node for node in trace.steps[0].nodes if node.name == "result_embd").values()[0, 0, -1]
    wrong = audit([*layers, last_token / np.linalg.norm(last_token)]).first_wrong
    assert (wrong.array, wrong.cause.cause) == (f"t{len(layers)}", "pooling")


@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_any_architecture_is_matched_by_value(pinned_llama, tmp_path, audit, name):
    architectures.ARCHITECTURES[name](tmp_path / "model.gguf")
    trace = record_trace(
        tmp_path / "model.gguf", pinned_llama, TOKENS, tmp_path / "trace.gguf", Options(steps=0, batch=1)
    )
    found = audit([*layer_outputs(trace), np.stack([step.logits for step in trace.steps])])
    assert (found.exit_status, found.unused) == (0, ())
