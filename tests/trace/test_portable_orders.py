"""The orders on which replay runs the types that our kernels lack are held to llama.cpp's recorded bits."""

import pytest

from parity.ops import OPS
from parity.ops.base import Reference
from parity.ops.matmul.orders.portable import portable_order
from parity.ops.suite import Suite
from parity.reference.dump import store
from parity.reference.oracle import embedded_dump

MATMUL = OPS["matmul"]


@pytest.mark.parametrize("format", [it for it in MATMUL.formats if portable_order("x64", "vec_dot", it)], ids=str)
def test_an_order_gives_the_recorded_bits(format):
    compared = set()
    for case in Suite().cases(MATMUL(format)):
        recorded = {} if case.undefined else embedded_dump().outputs_for(case)
        for reference in {Reference("x64"), Reference("x64", "batch")} & recorded.keys():
            output = portable_order(*reference, format)(format, case["w"], case.x)
            output = output + case["bias"] if "bias" in case else output
            assert store(case.canonical(output)) == recorded[reference], (reference, case.name)
            compared.add(reference)
    assert len(compared) == 2
