"""A few of the models of `make architectures`, which between them have the ops that our own tiny models lack."""

import pytest

from parity.trace.file import open_trace
from tests.ggml_backend.every_architecture import REFUSED, SAME, OnOurBackend, replayed, write_models

# Some ops of each, and what becomes of it with PARITY_BATCH_INVARIANT=1.
MODELS = {
    "laguna": ({"ABS", "POOL_1D", "LOG", "CEIL"}, SAME),
    "metis16": ({"MEAN", "ARGMAX"}, SAME),
    "zaya1": ({"STEP"}, SAME),
    "xing4_0": ({"DSV4_HC_PRE", "DSV4_HC_COMB", "DSV4_HC_POST"}, SAME),
    "qwen4exp": ({"SGN", "LIGHTNING_INDEXER", "TOP_K_MASK"}, REFUSED),
    "minimax-m3": ({"POOL_2D", "ARANGE", "CPY"}, SAME),
    "inkling2": ({"FLASH_ATTN_EXT"}, REFUSED),  # with a mask for each head
}


@pytest.fixture(scope="module")
def on_our_backend(pinned_llama, backend, tmp_path_factory):
    return OnOurBackend(pinned_llama, tmp_path_factory.mktemp("client"))


@pytest.fixture(scope="module")
def models(pinned_llama, tmp_path_factory):
    written = write_models(pinned_llama, tmp_path_factory.mktemp("models"), "|".join(MODELS))
    return {path.stem.removesuffix("-moe"): path for path in written}


@pytest.mark.parametrize("name", MODELS)
def test_our_kernels_and_our_backend_give_the_logits_of_x64(pinned_llama, on_our_backend, models, tmp_path, name):
    ops, when_invariant = MODELS[name]
    assert replayed(models[name], pinned_llama, tmp_path / "trace.gguf") == SAME
    assert ops <= {node.op for step in open_trace(tmp_path / "trace.gguf").steps for node in step.nodes}
    assert on_our_backend.in_the_same_batches(models[name]) == SAME
    assert on_our_backend.invariant(models[name]) == when_invariant
