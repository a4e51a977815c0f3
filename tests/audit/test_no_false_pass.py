"""Exit status 0 means that the whole path from the tokens to the logits was checked, tightly, and is right."""

import os
import re
import time
from dataclasses import replace

import numpy as np
import pytest

from parity.jobs import traced_model
from parity.jobs.audit import long_spans
from parity.jobs.audit.run import audit_run
from parity.jobs.audit.weak_passes import PassReview
from parity.locate import FIXTURES
from parity.trace.file import open_trace
from parity.trace.options import Options
from parity.trace.record import record_trace
from tests.audit import engine
from tests.audit.conftest import Traced
from tests.cli import run_parity
from tests.trace.test_nonfinite import with_value

pytestmark = pytest.mark.usefixtures("without_causes")
ARITHMETICS = {"float32": "float32", "bfloat16": "bfloat16", "q8": "int8"}  # the engine's names, and the option's


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_a_sound_engine_passes_with_each_layers_output_and_the_logits(record_deep, save, arithmetic):
    deep = record_deep()
    audit = deep.audit(save(deep.arrays(arithmetic)))
    assert (audit.exit_status, audit.covered) == (0, audit.total)


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("only", [("l_out-5", "logits"), "logits"])
def test_a_broken_softmax_is_wrong_over_a_long_span(record_deep, save, arithmetic, only):
    deep = record_deep()
    assert deep.audit(save(deep.arrays(arithmetic, "softmax", "all", only=only))).exit_status == 1


@pytest.mark.parametrize(("arithmetic", "unstated"), [("float32", 0), ("bfloat16", 2), ("q8", 2)])
def test_a_long_span_in_a_narrow_arithmetic_passes_only_if_the_user_states_it(record_deep, save, arithmetic, unstated):
    deep = record_deep()
    folder = save(deep.arrays(arithmetic, only="logits"))
    assert deep.audit(folder).exit_status == unstated
    audit = deep.audit(folder, arithmetic=ARITHMETICS[arithmetic])
    assert audit.exit_status == 0
    assert max(node.allowed for node in audit.nodes) < 0.2


def test_a_fault_as_small_as_8_bit_rounding_is_wrong_in_an_engine_that_is_said_to_be_float32(record_deep, save):
    deep = record_deep()
    folder = save(deep.arrays("float32", "gelu", 0, only="logits"))
    assert deep.audit(folder).exit_status != 0
    assert deep.audit(folder, arithmetic="float32").exit_status == 1


def test_the_command_takes_the_arithmetic(small, save):
    folder = save(small.arrays("q8", only=""))
    runs = [run_parity("audit", small.trace, folder, "--arithmetic", name) for name in ("int8", "float32", "int7")]
    assert [run.status for run in runs] == [0, 1, 2]


def test_without_the_logits_a_skipped_final_norm_is_no_pass(small, save):
    run = run_parity("audit", small.trace, save(small.arrays("float32", "no final norm", only="l_out")))
    assert (run.status, run.json["ok"]) == (2, False)
    assert run.json["missing"] == [f"{step}/result_output" for step in range(3)]
    assert small.audit(save(small.arrays("float32", "no final norm"))).first_wrong.label == "result_output"


@pytest.mark.parametrize(
    ("only", "missing"),
    [("embd", {"l_out-0", "l_out-1", "result_output"}), ("l_out-0", {"l_out-1", "result_output"})],
)
def test_a_part_of_the_model_is_no_pass(small, save, only, missing):
    audit = small.audit(save(small.arrays(only=only)))
    assert (audit.exit_status, {name.partition("/")[2] for name in audit.missing}) == (2, missing)


@pytest.mark.parametrize(("rows", "steps"), [(10, "12"), (11, "2")])
def test_a_part_of_the_steps_is_no_pass(small, save, rows, steps):
    audit = small.audit(save({name: array[:rows] for name, array in small.arrays().items()}))
    assert (audit.exit_status, {name[0] for name in audit.missing}) == (2, set(steps))


