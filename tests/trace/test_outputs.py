"""A replay proves what the model really returns: logits, embeddings, or an encoder's output and then logits."""

from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest
from gguf import GGUFReader, PoolingType

from parity.inputs.tiny_models.dense import gemma4, llama, qwen3
from parity.inputs.tiny_models.encoders import DECODER_START, bert, t5
from parity.inputs.tiny_models.writer import VOCABULARY
from parity.jobs.audit.run import audit_run
from parity.native.targets import HOST_ARCH
from parity.report.junit import report_junit
from parity.trace import record
from parity.trace.libllama import Model
from parity.trace.options import Options
from parity.trace.record import in_worker, record_trace
from tests.cli import run_parity
from tests.trace.architectures import PROMPT, cogvlm
from tests.trace.test_architectures import assert_exact_by_kernels, replay, spoil

TOKENS, WIDTH = PROMPT[:9], 128
pytestmark = pytest.mark.skipif(HOST_ARCH != "x86_64", reason="our kernels have the bits of x86-64's llama.cpp")


@pytest.fixture
def traced(tmp_path, pinned_llama):
    def trace(write, llama=pinned_llama, **options):
        write(model := tmp_path / "model.gguf")
        return record_trace(model, llama, TOKENS, tmp_path / "trace.gguf", Options(**options)), model

    return trace


EMBEDDING_MODELS = {
    "bert without pooling": (bert, len(TOKENS) * WIDTH),
    "bert mean": (partial(bert, pooling=PoolingType.MEAN), WIDTH),
    "bert cls": (partial(bert, pooling=PoolingType.CLS), WIDTH),
    "bert reranker": (partial(bert, pooling=PoolingType.RANK), 1),
    "qwen3 last": (partial(qwen3, pooling=PoolingType.LAST), WIDTH),
    "t5 encoder": (partial(t5, decoder=False), len(TOKENS) * WIDTH),
}


@pytest.mark.parametrize("name", EMBEDDING_MODELS)
def test_an_embedding_model_is_traced_in_one_step_up_to_its_embeddings(traced, any_llama, name):
    write, size = EMBEDDING_MODELS[name]
    trace, model = traced(write, any_llama, batch=4)
    (step,) = trace.steps
    assert (step.tokens, step.output_kind, step.output.size, step.chosen) == ((*TOKENS,), "embeddings", size, None)
    assert step.output.any()
    assert step.output_node.values().tobytes() == step.output.tobytes()
    assert audit_run(trace.path, None, model).exit_status == 0
    if trace.fingerprint.build == "x64":
        report = replay(trace, model)
        assert_exact_by_kernels(report)
        assert [(output.label, output.values) for output in report.chains[0].logits] == [("embeddings", size)]


@pytest.mark.parametrize(
    ("pooling", "pool"), [(PoolingType.MEAN, lambda rows: rows.mean(axis=0)), (PoolingType.CLS, lambda rows: rows[0])]
)
def test_the_embedding_has_the_models_pooling(traced, pooling, pool):
    rows = traced(bert)[0].steps[0].output.reshape(len(TOKENS), WIDTH).copy()
    (step,) = traced(partial(bert, pooling=pooling))[0].steps
    np.testing.assert_allclose(step.output, pool(rows), atol=1e-5)


def doubled(data):
    return (data.view(np.float32) * 2).view(np.uint8)


def test_an_error_in_the_chain_reaches_the_embeddings(traced, monkeypatch):
    spoil(monkeypatch, "SOFT_MAX", doubled)
    report = replay(*traced(partial(bert, pooling=PoolingType.MEAN)))
    assert (report.exit_status, report.logits_exact, report.chains[0].logits[0].differing) == (1, False, WIDTH)


def run_as_a_decoder(send, *args):
    """Runs in the worker, and records as earlier releases did: they read logits from every model."""
    Model.kind = "decoder"
    record._run(send, *args)


def test_logits_that_no_node_computes_are_not_proved(traced, monkeypatch):
    monkeypatch.setattr(record, "in_worker", lambda seconds, _, *args: in_worker(seconds, run_as_a_decoder, *args))
    trace, model = traced(bert)
    assert [(step.logits.size, step.output_node) for step in trace.steps] == [(VOCABULARY, None)] * 3
    run = run_parity("replay", trace.path, "--model", model, "--isa", "scalar")
    assert (run.status, run.json["logits_exact"]) == (2, False)


@pytest.mark.parametrize("flash_attention", [False, True])
def test_an_encoder_runs_before_its_decoder(traced, any_llama, flash_attention):
    trace, model = traced(t5, any_llama, steps=1, batch=4, flash_attention=flash_attention)
    assert [(step.tokens, step.output_kind) for step in trace.steps] == [
        ((*TOKENS,), "embeddings"),
        ((DECODER_START,), "logits"),
        ((trace.steps[1].chosen,), "logits"),
    ]
    assert audit_run(trace.path, None, model).exit_status == 0
    if trace.fingerprint.build == "x64":
        assert_exact_by_kernels(replay(trace, model))


def test_an_error_in_the_encoder_reaches_every_steps_logits(traced, monkeypatch):
    spoil(monkeypatch, "SOFT_MAX", doubled)
    (chain,) = replay(*traced(t5, steps=1)).chains
    assert [output.differing > 0 for output in chain.logits] == [True, True, True]


def test_a_narrowed_trace_of_an_encoder_and_its_decoder_replays(traced):
    assert replay(*traced(t5, layers=frozenset({1}))).exit_status == 0


def test_gathered_positions_are_not_taken_for_a_sort(traced):
    trace, model = traced(gemma4)
    assert any(node.op == "GET_ROWS" and node.output.type == "I32" for node in trace.steps[0].nodes)
    assert_exact_by_kernels(replay(trace, model))


def test_logits_are_found_in_a_node_with_a_row_for_every_token(traced):
    trace, model = traced(cogvlm)
    assert trace.steps[0].output_node.output.shape[-2:] == (len(TOKENS), VOCABULARY)
    assert_exact_by_kernels(replay(trace, model))


@pytest.mark.parametrize("weight", [np.nan, 3e38])
def test_a_trace_that_is_not_finite_fails_at_the_node_that_made_it_so(traced, weight):
    def with_a_bad_norm(path):
        llama(path)
        tensors = {tensor.name: tensor for tensor in GGUFReader(path, "r+").tensors}
        tensors["output_norm.weight"].data[:] = weight

    report = replay(*traced(with_a_bad_norm, steps=0))
    assert (report.exit_status, report.nonfinite.place.label) == (1, "result_norm")
    assert ElementTree.fromstring(report_junit(report)).find(".//failure[@type='wrong-trace']") is not None
