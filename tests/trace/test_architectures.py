"""Whole graphs of today's models, traced live and replayed through our kernels."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGUFReader

from parity.jobs.replay.node_runner import NodeRunner
from parity.jobs.replay.run import replay_trace
from parity.jobs.request import Request
from parity.locate import FIXTURES
from parity.native.targets import HOST_ARCH, best_isa
from parity.report.replay_views import render_replay
from parity.subjects.invocation import NativeSubject
from parity.trace.file import open_trace
from parity.trace.options import Options
from parity.trace.record import record_trace
from tests.libm import host_has_libm
from tests.trace import experts_fixture
from tests.trace.architectures import ARCHITECTURES, OPTIONS, PROMPT, WEIGHT_TYPES, every_type

EXPERTS, EXPERTS_TRACE = FIXTURES / experts_fixture.MODEL, FIXTURES / experts_fixture.TRACE
pytestmark = pytest.mark.skipif(HOST_ARCH != "x86_64", reason="our kernels have the bits of x86-64's llama.cpp")


def unchecked_nodes(report):
    return {chain.node_counts.total - chain.node_counts.checked for chain in report.chains}


@pytest.fixture
def traced(tmp_path):
    def trace(write, llama, prompt=PROMPT, options=OPTIONS):
        write(model := tmp_path / "model.gguf")
        return record_trace(model, llama, prompt, tmp_path / "trace.gguf", options), model

    return trace


def replay(trace, model):
    return replay_trace(trace.path, Request.of(model=model, isa=best_isa().name))


def assert_exact_by_kernels(report):
    assert (report.exit_status, report.logits_exact) == (0, True), render_replay(report).plain
    assert unchecked_nodes(report) == {0}
    assert {(chain.unsupplied, chain.node_counts.by_numpy) for chain in report.chains} == {((), 0)}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_replays_to_the_pins_logits_on_every_build(traced, pinned_llama, name):
    trace, model = traced(ARCHITECTURES[name], pinned_llama)
    assert all(0.5 < step.logits.std() < 2 for step in trace.steps)
    assert_exact_by_kernels(replay_trace(trace.path, Request.of(model=model, isa="all")))


def assert_supplied_and_sound(report):
    story = render_replay(report).plain
    assert (report.chains[0].unsupplied, report.chains[0].broken) == ((), None), story
    assert {result.verdict for result in report.results} <= {"exact", "rounding", "approximate"}, story
    assert unchecked_nodes(report) == {0}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_older_release_leaves_no_node_unsupplied_or_wrong(traced, conda_llama, name):
    assert_supplied_and_sound(replay(*traced(ARCHITECTURES[name], conda_llama)))


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek2"])
def test_sinks_and_latent_attention_without_flash_attention(traced, pinned_llama, name):
    assert_exact_by_kernels(replay(*traced(ARCHITECTURES[name], pinned_llama, PROMPT[:30], Options(steps=1))))


@pytest.mark.parametrize(
    "caches", [("Q8_0", "Q8_0"), ("Q4_0", "Q4_0"), ("BF16", "BF16"), ("Q8_0", "F16")], ids="+".join
)
def test_other_caches(traced, any_llama, caches):
    options = replace(OPTIONS, steps=1, cache_type_k=caches[0], cache_type_v=caches[1])
    trace, model = traced(ARCHITECTURES["llama"], any_llama, options=options)
    check = assert_exact_by_kernels if trace.fingerprint.build == "x64" else assert_supplied_and_sound
    check(replay(trace, model))


def test_over_512_keys_in_several_batches(traced, pinned_llama):
    """With two threads, llama.cpp then splits the keys of a decode step between them."""
    trace, model = traced(experts_fixture.write_model, pinned_llama, (PROMPT * 8)[:530], replace(OPTIONS, steps=1))
    assert max(node.source(1).shape[2] for node in trace.steps[-1].nodes if node.op == "FLASH_ATTN_EXT") > 512
    assert_exact_by_kernels(replay(trace, model))


def test_every_weight_type_in_matmuls_and_experts(traced, pinned_llama):
    trace, model = traced(every_type, pinned_llama, PROMPT[:9], Options(steps=0))
    for op in ("MUL_MAT", "MUL_MAT_ID"):
        assert {node.source(0).type for node in trace.steps[0].nodes if node.op == op} == set(WEIGHT_TYPES)
    assert np.isfinite(trace.steps[0].logits).all()
    assert_exact_by_kernels(replay(trace, model))


def spoil(monkeypatch, op, change):
    """Changes what the first such node gives the chain, and no verdict."""
    run, waiting = NodeRunner.run, [op]

    def spoiled(self, place, node, *memories):
        ran = run(self, place, node, *memories)
        return replace(ran, data=change(ran.data)) if node.op in waiting and waiting.pop() else ran

    monkeypatch.setattr(NodeRunner, "run", spoiled)


def test_the_chain_carries_recurrent_state_into_later_steps(traced, pinned_llama, monkeypatch):
    def with_more_state(data):
        values = data.view(np.float32).copy()
        values[..., -1000:] += 1
        return values.view(np.uint8)

    spoil(monkeypatch, "SSM_SCAN", with_more_state)
    (chain,) = replay(*traced(ARCHITECTURES["mamba"], pinned_llama, PROMPT[:3])).chains
    assert ([error.differing > 0 for error in chain.logits], chain.guilty) == ([False, True, True], ())


def test_indices_that_are_out_of_range_reach_no_other_kernel(monkeypatch):
    spoil(monkeypatch, "ARGSORT", lambda data: (data.view(np.int32) + 1).view(np.uint8))
    report = replay(open_trace(EXPERTS_TRACE), EXPERTS)
    assert report.chains[0].broken == "ffn_moe_argsort-0 (step 0, layer 0) got indices that are out of range"
    assert (report.exit_status, report.logits_exact) == (2, False)
    assert "crashed" not in {result.verdict for result in report.results}


def test_another_order_of_tied_experts_is_no_fault_and_no_proof(traced, pinned_llama, monkeypatch):
    def with_a_flat_router(path):
        ARCHITECTURES["mixtral"](path)
        router = next(it for it in GGUFReader(path, "r+").tensors if it.name == "blk.0.ffn_gate_inp.weight")
        router.data[:] = 0

    def backwards(self, case, run=NativeSubject.run):
        outcome, is_tied = run(self, case), case.op.name == "argsort" and np.ptp(case.x) == 0
        return replace(outcome, output=outcome.output[:, ::-1].copy()) if is_tied else outcome

    trace, model = traced(with_a_flat_router, pinned_llama, PROMPT[:3], Options(steps=0))
    monkeypatch.setattr(NativeSubject, "run", backwards)
    report = replay(trace, model)
    assert (report.exit_status, report.logits_exact, report.chains[0].guilty) == (2, False, ())
    assert "ffn_moe_argsort-0 (step 0, layer 0) is sorted rightly" in render_replay(report).plain


def test_the_expert_fixture_replays():
    trace = open_trace(EXPERTS_TRACE)
    assert {"MUL_MAT_ID", "ADD_ID", "FLASH_ATTN_EXT"} <= {node.op for node in trace.steps[0].nodes}
    if not host_has_libm(trace.fingerprint.libm):
        pytest.skip("this host's libm differs from the trace's")
    assert_exact_by_kernels(replay(trace, EXPERTS))


def test_the_expert_fixture_is_made_again(record_again, tmp_path):
    model = experts_fixture.write_model(tmp_path / experts_fixture.MODEL)
    assert model.read_bytes() == EXPERTS.read_bytes()
    committed = open_trace(EXPERTS_TRACE)
    again = record_again(committed, model, committed.prompt, experts_fixture.OPTIONS)
    assert again.path.read_bytes() == EXPERTS_TRACE.read_bytes()
