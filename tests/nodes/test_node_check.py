"""Every op on real builds of ggml, and on stand-ins with one fault each."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from parity.arrays import POISON
from parity.inputs.noise import Noise
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.spans import Span
from parity.jobs.check import node_tally
from parity.jobs.check.nodes import tally_nodes
from parity.jobs.check.record_layouts import record
from parity.native.process import Crash
from parity.nodes import NODE_OPS
from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample
from parity.ops import OPS
from parity.ops.base import InLlama
from parity.ops.suite import Suite
from parity.reference.llama import find_llama
from parity.reference.oracle import open_oracle
from parity.runners.ggml import Computed
from parity.samples.layouts import laid_out, layouts_of
from parity.samples.make import make_node
from parity.samples.pinned import Pinned, pinned
from parity.samples.trials import ONE_TOKEN, SMALL
from parity.subjects.backend import Backend
from parity.trace.formulas import encoded, evaluate
from parity.trace.graph import Node, byte_shape
from parity.trace.memory import Memory
from parity.trace.node_faults import NodeCall
from tests.backends.conftest import packaged, sabotaged  # noqa: F401
from tests.cli import run_parity


@pytest.fixture(scope="module")
def x64(pinned_llama):
    build = find_llama(pinned_llama).builds.get("x64") or pytest.skip("needs x86-64")
    with closing(Backend("x64", build.cpu_library, 10)) as backend:
        yield backend


@pytest.mark.parametrize("name", NODE_OPS)
def test_the_pin_is_right_in_every_layout(x64, name):
    """Its results are judged anew here, although their digests are recorded."""
    tally = tally_nodes(NODE_OPS[name], [x64], pinned(name), is_quick=True)[x64]
    result = tally.result()
    assert result.is_pass, result.detail
    assert not tally.asserting, "run `make layouts`"
    if x64.libm == open_oracle(None, None, Suite()).libm("x64"):
        assert "x64/batch" in result.matches, "run `make layouts`"


@pytest.mark.parametrize("name", ["ARGSORT", "SUM_ROWS"])
def test_the_table_has_what_the_pin_gets_wrong(x64, name):
    assert record([x64], NODE_OPS[name]).unsupported.keys() == pinned(name).unsupported.keys()


def test_every_op_of_the_c_kernels_has_its_node():
    assert {node for op in OPS.values() for node in InLlama.of(op.variants()[0]).nodes} <= NODE_OPS.keys()


@pytest.mark.parametrize("name", NODE_OPS)
def test_a_layout_changes_no_value(name):
    op = NODE_OPS[name]
    sample = next(iter(op.samples(SMALL)))

    dense = make_node(op, sample, Noise(name))

    def values(node):
        return [Memory().read(source).tobytes() for source in node.sources if source]

    assert all(values(laid_out(dense, layout)) == values(dense) for layout in layouts_of(sample))


def test_a_concat_that_does_nothing_is_named(packaged, sabotaged):  # noqa: F811
    run = run_parity("check", "--lib", sabotaged(packaged, "ggml_compute_forward_concat"), "-k", "concat")
    result = run.by_kernel["CONCAT"]
    assert (run.status, result["verdict"], result["cause"]) == (1, "wrong", "not-written")


class ModelledBackend:
    release = SimpleNamespace(has_version=True, is_before_the_pin=False)
    build = SimpleNamespace(label="model", runtime=SimpleNamespace(ran="modelled"))
    is_cpu, extra_buffers = True, ()
    restarts = 0

    def close(self):
        self.restarts += 1


def check_with(monkeypatch, op, fault, backend=None, shapes=(SMALL,)):
    """Checks a modelled backend, which gives the right result of `fault(node)`."""

    def compute(_backend, node, trial):
        blank = np.full(byte_shape(node.output.shape, node.output.format), POISON, np.uint8)
        faulty = replace(fault(node), data=blank)
        (values,) = Recomputer(Memory, Node.values).in_float32(Span((faulty,)), [faulty]).values()
        return Computed(replace(node, data=encoded(node, values[tuple(map(slice, node.output.shape))])), 0)

    monkeypatch.setattr(node_tally, "compute_node", compute)
    backend = backend or ModelledBackend()

    def is_selected(inputs, _backend):
        return inputs.shape in shapes and inputs.number < 6 and not inputs.narrowed

    return tally_nodes(op, [backend], Pinned(), True, is_selected=is_selected)[backend].result()


ASSERTION = "ops.cpp:7176: GGML_ASSERT(p0 == 0) failed"


def aborting(when, said=ASSERTION):
    def fault(node):
        if when(node):
            raise Crash("SIGABRT", "aborts", said)
        return node

    return fault


def has_padding(node):
    return node.params[3] != 0


@pytest.mark.parametrize(
    ("is_older", "when", "is_fault"),
    [
        (False, has_padding, True),
        (True, has_padding, False),
        (True, lambda node: node.source(0).shape[-1] % 2, True),
        (True, lambda node: True, True),
    ],
    ids=["the pin", "a parameter", "a size", "every node"],
)
def test_only_an_older_release_may_assert_and_only_on_what_it_lacks(monkeypatch, is_older, when, is_fault):
    backend = ModelledBackend()
    backend.release = SimpleNamespace(has_version=True, is_before_the_pin=is_older)
    result = check_with(monkeypatch, NODE_OPS["POOL_1D"], aborting(when), backend, (SMALL, ONE_TOKEN))
    assert result.verdict == ("crashed" if is_fault else "rounding")


@pytest.mark.parametrize(("said", "verdict"), [(ASSERTION, "exact"), ("corrupted double-linked list", "crashed")])
def test_a_damaged_heap_is_no_refusal_of_a_layout(monkeypatch, said, verdict):
    backend = ModelledBackend()
    on_a_view = aborting(lambda node: node.source(0).offset, said)
    assert check_with(monkeypatch, NODE_OPS["DUP"], on_a_view, backend).verdict == verdict
    assert backend.restarts == (verdict == "crashed")


def with_stride(index, axis, stride_of):
    def fault(node):
        source = node.source(index)
        if stride_of(source) > source.strides[axis]:  # a permuted source would be read past its end
            return node
        strides = (*source.strides[:axis], stride_of(source), *source.strides[axis + 1 :])
        sources = (*node.sources[:index], replace(source, strides=strides), *node.sources[index + 1 :])
        return replace(node, sources=sources)

    return fault


@pytest.mark.parametrize(
    ("name", "index", "axis", "stride_of", "words"),
    [
        ("ROPE", 0, 1, lambda source: source.shape[2] * source.strides[2], "ignores nb[2] of src0"),
        ("RMS_NORM", 0, 2, lambda source: source.shape[3] * source.strides[3], "ignores nb[1] of src0"),
        ("MUL_MAT", 0, 1, lambda source: 0, "ne[2] of src0"),
        ("FLASH_ATTN_EXT", 2, 0, lambda source: 0, "ne[3] of src2"),
        ("CONT", 0, 3, lambda source: source.format.block_bytes, "ignores nb[0] of src0"),
        ("MUL", 1, 1, lambda source: 0, "ne[2] of src1"),
    ],
)
def test_a_wrong_stride_is_named(monkeypatch, name, index, axis, stride_of, words):
    result = check_with(monkeypatch, NODE_OPS[name], with_stride(index, axis, stride_of))
    assert (result.verdict, result.cause) == ("wrong", "stride")
    assert words in result.detail


def with_lines(index, place, choose):
    """A backend that reads the lines `choose(lines of the result, lines of the source)` of one source's axis."""

    def fault(node):
        call, name = NodeCall(node, Memory()), f"src{index}"
        lines = choose(np.arange(node.output.shape[place]), call[name].shape[place])
        return call.having(**{name: call[name].take(lines, place)}).node

    return fault


