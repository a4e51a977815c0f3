"""`parity.capture` on transformers models, which transformers itself loads from the GGUFs that llama.cpp traced."""

import sys

import numpy as np
import pytest

import parity
from parity import ParityError
from parity.inputs.tiny_models import dense, parts
from parity.jobs.audit.run import audit_run
from parity.jobs.audit.spans import Graph
from parity.jobs.diff import diff_traces
from parity.locate import FIXTURES
from parity.trace.file import open_trace
from parity.trace.options import Options
from parity.trace.record import record_trace
from parity.trace.user_arrays import open_arrays
from tests.trace import architectures
from tests.trace.tiny_models import QWEN_TRACE

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

TRACE = FIXTURES / "trace.gguf"
PROMPT = 10
ARRAYS_IN_A_LAYER = 15


def load(path, **options):
    return parity.load_transformers(path, **options)


@pytest.fixture(scope="module")
def llama():
    return load(FIXTURES / "model.gguf", dtype=torch.float32)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "mine.safetensors"


def assert_near_the_trace(trace, output, count):
    """llama.cpp quantizes activations, which moves a tensor by a few percent. Another tensor or order is 100% off."""
    arrays, difference = open_arrays(output), diff_traces(trace, output)
    assert (len(arrays), difference.b.unmatched) == (count, ())
    for index, step in enumerate(open_trace(trace).steps):
        for node in step.nodes:
            if not node.is_view and (key := f"{index}/{node.label}") in arrays:
                want = node.values().reshape(-1)
                got = arrays[key]().reshape(-1)[-want.size :]  # towards the logits, llama.cpp has only the last token
                assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want), key


def whole(layers=2, steps=3, more_in_a_layer=0):
    return steps * (layers * (ARRAYS_IN_A_LAYER + more_in_a_layer) + 3)


def at_once(model, tokens):
    model(tokens, use_cache=False)


def in_pieces(model, tokens):
    cache = transformers.DynamicCache(config=model.config)
    for piece in tokens.split(4, dim=1):
        model(piece, None, None, cache)  # its keyword depends on the release


def generating(model, tokens):
    model.generate(tokens[:, :PROMPT], max_new_tokens=5, do_sample=False)


def twice(model, tokens):
    model(tokens[:, :5])
    at_once(model, tokens)


@pytest.mark.parametrize("run", [at_once, in_pieces, generating, twice])
def test_any_way_to_run_the_tokens_gives_every_step(llama, output, run):
    with parity.capture(llama, TRACE, output) as tokens:
        run(llama, tokens)
    assert_near_the_trace(TRACE, output, whole())


def test_generating_without_a_cache_keeps_the_last_pass(llama, output):
    with parity.capture(llama, TRACE, output) as tokens:
        llama.generate(tokens[:, :PROMPT], max_new_tokens=3, do_sample=False, use_cache=False)
    assert_near_the_trace(TRACE, output, whole() - 2)  # that pass computes only the last step's logits


def test_bfloat16_is_kept(output):
    model = load(FIXTURES / "model.gguf", dtype=torch.bfloat16, attn_implementation="eager")
    with parity.capture(model, TRACE, output) as tokens:
        logits = model(tokens).logits
    assert_near_the_trace(TRACE, output, whole())
    saved = pytest.importorskip("safetensors.torch").load_file(output)["0/result_output"]
    assert saved.dtype == torch.bfloat16
    assert torch.equal(saved, logits[0, :PROMPT])


def test_mistral(llama, output):
    settings = {key: value for key, value in llama.config.to_dict().items() if key != "model_type"}
    model = transformers.MistralForCausalLM(transformers.MistralConfig(**settings))
    model.load_state_dict(llama.state_dict())
    with parity.capture(model, TRACE, output) as tokens:
        in_pieces(model, tokens)
    assert_near_the_trace(TRACE, output, whole())


def test_qwen2_has_biases_and_an_unnamed_projection(qwen, output):
    model = load(qwen, dtype=torch.float32)
    with parity.capture(model, QWEN_TRACE, output) as tokens:
        model(tokens)
    assert_near_the_trace(QWEN_TRACE, output, whole())
    assert {"0/Qcur-0#2", "0/Qcur-0#3", "0/node_34"} < open_arrays(output).keys()


def test_qwen3_with_flash_attention_and_a_prompt_of_two_steps(pinned_llama, tmp_path, output):
    dense.qwen3(tmp_path / "qwen3.gguf")
    options, trace = Options(steps=1, batch=40, flash_attention=True), tmp_path / "trace.gguf"
    record_trace(tmp_path / "qwen3.gguf", pinned_llama, architectures.PROMPT, trace, options)
    model = load(tmp_path / "qwen3.gguf", dtype=torch.float32)
    with parity.capture(model, trace, output) as tokens:
        model(tokens)
    assert_near_the_trace(trace, output, whole(more_in_a_layer=2))


def test_names_choose_the_nodes(llama, output):
    with parity.capture(llama, TRACE, output, names=["l_out-*", "Qcur-1#1"]) as tokens:
        llama(tokens[:, :PROMPT])
    assert set(open_arrays(output)) == {"0/l_out-0", "0/l_out-1", "0/Qcur-1#1"}


