"""`parity audit ARRAYS --model M.gguf`: no trace, and arrays of any names."""

import re

import numpy as np
import pytest

from parity.errors import ParityError
from parity.jobs.audit.run import audit_arrays
from parity.locate import FIXTURES
from parity.trace.file import open_trace
from tests.audit import engine
from tests.cli import run_parity

MODEL = FIXTURES / "model.gguf"
TEXT = "The same bits on every machine"
BOS = 1
LAYERS = ("l_out", "logits")


@pytest.fixture(scope="module")
def tokens():
    return [token for step in open_trace(FIXTURES / "trace.gguf").steps for token in step.tokens]


def some(arrays, only):
    return {name: array for name, array in arrays.items() if name.startswith(only)}


@pytest.fixture
def audit(pinned_llama, tmp_path, tokens):
    """Saves the arrays under names that say nothing. Returns the audit, and the engine's own name for each."""

    def audit(arrays, prompt=tokens, model=MODEL, **options):
        names = {name if name in ("tokens", "attention_mask") else f"t{at}": name for at, name in enumerate(arrays)}
        np.savez(tmp_path / "mine.npz", **{new: arrays[name] for new, name in names.items()})
        return audit_arrays(tmp_path / "mine.npz", model, pinned_llama, prompt, **options), names

    return audit


