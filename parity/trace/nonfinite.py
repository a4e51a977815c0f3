"""Finds where a traced run first makes a NaN or overflows.

No bound shows that: an op that is given NaN and returns NaN is right, and so is a product that really overflows.
"""

from dataclasses import dataclass

import numpy as np

from parity.arrays import Floats
from parity.formats import FORMATS
from parity.trace.file import Trace
from parity.trace.graph import Node, Storage, decode
from parity.words import counted

# Graphs mask with minus infinity. These ops make it on purpose, and any other may only pass it on.
MASKING_OPS = frozenset({"FILL", "DIAG_MASK_INF", "LOG"})


@dataclass(frozen=True)
class NonFinite:
    step: int
    node: Node | None  # none if only the step's output shows it, because a filter left the node out
    detail: str


def first_nonfinite(trace: Trace) -> NonFinite | None:
    """The first node whose result has a NaN, or an infinity that is not a mask's."""
    masked: set[Storage] = set()
    for index, step in enumerate(trace.steps):
        for node in step.nodes:
            if node.is_view or node.output.type not in FORMATS:
                continue
            with np.errstate(all="ignore"):
                values = node.values()
            if np.isfinite(values).all():
                continue
            # MiniMax-M3 starts a mask by casting a tensor that is all -1e30 to F16.
            makes_mask = node.op in MASKING_OPS or (node.op == "CPY" and bool(np.isneginf(values).all()))
            if detail := describe_nonfinite(values, may_mask=makes_mask or _reads_mask(node, masked)):
                return NonFinite(index, node, detail)
            masked.add(node.output.storage)
        if detail := describe_nonfinite(step.output, may_mask=True):
            return NonFinite(index, None, detail)
    return None


def describe_nonfinite(values: Floats, may_mask: bool) -> str | None:
    """How many values are NaN or infinite, in words. None if there are none, or only a mask's minus infinities."""
    if nans := int(np.isnan(values).sum()):
        return f"NaN in {nans:,} of {counted(values.size, 'value')}"
    if infinities := int((np.isposinf(values) if may_mask else np.isinf(values)).sum()):
        return f"an overflow to infinity in {infinities:,} of {counted(values.size, 'value')}"
    return None


def _reads_mask(node: Node, masked: set[Storage]) -> bool:
    for source in filter(None, node.sources):
        stored = source.storage.data
        if source.storage in masked or (stored is not None and np.isneginf(decode(stored, source.format)).any()):
            return True
    return False
