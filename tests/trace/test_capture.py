"""`parity.capture` on PyTorch models, most of which transformers loads from a GGUF."""

import numpy as np
import pytest

import parity
from parity import ParityError
from parity.inputs.tiny_models import dense, parts
from parity.jobs.audit.run import audit_arrays, audit_run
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


def load(path, **options):
    return parity.load_transformers(path, **options)


@pytest.fixture(scope="module")
def llama():
    return load(FIXTURES / "model.gguf", dtype=torch.float32)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "mine.safetensors"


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


def without_a_cache(model, tokens):
    model.generate(tokens[:, :PROMPT], max_new_tokens=3, do_sample=False, use_cache=False)


@pytest.mark.parametrize("run", [at_once, in_pieces, generating, twice])
def test_any_way_to_run_a_traces_tokens_gives_every_step(llama, output, run):
    with parity.capture(llama, TRACE, output) as tokens:
        run(llama, tokens)
    audit = audit_run(TRACE, output, None)
    assert audit.exit_status == 0
    assert {"Qcur-0#1", "kqv_out-1", "ffn_inp-0", "ffn_swiglu-1", "l_out-1"} < {node.label for node in audit.nodes}


@pytest.mark.parametrize("run", [generating, without_a_cache])
def test_a_fault_is_reported_under_its_modules_name(pinned_llama, llama, output, monkeypatch, run):
    monkeypatch.setattr(llama.model.layers[1].self_attn, "scaling", 0.13)
    with parity.capture(llama, output):
        run(llama, torch.tensor([open_trace(TRACE).prompt]))
    wrong = audit_arrays(output, FIXTURES / "model.gguf", pinned_llama).first_wrong
    assert (wrong.array, wrong.layer, wrong.op) == ("model.layers.1.self_attn.o_proj.input", 1, "SOFT_MAX")


def test_bfloat16_is_kept(output):
    model = load(FIXTURES / "model.gguf", dtype=torch.bfloat16, attn_implementation="eager")
    with parity.capture(model, output, names="logits"):
        logits = model(torch.tensor([[5, 6, 7]])).logits
    saved = pytest.importorskip("safetensors.torch").load_file(output)
    assert (set(saved), saved["logits"].dtype) == ({"logits", "tokens"}, torch.bfloat16)
    assert torch.equal(saved["logits"], logits)


def test_qwen2_has_biases(qwen, output):
    model = load(qwen, dtype=torch.float32)
    with parity.capture(model, QWEN_TRACE, output) as tokens:
        model(tokens)
    assert audit_run(QWEN_TRACE, output, qwen).exit_status == 0


def test_a_padded_batch_of_qwen3(pinned_llama, tmp_path, output):
    dense.qwen3(tmp_path / "qwen3.gguf")
    model = load(tmp_path / "qwen3.gguf", dtype=torch.float32)
    tokens = torch.tensor([architectures.PROMPT[:9], architectures.PROMPT[9:18]])
    with parity.capture(model, output):
        model(tokens, attention_mask=torch.tensor([[1] * 9, [1] * 6 + [0] * 3]))
    audit = audit_arrays(output, tmp_path / "qwen3.gguf", pinned_llama)
    assert (audit.exit_status, {node.sequence for node in audit.nodes}) == (0, {0, 1})


def test_a_model_of_no_library_that_runs_token_by_token(output):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 6), torch.nn.ReLU(inplace=True))
    with parity.capture(model, output) as own:
        for piece in ([3, 4], [5], [5]):
            model(torch.tensor(piece))
        own["mine"] = np.ones(2)
    saved = {name: load() for name, load in open_arrays(output).items()}
    assert (list(saved), saved["tokens"].tolist()) == (["0", "1", "logits", "mine", "tokens"], [[3, 4, 5, 5]])
    assert np.allclose(saved["1"], model[:2](torch.tensor([[3, 4, 5, 5]])).detach(), atol=1e-6)


def test_steps_after_another_generated_token_are_left_out(llama, output):
    with pytest.warns(UserWarning, match="position 11"):  # noqa: SIM117, PT031
        with parity.capture(llama, TRACE, output) as tokens:
            tokens[0, 11] = 7
            llama(tokens)
    audit = audit_run(TRACE, output, None)
    assert (audit.exit_status, {node.step for node in audit.nodes}) == (2, {0, 1})


def with_a_filled_cache(model, tokens):
    cache = transformers.DynamicCache(config=model.config)
    cache.update(*torch.zeros(2, 1, 3, 4, 64), 0)
    model(tokens, None, None, cache)


@pytest.mark.parametrize(
    "run",
    [
        lambda model, tokens: model(tokens[:, 1:]),
        lambda model, tokens: model(inputs_embeds=torch.zeros(1, 3, 576)),
        lambda model, tokens: None,
        with_a_filled_cache,
    ],
)
def test_a_run_that_is_not_the_traces_is_refused_and_the_model_is_left_as_it_was(llama, output, run):
    def state():
        return [(len(it._forward_hooks), len(it._forward_pre_hooks)) for it in llama.modules()], torch.is_grad_enabled()

    before = state()
    with pytest.raises(ParityError), parity.capture(llama, TRACE, output) as tokens:
        run(llama, tokens)
    assert state() == before
    assert not output.exists()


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
    assert audit_run(trace, output, None).exit_status == 0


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