def in_halves(x):
    return x.reshape(len(x), -1, engine.HEAD // 2, 2).swapaxes(2, 3).reshape(x.shape)


@pytest.mark.parametrize("arithmetic", ["float32", "bfloat16"])
def test_every_array_finds_its_node_in_any_order_and_the_embeddings_give_the_tokens(audit, tokens, arithmetic):
    arrays = engine.run(tokens, arithmetic)
    shuffled = {name: arrays[name] for name in np.random.default_rng(0).permutation(list(arrays)).tolist()}
    found, names = audit(shuffled, None)
    assert (found.exit_status, found.unused, list(found.tokens)) == (0, (), tokens)
    assert all(node.label == names[node.array].replace("logits", "result_output") for node in found.nodes)


def test_other_axes_the_checkpoints_order_and_foreign_tensors_are_no_fault(audit, tokens):
    arrays = engine.run(tokens)
    arrays |= {name: in_halves(array) for name, array in some(arrays, ("Qcur", "Kcur")).items()}
    arrays["Qcur-1#2"] = arrays["Qcur-1#2"].reshape(len(tokens), -1, engine.HEAD).swapaxes(0, 1)[None]
    arrays["ffn_up-0"] = arrays["ffn_up-0"].ravel()
    gate = arrays["ffn_gate-0"]
    foreign = {"silu": gate / (1 + np.exp(-gate)), "copy": arrays["l_out-0"], "scaled": arrays["Qcur-0#2"] / 8}
    found, names = audit(arrays | foreign)
    assert found.exit_status == 0
    assert {names[array.name] for array in found.unused} in ({*foreign}, {"silu", "l_out-0", "scaled"})


def test_a_stack_of_layers_with_the_logits_of_the_last_tokens(audit, tokens):
    arrays = engine.run(tokens)
    saved = {
        "states": np.stack([arrays[name] for name in ("embd", "l_out-0", "l_out-1")]),
        "logits": arrays["logits"][-3:],
    }
    assert audit(saved, None)[0].exit_status == 0
    saved["logits"] = arrays["logits"][[-3, -3, -1]]
    assert audit(saved, None)[0].first_wrong.position == len(tokens) - 2


def test_what_was_not_checked_is_no_pass(audit, tokens):
    arrays = some(engine.run(tokens), LAYERS)
    assert audit(some(arrays, "l_out"))[0].exit_status == 2
    assert audit(arrays, tokens[:-2])[0].exit_status == 2
    assert audit(arrays | {"capped": 5 * np.tanh(arrays["logits"] / 5)})[0].exit_status == 2
    with pytest.raises(ParityError):
        audit(arrays, None)


@pytest.mark.parametrize("only", [("tokens", *LAYERS), ("embd", *LAYERS), LAYERS, "logits"])
def test_an_extra_bos_is_a_fault_of_the_tokens(audit, tokens, only):
    ran = [BOS, *tokens[: engine.PROMPT]]
    wrong = audit(some({"tokens": np.array(ran)} | engine.run(ran), only), TEXT)[0].first_wrong
    assert (wrong.stage, wrong.cause.cause) == ("tokens", "extra-token")


@pytest.mark.parametrize(
    ("change", "cause", "position"),
    [(lambda ids: [*ids[:4], 7, *ids[5:]], "other-tokens", 4), (lambda ids: ids[1:], "missing-token", 0)],
)
@pytest.mark.usefixtures("without_causes")
def test_other_tokens_are_placed(audit, tokens, change, cause, position):
    ran = change(tokens)
    wrong = audit({"tokens": np.array(ran, np.float32)} | some(engine.run(ran), LAYERS), TEXT)[0].first_wrong
    assert (wrong.stage, wrong.cause.cause, wrong.position) == ("tokens", cause, position)


def test_a_special_token_that_was_split(audit):
    vocabulary = list(engine.model().metadata["tokenizer.ggml.tokens"])
    ran = [vocabulary.index(character) for character in vocabulary[BOS]]
    wrong = audit({"tokens": np.array(ran)} | some(engine.run(ran), LAYERS), vocabulary[BOS])[0].first_wrong
    assert (wrong.stage, wrong.cause.cause) == ("tokens", "split-token")


def test_tokens_after_the_prompt_are_the_engines_own(audit, tokens):
    assert audit({"tokens": np.array(tokens)} | some(engine.run(tokens), LAYERS), TEXT)[0].exit_status == 0


def test_a_trace_shows_other_tokens_too(small, save, tokens):
    wrong = small.audit(save(engine.run([*tokens[:4], 7, *tokens[5:]]))).first_wrong
    assert (wrong.stage, wrong.position) == ("tokens", 4)


@pytest.mark.parametrize(
    ("fault", "layer", "only", "arithmetic", "weight", "cause"),
    [
        ("1 added", "all", LAYERS, "bfloat16", "blk.0.attn_norm.weight", "weight-offset"),
        ("other norm", 1, "", "float32", "blk.1.ffn_norm.weight", "other-weight"),
        ("transposed", 0, LAYERS, "q8", "blk.0.attn_output.weight", "transposed"),
        ("K in halves", 1, "", "float32", "blk.1.attn_k.weight", "row-order"),
        ("nibbles", "all", "", "float32", "blk.0.ffn_up.weight", "layout"),
    ],
)
def test_a_wrong_weight_is_named(audit, tokens, fault, layer, only, arithmetic, weight, cause):
    found, _ = audit(some(engine.run(tokens, arithmetic, fault, layer), only))
    wrong = found.first_wrong
    assert (wrong.stage, wrong.weight, wrong.cause.cause) == ("weights", weight, cause)
    assert wrong.layer == int(re.search(r"\d", weight)[0])
    assert layer == "all" or {node.layer for node in found.having("wrong")} == {layer}


@pytest.mark.parametrize(
    ("fault", "layer", "arithmetic", "cause", "position"),
    [
        ("late", "all", "float32", "positions", 10),
        ("slot late", "all", "float32", "positions", 10),
        ("extra slot", "all", "q8", "mask", None),
        ("stale position", 0, "q8", "positions", 11),
        ("window", 1, "bfloat16", "mask", 6),
        ("stale value", 1, "float32", "cache", 11),
        ("aliased", 1, "float32", "cache", 10),
        ("overlap", 1, "float32", "cache", 1),
        ("cached before rope", 0, "float32", "cache", 10),
    ],
)
def test_a_fault_of_state_is_named(audit, tokens, fault, layer, arithmetic, cause, position):
    wrong = audit(some(engine.run(tokens, arithmetic, fault, layer), LAYERS))[0].first_wrong
    assert (wrong.stage, wrong.layer, wrong.part) == ("op", 0 if layer == "all" else layer, "attention")
    assert (wrong.cause.cause, wrong.position) == (cause, position)


@pytest.mark.parametrize(("fault", "part"), [("parallel", "feed-forward"), ("no attention", "attention")])
def test_a_later_array_tells_a_wrong_input_from_a_skipped_step(audit, tokens, fault, part):
    wrong = audit(some(engine.run(tokens, "float32", fault, 0), (*LAYERS, "ffn_norm")))[0].first_wrong
    assert (wrong.layer, wrong.part, wrong.cause is not None) == (0, part, True)


def test_a_buffer_that_a_norm_overwrote_is_named(audit, tokens):
    wrong = audit(some(engine.run(tokens, "float32", "norm in place", 0), (*LAYERS, "ffn_swiglu")))[0].first_wrong
    assert (wrong.part, wrong.cause.cause, wrong.cause.labels) == ("feed-forward", "wiring", ("l_out-0",))


def test_token_ids_in_too_few_bits_are_named(audit, tokens):
    wrong = audit(some(engine.run(tokens, "float32", "8-bit ids"), LAYERS))[0].first_wrong
    assert (wrong.part, wrong.cause.cause) == ("embedding", "tokens")


def test_a_fault_in_a_later_step_is_placed_in_the_sequence(audit):
    tokens = np.random.default_rng(0).integers(3, 1024, 60).tolist()
    assert audit(some(engine.run(tokens, "bfloat16"), LAYERS), tokens)[0].exit_status == 0
    wrong = audit(some(engine.run(tokens, "float32", "stale position", 1), LAYERS), tokens)[0].first_wrong
    assert (wrong.layer, wrong.position, wrong.cause.cause) == (1, 59, "positions")


@pytest.mark.usefixtures("without_causes")
def test_a_fault_from_position_512_is_given_by_its_position(audit):
    tokens = np.random.default_rng(0).integers(3, 1024, 516).tolist()
    wrong = audit(some(engine.run(tokens, "float32", "9 bits", 1), LAYERS), tokens)[0].first_wrong
    assert (wrong.layer, wrong.position) == (1, 512)


@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize(("fault", "layer"), [("grouping", "all"), ("transposed", 1)])
def test_a_wrong_tensor_of_an_8_bit_engine_is_held_to_8_bit_limits(audit, tokens, fault, layer):
    arrays = some(engine.run(tokens, "q8", fault, layer), LAYERS)
    found, _ = audit(arrays | {"logits": arrays["logits"][-1:]})
    assert found.first_wrong.allowed > 0.01


@pytest.mark.usefixtures("without_causes")
def test_matching_goes_on_after_a_layer_of_garbage(audit, record_deep, tokens):
    deep = record_deep()
    arrays = some(engine.run(tokens, "float32", "transposed", 2, deep.layers), LAYERS)
    found, names = audit(arrays, model=deep.model)
    assert ([names[node.array] for node in found.having("wrong")], found.unused) == (["l_out-2"], ())


@pytest.mark.usefixtures("without_causes")
def test_logits_alone_are_shown_beside_those_of_sound_engines(audit, record_deep, tokens):
    deep = record_deep()
    sound = some(engine.run(tokens, "bfloat16", layers=deep.layers), "logits")
    found, _ = audit(sound, model=deep.model)
    assert found.exit_status == 2
    assert 0 < found.logits.engine.kl_divergence < 3 * max(each.kl_divergence for each in found.logits.sound)
    assert all(changed.near_tie for changed in found.logits.changed)
    sound["logits"][5, 9] = 64
    found, _ = audit(sound, model=deep.model, arithmetic="bfloat16")
    assert found.exit_status == 1
    assert [(changed.position, changed.got) for changed in found.logits.changed if not changed.near_tie] == [(5, 9)]


@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize(("fault", "status"), [(None, 0), ("tail", 1)])
def test_each_sequence_of_a_padded_batch_runs_its_own_tokens(audit, tokens, fault, status):
    short = tokens[:3:-1]
    pad = len(tokens) - len(short)
    first, second = (some(engine.run(*arguments), LAYERS) for arguments in ((tokens,), (short, "float32", fault, 1)))
    arrays = {name: np.stack([first[name], np.pad(second[name], ((pad, 0), (0, 0)))]) for name in first}
    ids = np.array([tokens, [0] * pad + short])
    found, _ = audit(arrays | {"tokens": ids, "attention_mask": (ids > 0).astype(int)}, None)
    assert found.exit_status == status
    assert {(node.sequence, node.layer) for node in found.having("wrong")} == ({(1, 1)} if fault else set())


def test_the_command(pinned_llama, tmp_path, tokens):
    arrays = some(engine.run(tokens, "float32", "1 added", 1), LAYERS)
    np.savez(tmp_path / "a.npz", first=arrays["l_out-0"], second=arrays["l_out-1"], out=arrays["logits"], tokens=tokens)
    options = ("--model", MODEL, "--llama", pinned_llama, "--prompt", TEXT, "--html", tmp_path / "a.html")
    run = run_parity("audit", tmp_path / "a.npz", *options)
    first = run.json["first_wrong"]
    assert run.status == 1
    assert [first[key] for key in ("stage", "array", "weight")] == ["weights", "second", "blk.1.attn_norm.weight"]
    assert run_parity("audit", tmp_path / "a.npz", *options[:-1], "/dev/full").status == 1
    assert run_parity("audit", tmp_path / "a.npz").status == 2