@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("MUL_MAT", with_lines(0, 1, lambda heads, count: heads % count), "h % kv_heads of src0, not"),
        ("MUL", with_lines(1, 1, lambda heads, count: heads * count // len(heads)), "(heads / kv_heads) of src1, not"),
        ("RMS_NORM", with_lines(0, 2, lambda rows, _: rows[::-1]), "rows of src0 in reverse"),
    ],
)
def test_a_wrong_broadcast_or_order_is_named(monkeypatch, name, fault, words):
    result = check_with(monkeypatch, NODE_OPS[name], fault)
    assert (result.verdict, result.cause) == ("wrong", "operand")
    assert words in result.detail


@pytest.mark.parametrize("name", ["RMS_NORM", "SQR", "ROPE"])
def test_garbage_in_the_last_sequence_is_not_put_down_to_reading_past_the_source(monkeypatch, name):
    def fault(node):
        call = NodeCall(node, Memory())
        values = call["src0"].copy()
        values[-1] = 100 * np.random.default_rng(0).standard_normal(values[-1].shape)
        return call.having(src0=values).node

    result = check_with(monkeypatch, NODE_OPS[name], fault)
    assert (result.verdict, result.cause) == ("wrong", "unexplained")


def test_an_ignored_broadcast_is_named(monkeypatch):
    def fault(node):
        call = NodeCall(node, Memory())
        (sequences, heads, *rest), all_heads = call["src1"].shape, node.output.shape[1]
        lines = np.arange(sequences)[:, None] * heads + np.arange(all_heads)
        return call.having(src1=call["src1"].reshape(-1, *rest).take(lines, 0, mode="wrap")).node

    result = check_with(monkeypatch, NODE_OPS["MUL"], fault)
    assert (result.verdict, result.cause) == ("wrong", "operand")
    assert "ignores the broadcast of src1 along ne[2]" in result.detail