def test_it_saves_all_that_an_audit_asks_for(llama, output):
    with parity.capture(llama, TRACE, output) as tokens:
        llama(tokens)
    graph = Graph(open_trace(TRACE))
    asked = set(graph.savable(graph.span([min(graph.results, key=graph.order.get)], ())))
    assert {f"0/{it}" for it in (*asked, "result_output")} == {it for it in open_arrays(output) if it[0] == "0"}


def test_steps_after_another_generated_token_are_left_out(llama, output):
    with pytest.warns(UserWarning, match="at position 11 the model ran token 7,"):  # noqa: SIM117, PT031
        with parity.capture(llama, TRACE, output) as tokens:
            tokens[0, 11] = 7
            llama(tokens)
    assert_near_the_trace(TRACE, output, whole(steps=2))


def with_a_filled_cache(model, tokens):
    cache = transformers.DynamicCache(config=model.config)
    cache.update(*torch.zeros(2, 1, 3, 4, 64), 0)
    model(tokens, None, None, cache)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda model, tokens: model(tokens[:, 1:]), "at position 0 the model ran token 262, and .* has 504"),
        (lambda model, tokens: model(tokens.repeat(2, 1)), "one sequence"),
        (lambda model, tokens: model(inputs_embeds=torch.zeros(1, 3, 576)), "pass input_ids"),
        (lambda model, tokens: model(tokens[:, :9]), "at least the 10 tokens"),
        (lambda model, tokens: None, "nothing named"),
        (with_a_filled_cache, "holds 4 tokens, of which 0 were captured"),
    ],
)
def test_a_run_that_is_not_the_traces_is_refused_and_the_model_is_left_as_it_was(llama, output, run, message):
    source = sys.modules[type(llama).__module__]

    def state():
        hooks = [(len(it._forward_hooks), len(it._forward_pre_hooks)) for it in llama.modules()]
        return hooks, source.apply_rotary_pos_emb, torch.is_grad_enabled()

    before = state()
    with pytest.raises(ParityError, match=message), parity.capture(llama, TRACE, output) as tokens:
        run(llama, tokens)
    assert state() == before
    assert not output.exists()


@pytest.mark.parametrize(
    ("family", "layers", "message"),
    [("gemma", 2, "and not gemma"), ("llama", 1, "has 1 layers, and .* has 2"), ("llama", 2, "gives 32 values")],
)
def test_another_model_is_refused(output, family, layers, message):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=layers, vocab_size=1024, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with pytest.raises(ParityError, match=message), parity.capture(model, TRACE, output) as tokens:
        model(tokens)


def test_the_output_must_be_safetensors(llama, tmp_path):
    with pytest.raises(ParityError, match=r"must end in \.safetensors"), parity.capture(llama, TRACE, tmp_path / "x"):
        pass


def test_each_layers_output_and_the_logits_make_a_pass(llama, output):
    for _ in range(2):  # the second replaces the first
        with parity.capture(llama, TRACE, output, names=["l_out-*", "logits"]) as tokens:
            llama(tokens)
    assert audit_run(TRACE, output, None).exit_status == 0


def test_a_checkpoint_is_not_replaced(llama, output):
    pytest.importorskip("safetensors.torch").save_file({"model.norm.weight": torch.ones(3)}, output)
    before = output.read_bytes()
    with pytest.raises(ParityError), parity.capture(llama, TRACE, output) as tokens:
        llama(tokens)
    assert output.read_bytes() == before


def test_a_trace_of_one_layer_gets_that_layers_input_too(pinned_llama, llama, tmp_path, output):
    trace = tmp_path / "trace.gguf"
    record_trace(FIXTURES / "model.gguf", pinned_llama, [5, 6, 7], trace, Options(steps=0, layers=frozenset({1})))
    with parity.capture(llama, trace, output, names="l_out-*") as tokens:
        llama(tokens)
    assert (set(open_arrays(output)), audit_run(trace, output, None).exit_status) == ({"0/l_out-0", "0/l_out-1"}, 0)


SCALINGS = {
    "linear": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0},
    "no type": {"rope.scale_linear": 2.0, "rope.scaling.attn_factor": 1.25},
    "yarn": {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 1024},
    "factors": {},
}


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_model_with_rope_scaling_passes(pinned_llama, tmp_path, output, scaling):
    path, trace = tmp_path / "model.gguf", tmp_path / "trace.gguf"
    with parts.language_model(path, "llama", layers=1) as writer:
        parts.set_heads(writer, 32, 1e4)
        writer.set({"feed_forward_length": parts.FFN_WIDTH, **SCALINGS[scaling]})
        if scaling == "factors":
            writer.floats("rope_freqs.weight", 16, mean=4, spread=3)
        parts.add_attention(writer, "blk.0", 32)
        writer.norm("blk.0.ffn_norm")
        parts.add_ffn(writer, "blk.0")
    record_trace(path, pinned_llama, architectures.PROMPT[:20], trace, Options(steps=0))
    model = load(path, dtype=torch.float32)
    with parity.capture(model, trace, output) as tokens:
        model(tokens)
    assert audit_run(trace, output, path).exit_status == 0
    unscaled = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)
    with pytest.raises(ParityError, match="load_transformers"), parity.capture(unscaled, trace, output):
        pass
