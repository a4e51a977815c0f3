"""An audit blames the first wrong array, and names a cause that is true of the whole engine."""

import re

import numpy as np
import pytest

from parity.inputs.tiny_models.dense import gemma3
from parity.jobs.audit.causes import CauseSearch
from parity.jobs.audit.run import audit_arrays, audit_run
from parity.locate import FIXTURES
from parity.trace.file import open_trace
from parity.trace.options import Options
from parity.trace.record import record_trace
from tests.audit import engine
from tests.trace import architectures

TOKENS = [token for step in open_trace(FIXTURES / "trace.gguf").steps for token in step.tokens]
# What two kinds of engine save, by their own names and llama.cpp's.
BUFFERS = {"q": "Qcur#2", "k": "Kcur#2", "v": "Vcur", "xb": "kqv_out", "hb": "ffn_swiglu", "x": "l_out"}
MODULES = {"norm1": "attn_norm", "attention": "attn_out", "norm2": "ffn_norm", "mlp": "ffn_out", "block": "l_out"}


@pytest.fixture
def audit(pinned_llama, tmp_path):
    def audit(saved, fault, layer, arithmetic="float32", model=FIXTURES / "model.gguf", layers=2):
        ran = engine.run(TOKENS, arithmetic, fault, layer, layers)
        arrays = {"embedding": ran["embd"]}
        for number in range(layers):
            arrays |= {f"{own}_{number}": ran[re.sub("#|$", rf"-{number}\g<0>", saved[own], count=1)] for own in saved}
        np.savez(tmp_path / "mine.npz", **arrays, logits=ran["logits"])
        return audit_arrays(tmp_path / "mine.npz", model, pinned_llama, TOKENS)

    return audit


def wrong_arrays(found):
    return [node.array for node in found.having("wrong")]


@pytest.mark.parametrize(
    ("saved", "fault", "wrong"),
    [
        (BUFFERS, "pairing", ["q_0", "k_0", "q_1", "k_1"]),
        (BUFFERS, "grouping", ["xb_0", "xb_1"]),
        (MODULES, "1 added", ["norm1_0", "norm2_0", "norm1_1", "norm2_1"]),
    ],
)
@pytest.mark.usefixtures("without_causes")
def test_a_fault_in_every_layer_leaves_no_array_unused(audit, saved, fault, wrong):
    found = audit(saved, fault, "all")
    assert (wrong_arrays(found), found.unused) == (wrong, ())


@pytest.mark.usefixtures("without_causes")
def test_a_fault_without_a_cause_lies_outside_the_part_that_a_right_array_clears(audit):
    wrong = audit({"hb": "ffn_swiglu", "up": "ffn_up", "x": "l_out"}, "gelu", 1).first_wrong
    assert (wrong.array, wrong.part, wrong.cause) == ("hb_1", "feed-forward", None)


@pytest.mark.parametrize("arithmetic", ["float32", "bfloat16"])
def test_a_scaled_embedding_is_not_taken_for_the_first_norms_eps(audit, arithmetic):
    found = audit(MODULES, "scaled embedding", None, arithmetic)
    assert {node.cause.labels for node in found.having("wrong")} == {("embd",)}


def test_a_scaled_residual_is_not_taken_for_a_scaled_branch(audit):
    found = audit(MODULES, "scaled residual", 1)
    assert {node.cause.labels for node in found.having("wrong")} == {("ffn_inp-1",)}


def test_a_mask_that_only_the_prompt_lacks_is_named(audit):
    cause = audit(MODULES, "no mask in the prompt", 1).first_wrong.cause
    assert (cause.cause, cause.layer, cause.alike) == ("mask", 1, ())


def test_a_norm_that_overwrites_the_residual_is_named_in_the_last_layer(audit):
    cause = audit(BUFFERS, "norm in place", 1).first_wrong.cause
    assert (cause.cause, cause.labels) == ("wiring", ("l_out-1",))


def test_overlapping_caches_are_named_in_every_layer(audit, tmp_path):
    found = audit(BUFFERS, "overlap", "all", model=engine.write_deep_model(tmp_path / "deep.gguf", 4), layers=4)
    assert [(node.layer, node.cause.cause) for node in found.having("wrong")] == [(at, "cache") for at in (1, 2, 3)]


def test_a_later_layers_cause_explains_the_first_wrong_tensor(audit, monkeypatch):
    monkeypatch.setattr(CauseSearch, "_may_search", lambda _, target, search: target.layer == 1)
    wrong = audit(MODULES, "gelu", "all").first_wrong
    assert (wrong.array, wrong.cause.labels) == ("mlp_0", ("ffn_swiglu-0",))


def test_a_mistyped_constant_of_an_activation_is_fitted(pinned_llama, tmp_path, save):
    gemma3(tmp_path / "model.gguf")
    trace = record_trace(
        tmp_path / "model.gguf", pinned_llama, architectures.PROMPT, tmp_path / "trace.gguf", Options(steps=0)
    )
    nodes = {node.label: node for node in trace.steps[0].nodes}
    gate, up = nodes["ffn_gate-0"].values(), nodes["ffn_up-0"].values()
    gelu = gate / 2 * (1 + np.tanh(0.7978845608 * (gate + 0.3 * gate**3)))
    arrays = save({"ffn_gate-0": gate, "ffn_up-0": up, "ffn_geglu-0": np.float32(gelu * up)})
    cause = audit_run(trace.path, arrays, tmp_path / "model.gguf").first_wrong.cause
    assert cause.labels == ("ffn_geglu-0",)
    assert float(re.findall(r"\d\.\d+", cause.detail)[0]) == 0.3


@pytest.mark.parametrize(("fault", "op"), [("gate for up", "SWIGLU"), ("fast exp", "SOFT_MAX")])
def test_a_cause_names_only_the_op_that_has_the_fault(audit, fault, op):
    cause = audit({"x": "l_out"}, fault, 1).first_wrong.cause
    assert (cause.op, cause.layer, len(cause.labels)) == (op, 1, 1)


@pytest.mark.parametrize(("fault", "op"), [(None, None), ("score cap", "SOFT_MAX")])
def test_the_layers_together_prove_a_fault_that_none_shows_alone(pinned_llama, tmp_path, fault, op):
    layers, tokens = 8, np.random.default_rng(0).integers(1024, size=12).tolist()
    ran = engine.run(tokens, "bfloat16", fault, "all", layers)
    np.savez(tmp_path / "mine.npz", **{name: ran[name] for name in ran if name.startswith(("l_out", "logits"))})
    model = engine.write_deep_model(tmp_path / "model.gguf", layers)
    found = audit_arrays(tmp_path / "mine.npz", model, pinned_llama, tokens)
    assert [node.cause.op for node in found.having("wrong")] == ([op] if op else [])


def test_norm_weights_that_the_engine_rounds_to_bfloat16_are_no_fault(audit, tmp_path):
    """The model's weights round to the engine's, and all in one direction."""
    model = engine.write_deep_model(tmp_path / "model.gguf", 2, norm_factor=1.0018)
    assert audit(MODULES, None, 0, "bfloat16", model).exit_status == 0