@pytest.mark.parametrize(("fault", "status"), [(None, 0), ("tail", 1)])
def test_arrays_that_are_not_named_after_nodes_are_matched_by_value(small, save, fault, status):
    arrays = {name.replace("-", "_"): array for name, array in small.arrays("float32", fault).items()}
    audit = small.audit(save(arrays))
    assert (audit.exit_status, audit.unused) == (status, ())


@pytest.mark.parametrize(
    "change",
    [np.transpose, lambda array: array[:, :-1], lambda array: array[:5], lambda array: array.view(np.uint32)],
    ids=["transposed", "narrower", "shorter", "integers"],
)
@pytest.mark.parametrize("name", ["logits", "l_out-0"])
def test_an_array_that_does_not_fit_its_node_is_no_pass(small, save, name, change):
    arrays = small.arrays()
    audit = small.audit(save(arrays | {name: change(arrays[name])}))
    assert (audit.exit_status, [array.name for array in audit.unused]) == (2, [name])


def test_a_file_that_is_named_after_a_node_must_be_read(small, save):
    folder = save(small.arrays())
    (folder / "notes.txt").touch()
    assert small.audit(folder).exit_status == 0
    (folder / "ffn_out-0.bin").touch()
    assert small.audit(folder).exit_status == 2


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("value", [np.nan, 0])
@pytest.mark.parametrize(("name", "label"), [("logits", "result_output"), ("l_out-1", "l_out-1")])
def test_the_rows_that_llama_cpp_does_not_keep_are_judged(small, save, name, label, value, arithmetic):
    arrays = small.arrays(arithmetic)
    arrays[name][3] = value
    wrong = small.audit(save(arrays)).first_wrong
    assert (wrong.label, wrong.step) == (label, 0)


def test_the_last_row_alone_is_enough(small, save):
    arrays = small.arrays()
    logits = arrays.pop("logits")
    assert small.audit(save(arrays | {f"{step}/logits": logits[9 + step] for step in range(3)})).exit_status == 0


@pytest.mark.parametrize(("value", "status"), [(1, 0), (np.nan, 2)])
def test_rows_beyond_the_trace_may_not_be_nan(small, save, value, status):
    arrays = {name: np.pad(array, ((0, 2), (0, 0)), constant_values=value) for name, array in small.arrays().items()}
    assert small.audit(save(arrays)).exit_status == status


@pytest.mark.parametrize("arithmetic", ["bfloat16", "q8"])
def test_one_logit_that_is_far_off_is_wrong(small, save, arithmetic):
    arrays = small.arrays(arithmetic)
    right = small.audit(save(arrays))
    limit = max(node.allowed for node in right.nodes if node.label == "result_output")
    arrays["logits"][:, 7] += 0.8 * limit * np.linalg.norm(arrays["logits"], axis=1)
    assert (right.exit_status, small.audit(save(arrays)).exit_status) == (0, 1)


def test_a_repetition_penalty_in_the_logits_is_no_pass(small, save):
    arrays, tokens = (
        small.arrays("bfloat16"),
        [token for step in open_trace(small.trace).steps for token in step.tokens],
    )
    for position, logits in enumerate(arrays["logits"]):
        seen = logits[tokens[: position + 1]]
        logits[tokens[: position + 1]] = np.where(seen > 0, seen / 1.1, seen * 1.1)
    assert small.audit(save(arrays)).exit_status != 0


def test_one_noisy_token_after_two_layers_is_no_pass(small, save):
    arrays = small.arrays("bfloat16", only="logits")
    right = small.audit(save(arrays))
    last = arrays["logits"][-1]
    noise = np.random.default_rng(0).normal(size=last.shape)
    last += noise * 0.6 * right.nodes[0].allowed * np.linalg.norm(last) / np.linalg.norm(noise)
    last.view(np.uint32)[:] &= 0xFFFF0000  # it stays bfloat16
    assert (right.exit_status, small.audit(save(arrays)).exit_status != 0) == (0, True)


