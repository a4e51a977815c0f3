"""What holds for the definition of every op, and the rules that only some formulas need."""

import re
from dataclasses import replace

import numpy as np
import pytest

from parity.arrays import as_bytes
from parity.formats import F32, I32
from parity.jobs.audit.recorded import RecordedJudge
from parity.nodes import NODE_OPS
from parity.nodes.linear_attention import rwkv_wkv7
from parity.numeric.bounded import Bounded
from parity.runners.ggml_ops import UNBUILDABLE
from parity.samples.make import dense_tensor
from parity.trace.graph import VIEW_OPS, Node
from parity.trace.libllama import locate
from parity.trace.memory import Memory

NO_OPS = {"COUNT", "UNARY", "GLU"}  # the end of an enum, and the ops whose functions count instead
CALLBACKS = {"MAP_CUSTOM1", "MAP_CUSTOM2", "MAP_CUSTOM3", "CUSTOM"}


def test_every_op_of_the_pin_is_defined(pinned_llama):
    header = locate(pinned_llama).headers[1].read_text()
    names = set(re.findall(r"^\s*GGML_(?:UNARY_|GLU_)?OP_(\w+)(?: = 0)?,", header, re.MULTILINE))
    pooling_modes = {"POOL_MAX", "POOL_AVG", "POOL_COUNT"}
    assert names - pooling_modes - NO_OPS - VIEW_OPS - CALLBACKS - UNBUILDABLE == NODE_OPS.keys()


@pytest.mark.parametrize("name", NODE_OPS)
def test_the_smallest_shape_has_as_many_samples(name):
    counts = {len(list(NODE_OPS[name].samples(shape))) for shape in ((1, 1, 1, 1), (2, 3, 5, 37))}
    assert len(counts) == 1


def tensor(values, format=F32):
    values = np.array(values, format.dtype["value"], ndmin=4)
    dense = dense_tensor("source", values.shape, format)
    return replace(dense, storage=replace(dense.storage, kind="input", data=as_bytes(values).ravel()))


def verdict(name, sources, result, output=None, **params):
    """On a node whose recorded result has the values of the tensor `result`."""
    output = output or dense_tensor(name, result.shape, result.format)
    node = Node(name, name, NODE_OPS[name].op_params(params), None, tuple(sources), output, Memory().read(result))
    return RecordedJudge(Memory(), searches=0).judge(0, 0, node).verdict


@pytest.mark.parametrize(("place", "expected"), [(0, "right"), (1, "wrong"), (2, "right"), (3, "wrong"), (-1, "wrong")])
def test_argmax_may_choose_any_of_a_tie(place, expected):
    assert verdict("ARGMAX", [tensor([5, 4, 5])], tensor([place], I32)) == expected


@pytest.mark.parametrize(("result", "expected"), [([1, 3, -3], "right"), ([0, 2, -2], "wrong")])
def test_halves_are_rounded_away_from_zero(result, expected):
    assert verdict("ROUND", [tensor([0.5, 2.5, -2.5])], tensor(result)) == expected


@pytest.mark.parametrize(("result", "expected"), [(0, "right"), (1, "right"), (2, "wrong")])
def test_the_float_below_a_half_may_be_rounded_as_shaders_do(result, expected):
    assert verdict("ROUND", [tensor([0.5 - 2**-25])], tensor([result])) == expected


@pytest.mark.parametrize(("source", "updated"), [(0, 0.0), (2, 3.0), (3, 9.0)])
def test_each_source_that_adamw_updates_is_judged(source, updated):
    sources = [tensor([value]) for value in (1, 4, 2, 2)] + [tensor([1, 0.5, 0.5, 0, 0, 1, 1])]
    written = sources[source]
    assert verdict("OPT_STEP_ADAMW", sources, tensor([updated]), written) == "right"
    assert verdict("OPT_STEP_ADAMW", sources, written, written) == "wrong"


def test_the_bound_of_rwkv_7_holds_and_stays_tight_over_a_long_prompt():
    random, tokens, size = np.random.default_rng(0), 300, 64
    r, k, v, unit = random.normal(size=(4, tokens, size)).astype(np.float32)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    w, rate = random.uniform([[[0.9]], [[0]]], 1, (2, tokens, size)).astype(np.float32)
    inputs, state, outputs = (r, w, k, v, -unit, unit * rate), np.zeros((size, size), np.float32), []
    for r, w, k, v, a, b in zip(*inputs, strict=True):
        state = state * w + np.outer(state @ a, b) + np.outer(v, k)
        outputs.append(state @ r)
    rows = (Bounded.exact(each.reshape(1, tokens, 1, size)) for each in inputs)
    expected = rwkv_wkv7(*rows, Bounded.exact(np.zeros((1, 1, 1, size * size))))[0, 0, :tokens]
    assert (np.abs(outputs - expected.value) <= expected.error).all()
    assert expected.error.max() < 1e-3 * np.abs(expected.value).mean()
