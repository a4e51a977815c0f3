"""Copies from one type to another. Between floats, as for a mask, that is a quantizer's or a dequantizer's work."""

from parity.formats import BF16, F16, F32, I32
from parity.ops.base import Case, InLlama, NoKernel, TracedNode
from parity.ops.dequantize import Dequantize
from parity.ops.index_casts import ToFloats, ToIntegers
from parity.ops.quantize import Quantize


def cases_of_cast(node: TracedNode) -> list[Case]:
    source, target = node.format(0), node.out_format
    node.ignore(sources=[1])  # the destination of a CPY
    if {source, target} == {F32, I32}:
        return InLlama.of(ToIntegers if target is I32 else ToFloats).of_node(node)
    if source in (F32, F16, BF16) and target in Quantize.formats:  # ggml widens a narrow source, which is exact
        return [node.by_rows(Quantize(target), x=(source or F32).dequantize(node.blocks(0)))]
    if target is F32 and source is not None and source in Dequantize.formats:
        return [node.by_rows(Dequantize(source), x=node.blocks(0))]
    raise NoKernel(f"from {source} to {target}")