def test_one_token_with_half_of_a_layers_limit_is_no_pass(small, save):
    arrays = small.arrays("bfloat16")
    right = small.audit(save(arrays))
    allowed = next(node.allowed for node in right.nodes if node.label == "l_out-1")
    last = arrays["l_out-1"][-1]
    noise = np.random.default_rng(0).normal(size=last.shape)
    last += noise * 0.5 * allowed * np.linalg.norm(last) / np.linalg.norm(noise)
    last.view(np.uint32)[:] &= 0xFFFF0000  # it stays bfloat16
    verdicts = [node.verdict for node in small.audit(save(arrays)).nodes if node.label == "l_out-1"]
    assert right.exit_status == 0
    assert verdicts[-1] != "right"


@pytest.mark.parametrize("arithmetic", ["float32", "float16", "bfloat16", "q8"])
@pytest.mark.parametrize(("fault", "layer"), [("stale position", 1), ("dropped key", 0), ("stale value", 0)])
def test_a_fault_in_one_token_of_one_layer_is_no_pass(small, save, arithmetic, fault, layer):
    audit = small.audit(save(small.arrays(arithmetic, fault, layer)))
    assert audit.exit_status != 0
    assert {node.layer for node in audit.nodes if node.verdict != "right"} == {layer}


@pytest.mark.parametrize(("fault", "status"), [(None, 0), ("one head's scale", 2)])
def test_a_token_is_held_to_its_own_rounding_and_not_only_to_its_limit(small, save, fault, status):
    assert small.audit(save(small.arrays("float16", fault))).exit_status == status


@pytest.mark.usefixtures("without_causes")
def test_a_tensor_without_a_verdict_has_the_position_that_stands_out(small, save):
    audit = small.audit(save(small.arrays("float16", "one head's scale")))
    last = sum(len(step.tokens) for step in open_trace(small.trace).steps) - 1
    assert {int(number) for number in re.findall(r"position (\d+)", audit.too_little)} == {last}


def test_a_fault_within_each_layers_limit_is_no_pass(small, save):
    audit = small.audit(save(small.arrays("bfloat16", "drift", "all")))
    assert (audit.exit_status, {node.verdict for node in audit.nodes if node.layer is not None}) == (2, {"unchecked"})


def test_errors_that_add_up_over_the_layers_are_no_pass(record_deep, save, monkeypatch):
    """This model is too shallow for errors to add up far, so the checks that would come first are taken away."""
    monkeypatch.setattr(PassReview, "_is_noisier_than_sound", lambda *_: False)
    monkeypatch.setattr(long_spans, "HARMLESS_ERROR", 0)
    deep = record_deep()
    assert deep.audit(save(deep.arrays("bfloat16"))).exit_status == 0
    audit = deep.audit(save(deep.arrays("bfloat16", "drift", "all")))
    assert (audit.exit_status, {node.verdict for node in audit.nodes if node.layer is not None}) == (2, {"right"})


@pytest.mark.parametrize("layers", [range(3, 5), range(2), range(5, 6)])
def test_a_trace_of_some_layers_asks_about_those_alone(record_deep, save, layers):
    narrowed = record_deep(frozenset(layers))
    for only in ("l_out", ""):
        assert narrowed.audit(save(narrowed.arrays(only=only))).exit_status == 0
    wrong = narrowed.audit(save(narrowed.arrays("float32", "tail", layers[0], only=""))).first_wrong
    assert wrong.layer == layers[0]


def test_a_trace_of_some_layers_needs_the_input_of_the_first(record_deep, save):
    narrowed = record_deep(frozenset({3, 4}))
    audit = narrowed.audit(save(narrowed.arrays("float32", "tail", 3, only=("l_out-3", "l_out-4"))))
    assert (audit.exit_status, audit.missing) == (2, ("0/l_out-2", "1/l_out-2"))


