from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from parity.arrays import as_bytes
from parity.errors import ParityError
from parity.jobs import traced_model
from parity.jobs.audit import causes
from parity.jobs.audit.precision import USUAL
from parity.jobs.audit.run import audit_run
from parity.jobs.audit.trials import ArithmeticSearch
from parity.jobs.diff import diff_traces
from parity.jobs.replay.run import replay_trace
from parity.jobs.request import Request
from parity.locate import FIXTURES
from parity.report.audit_views import render_audit
from parity.trace.file import open_trace
from tests.audit import engine
from tests.cli import run_parity

TRACE = FIXTURES / "trace.gguf"


@pytest.fixture(scope="module")
def trace():
    return open_trace(TRACE)


@pytest.fixture
def saved(trace, tmp_path):
    def save(*arguments, only="", steps=3):
        arrays = engine.run([token for step in trace.steps[:steps] for token in step.tokens], *arguments)
        kept = {name: array for name, array in arrays.items() if name.startswith(only)}
        np.savez(tmp_path / "mine.npz", **kept)
        return tmp_path / "mine.npz"

    return save


@pytest.mark.parametrize(("name", "model"), [("trace", "model"), ("experts-trace", "experts")])
def test_every_node_of_llama_cpp_is_right(name, model):
    audit = audit_run(FIXTURES / f"{name}.gguf", None, FIXTURES / f"{model}.gguf")
    assert (audit.exit_status, audit.checked) == (0, audit.total)


@pytest.mark.parametrize(("only", "checked"), [("", 99), (("l_out", "logits"), 9)])
@pytest.mark.parametrize(("arithmetic", "named"), [("float32",) * 2, ("bfloat16",) * 2, ("q8", "activations")])
def test_a_correct_engine_passes_and_its_arithmetic_is_named(saved, arithmetic, named, only, checked):
    audit = audit_run(TRACE, saved(arithmetic, only=only), None)
    assert (audit.exit_status, audit.checked, audit.unused) == (0, checked, ())
    assert any(named in it for it in audit.arithmetics)


@pytest.mark.parametrize("arithmetic", ["float32", "q8"])
@pytest.mark.parametrize(
    ("fault", "layer", "label", "op", "words"),
    [
        ("eps", 0, "attn_norm-0", "RMS_NORM", "eps were 1e-06"),
        ("pairing", 1, "Qcur-1#2", "ROPE", "mode neox"),
        ("grouping", 1, "kqv_out-1", "MUL_MAT", "h % kv_heads"),
        ("mask", 0, "kqv_out-0", "SOFT_MAX", "the key after its own"),
        ("scale", 1, "kqv_out-1", "SOFT_MAX", "scale were 0.131"),
        ("gelu", 0, "ffn_swiglu-0", "SWIGLU", "GELU in its tanh form"),
        ("tail", 0, "ffn_out-0", "MUL_MAT", "the last 32"),
    ],
)
def test_a_fault_is_placed_and_named(saved, arithmetic, fault, layer, label, op, words):
    audit = audit_run(TRACE, saved(arithmetic, fault, layer, steps=1), None)
    assert (audit.first_wrong.label, audit.first_wrong.layer, audit.first_wrong.op) == (label, layer, op)
    assert words in audit.first_wrong.cause.detail
    assert {it.layer for it in audit.having("wrong")} == {layer}


def test_a_fault_that_nothing_declares_gets_no_name(saved):
    wrong = audit_run(TRACE, saved("q8", "nameless", steps=1), None).first_wrong
    assert (wrong.label, wrong.cause, wrong.facts[0]) == ("ffn_out-0", None, "wrong at positions 0-9")


