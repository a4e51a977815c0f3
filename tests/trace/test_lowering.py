"""A parameter or a source that no op reads makes a node unsupported, whatever its op."""

from dataclasses import replace

import numpy as np
import pytest

from parity.arrays import as_bytes
from parity.trace.graph import Node, Storage, Tensor
from parity.trace.lowering import Unsupported, cases_of
from parity.trace.memory import Memory

# For each op: its count of sources, and the first parameter that the pinned llama.cpp does not have.
NODES = {
    "NEG": (1, 1),
    "SILU": (1, 1),
    "SQR": (1, 0),
    "SQRT": (1, 0),
    "SCALE": (1, 2),
    "RMS_NORM": (1, 1),
    "ADD": (2, 0),
    "SWIGLU_CLAMP": (2, 4),
    "MUL_MAT": (2, 4),
}


@pytest.mark.parametrize("op", NODES)
def test_an_unknown_parameter_or_source_is_refused(op):
    source_count, unknown = NODES[op]
    data = as_bytes(np.arange(64, dtype=np.float32))
    tensor = Tensor("x", "F32", (1, 1, 8, 8), (256, 256, 32, 4), Storage(0, "input", "x", data.size, data), 0)
    node = Node("y", op, (0,) * 16, 0, (tensor,) * source_count, tensor, None)
    assert cases_of(node, Memory(), "y")
    for index in (unknown, 15):
        params = tuple(int(place == index) for place in range(16))
        with pytest.raises(Unsupported, match=f"parameter {index}$"):
            cases_of(replace(node, params=params), Memory(), "y")
    with pytest.raises(Unsupported, match=f"source {source_count}$"):
        cases_of(replace(node, sources=(*node.sources, tensor)), Memory(), "y")