def backdate(files):
    for file in files:
        os.utime(file, (time.time() - 60,) * 2)


@pytest.mark.parametrize(("fault", "status"), [(None, 2), ("tail", 1)])
def test_what_an_earlier_run_left_is_not_used(small, save, fault, status):
    backdate(save(small.arrays()).iterdir())
    audit = small.audit(save(small.arrays("float32", fault, only="l_out-0")))
    assert (audit.exit_status, {array.name for array in audit.unused}) == (status, {"l_out-1", "logits"})


def test_the_logits_may_be_added_later(small, save):
    backdate(save(small.arrays(only="l_out")).iterdir())
    assert small.audit(save(small.arrays(only="logits"))).exit_status == 0


@pytest.mark.parametrize("packed", [False, True])
def test_old_arrays_of_each_step_do_not_hide_new_ones_of_the_sequence(small, save, tmp_path, packed):
    steps = enumerate([slice(10), slice(10, 11), slice(11, 12)])
    old = {f"{step}/{name}": array[rows] for step, rows in steps for name, array in small.arrays().items()}
    arrays = old | small.arrays("float32", "tail")
    np.savez(tmp_path / "both.npz", **arrays)
    assert small.audit(tmp_path / "both.npz" if packed else save(arrays)).exit_status != 0


def test_a_trace_whose_model_overflows_is_wrong_at_the_first_such_node(pinned_llama, tmp_path):
    model, trace = tmp_path / "model.gguf", tmp_path / "trace.gguf"
    weights = engine.model().tensors["blk.1.ffn_norm.weight"].data.tobytes()
    nans = np.full(len(weights) // 4, np.nan, np.float32).tobytes()
    model.write_bytes((FIXTURES / "model.gguf").read_bytes().replace(weights, nans))
    assert run_parity("trace", model, "--llama", pinned_llama, "--tokens", "5,6", "--steps", 0, "-o", trace).status == 0
    run = run_parity("audit", trace, "--model", model)
    assert (run.status, run.json["first_wrong"]["label"]) == (1, "ffn_norm-1")
    arrays = Traced(trace, model).arrays()
    arrays["l_out-1"][:] = arrays["logits"][:] = np.nan
    np.savez(tmp_path / "mine.npz", **arrays)
    assert audit_run(trace, tmp_path / "mine.npz", model).exit_status == 1


def test_a_nan_in_a_trace_is_wrong(small, monkeypatch):
    broken = with_value(open_trace(small.trace), 1, "ffn_up-1", np.nan)
    monkeypatch.setattr(traced_model, "open_trace", lambda _: broken)
    assert small.audit(None).first_wrong.label == "ffn_up-1"


def test_a_wrong_cast_in_a_trace_is_wrong(conda_llama, tmp_path, monkeypatch):
    """This release casts the mask for flash attention in the graph."""
    options = Options(steps=0, flash_attention=True)
    trace = record_trace(FIXTURES / "model.gguf", conda_llama, [5, 6, 7], tmp_path / "trace.gguf", options)
    cast = next(node for node in trace.steps[0].nodes if node.op == "CPY")
    assert Traced(trace.path, FIXTURES / "model.gguf").audit(None).exit_status == 0
    monkeypatch.setattr(traced_model, "open_trace", lambda _: with_value(trace, 0, cast.label, -1))
    assert audit_run(trace.path, None, None).first_wrong.label == cast.label


def test_a_trace_with_an_unknown_op_is_no_pass(small, monkeypatch):
    trace = open_trace(small.trace)
    nodes = tuple(replace(node, op="NEW") if node.label == "ffn_swiglu-0" else node for node in trace.steps[0].nodes)
    changed = replace(trace, steps=(replace(trace.steps[0], nodes=nodes),))
    monkeypatch.setattr(traced_model, "open_trace", lambda _: changed)
    assert small.audit(None).exit_status == 2