@pytest.mark.parametrize(
    ("arithmetic", "fault", "only", "op", "culprit"),
    [
        ("float32", "eps", "l_out", "RMS_NORM", "norm-0#1"),
        ("bfloat16", "eps", "", "RMS_NORM", "norm-0#1"),
        *((it, "scale", "l_out", "SOFT_MAX", "kq_soft_max-0") for it in ("float32", "bfloat16", "q8")),
        ("bfloat16", "gelu", "l_out", "SWIGLU", "ffn_swiglu-0"),
    ],
)
def test_a_fault_that_is_no_larger_than_rounding_is_placed(saved, arithmetic, fault, only, op, culprit):
    wrong = audit_run(TRACE, saved(arithmetic, fault, only=only, steps=1), None).first_wrong
    assert (wrong.layer, wrong.op, wrong.cause.labels[0]) == (0, op, culprit)


def test_a_pass_says_how_far_off_a_setting_could_be(saved):
    """Here eps is really off by 0.9 of its value, and a layer of bfloat16 hides that."""
    audit = audit_run(TRACE, saved("bfloat16", "eps", only="l_out", steps=1), None)
    shares = {it.label: it.share for it in audit.nodes[0].unseen}
    assert audit.first_wrong is None
    assert shares["norm-0#1"] > 0.9
    assert shares["kq_soft_max-0"] < 0.05
    assert "RMS_NORM's eps" in render_audit(audit).plain


@pytest.mark.parametrize(
    ("fault", "op", "detail"),
    [
        ("variance", "RMS_NORM", "standard deviation"),
        ("eps outside", "RMS_NORM", "after the square root"),
        ("score cap", "SOFT_MAX", "soft cap of 30"),
        ("slow pairs", "ROPE", "only 32"),
        ("narrow angles", "ROPE", "angles"),
    ],
)
def test_a_formula_that_is_nearer_than_bfloat16_is_named(saved, fault, op, detail):
    wrong = audit_run(TRACE, saved("bfloat16", fault, "all", steps=1), None).first_wrong
    assert (wrong.layer, wrong.cause.op) == (0, op)
    assert detail in wrong.cause.detail


@pytest.mark.parametrize("only", ["", "l_out"])
def test_results_that_are_cut_off_are_no_wrong_eps(saved, only):
    audit = audit_run(TRACE, saved("cut bfloat16", only=only, steps=1), None)
    assert audit.first_wrong is None
    assert audit.having("unchecked")


def test_it_asks_only_for_tensors_that_an_engine_has(trace, saved):
    wrong = audit_run(TRACE, saved("float32", "tail", only="l_out", steps=1), None).first_wrong
    has = {it for it in engine.run(trace.steps[0].tokens) if "-1" not in it} - {"result_norm", "logits"}
    assert set(wrong.narrow_with) == has - {"l_out-0"}


def test_the_command_and_its_files(saved, tmp_path):
    page = tmp_path / "audit.html"
    run = run_parity("audit", TRACE, saved("float32", "tail", steps=1), "--html", page)
    first = run.json["first_wrong"]
    assert (run.status, run.json["checked"], run.json["total"]) == (1, 33, 150)
    assert [first[key] for key in ("step", "layer", "label", "op")] == [0, 0, "ffn_out-0", "MUL_MAT"]
    assert "leaves out the last 32" in run.out
    assert "first wrong: ffn_out-0" in page.read_text()
    assert page.read_text().count('class="wrong first-wrong"') == 1


def test_a_nan_is_wrong_and_a_misshapen_array_is_listed(trace, tmp_path):
    arrays = engine.run(trace.steps[0].tokens)
    arrays["attn_norm-0"][3, 5] = np.nan
    save_file({"attn_norm-0": arrays["attn_norm-0"], "Vcur-0": arrays["Vcur-0"].T.copy()}, tmp_path / "a.safetensors")
    audit = audit_run(TRACE, tmp_path / "a.safetensors", None)
    assert audit.first_wrong.facts[0] == "wrong at position 3; right at positions 0-2, 4-9"
    assert [(it.name, "shape" in it.why) for it in audit.unused] == [("Vcur-0", True)]