@pytest.fixture
def new_op(monkeypatch):
    """An op that has nothing but its definition."""
    op = NodeOp(
        "EVERY_NTH",
        lambda x, step, gain: x[..., ::step].cumsum() * gain,
        {"step": int, "gain": float},
        lambda shape: [Sample(shape, step=3, gain=1.5)],
    )
    monkeypatch.setitem(NODE_OPS, op.name, op)
    return op


def test_a_new_op_is_checked_in_every_layout(monkeypatch, new_op):
    result = check_with(monkeypatch, new_op, lambda node: node)
    assert (result.verdict, result.is_pass, result.cases) == ("rounding", True, 6)


@pytest.mark.parametrize("params", [{"step": 2, "gain": 1.5}, {"step": 3, "gain": 1}, {"step": 3, "gain": 1.7}])
def test_a_new_op_gets_a_cause_for_a_wrong_parameter(monkeypatch, new_op, params):
    result = check_with(monkeypatch, new_op, lambda node: replace(node, params=new_op.op_params(params)))
    assert (result.verdict, result.cause) == ("wrong", "setting")
    assert ("step" if params["step"] == 2 else "gain") in result.detail.partition(", on ")[0]


def test_the_failing_sample_is_shrunk(monkeypatch, new_op):
    result = check_with(monkeypatch, new_op, with_stride(0, 0, lambda source: 0))
    assert result.smallest.startswith("F32 [1, 1, 1, 2]")


@pytest.mark.parametrize(
    ("is_faulty", "smallest"),
    [
        (lambda trial: trial.threads > 8, "F32 [1, 1, 1, 1], step = 3, gain = 1.5, 16 threads"),
        (lambda trial: 2 in trial.layout.gap_axes, "F32 [1, 1, 1, 1], step = 3, gain = 1.5, gaps in nb[2] of src0"),
        (lambda trial: trial.layout.in_place, "F32 [1, 1, 1, 1], step = 3, gain = 1.5, in place"),
        (lambda trial: trial.inputs.types == "BF16", "BF16 [1, 1, 1, 1], step = 3, gain = 1.5"),
    ],
)
def test_a_fault_in_one_way_of_running_is_found_and_named(monkeypatch, new_op, is_faulty, smallest):
    def compute(_backend, node, trial):
        values = evaluate(node, Memory()).value * (1.1 if is_faulty(trial) else 1)
        return Computed(replace(node, data=encoded(node, values)), 0)

    monkeypatch.setattr(node_tally, "compute_node", compute)
    backend = ModelledBackend()
    result = tally_nodes(new_op, [backend], Pinned(), is_quick=True)[backend].result()
    assert (result.verdict, result.smallest.removesuffix(", in place")) == (
        "wrong",
        smallest.removesuffix(", in place"),
    )
    assert 0 < len(result.failed_cases) < result.cases