def test_arrays_of_no_node_are_an_error(tmp_path):
    np.save(tmp_path / "attn_nrom-0.npy", np.zeros(3))
    with pytest.raises(ParityError, match="attn_norm-0"):
        audit_run(TRACE, tmp_path, None)


def test_the_search_goes_on_when_later_tensors_belie_an_arithmetic(saved, monkeypatch):
    is_shown = ArithmeticSearch._is_shown

    def at_first(self, precision):
        if precision.name == USUAL.name:
            return len(self._cosines.get(precision, ())) <= engine.PROMPT
        return is_shown(self, precision)

    monkeypatch.setattr(ArithmeticSearch, "_is_shown", at_first)
    assert audit_run(TRACE, saved("q8", only="l_out"), None).arithmetics == {"Q8_0 activations": 6}


def test_a_q8_0_cache_is_sound_whatever_the_trace_has(saved):
    audit = audit_run(TRACE, saved("q8 cache"), None)
    assert (audit.exit_status, audit.arithmetics["Q8_0 cache"]) == (0, 6)


def test_a_cause_that_the_next_step_contradicts_is_not_named(saved):
    """In step 1 alone, it is the same as turning every key by the first one's position."""
    wrong = audit_run(TRACE, saved("float32", "cached before rope", only="l_out-0"), None).first_wrong
    assert (wrong.step, wrong.layer, wrong.cause.cause, wrong.cause.alike) == (1, 0, "cache", ())
    assert not any("weights alone" in it or "no larger" in it for it in wrong.facts)


def test_a_search_ends_when_its_work_is_spent(saved, monkeypatch):
    monkeypatch.setattr(causes, "MAX_NODE_RUNS", 0)
    wrong = audit_run(TRACE, saved("float32", "gelu", only="l_out-0", steps=1), None).first_wrong
    assert (wrong.label, wrong.cause) == ("l_out-0", None)


def _without_a_block(node, by_label):
    x = engine.in_q8(by_label["ffn_norm-0"].values()[0, 0]) * (np.arange(576) < 544)
    return x @ engine.weight("blk.0.ffn_up").T


SABOTAGES = {
    "ffn_up-0": (_without_a_block, "leaves out the last 32"),
    "Kcur-0#2": (lambda node, by_label: by_label["Kcur-0#1"].values(), "does nothing"),
    "norm-0#1": (
        lambda node, by_label: (x := by_label["embd"].values()) / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6),
        "eps were 1e-06",
    ),
}


@pytest.mark.parametrize("label", SABOTAGES)
def test_a_broken_llama_cpp_fails_audit_and_replay(trace, monkeypatch, label):
    (broken, words), step = SABOTAGES[label], trace.steps[0]
    by_label = {node.label: node for node in step.nodes if not node.is_view}
    node = by_label[label]
    data = as_bytes(broken(node, by_label).astype(np.float32)).reshape(node.data.shape)
    nodes = (*step.nodes[: step.nodes.index(node)], replace(node, data=data))
    monkeypatch.setattr(traced_model, "open_trace", lambda _: replace(trace, steps=(replace(step, nodes=nodes),)))
    (wrong,) = audit_run(TRACE, None, None).having("wrong")
    assert (wrong.label, words in wrong.cause.detail) == (label, True)
    replay = replay_trace(TRACE, Request.of(isa=["scalar"], accept=["rounding"]))
    assert (replay.exit_status, replay.wrong_in_trace) == (1, (wrong,))


def test_diff_gives_relative_errors_and_points_to_audit(trace, tmp_path):
    np.savez(tmp_path / "a.npz", embd=trace.steps[0].nodes[0].values() * np.float32(1.25))
    assert diff_traces(TRACE, tmp_path / "a.npz").first.distance.relative_error == pytest.approx(0.25)
    assert "parity audit" in run_parity("diff", TRACE, tmp_path / "a.npz").out
