"""Takes the rows that weights were multiplied with from a trace, and picks those fit to share."""

import numpy as np
from numpy.typing import NDArray

from parity.arrays import Floats
from parity.errors import ParityError
from parity.formats import Q8_0, Q8_1, Q8_K
from parity.ops.matmul import MatmulInLlama
from parity.trace.file import Trace
from parity.trace.memory import Memory
from parity.trace.walk import walk


def received_rows(trace: Trace) -> dict[str, Floats]:
    """For each weight of a layer, its input [tokens, k] in the first step."""
    memory, received = Memory(), {}
    for node, _ in walk(trace.steps[0].nodes, [memory]):
        if node.op in MatmulInLlama.nodes and node.source(0).name.startswith("blk."):
            received[node.source(0).name] = memory.values(node.source(1))[0, 0]
    return received


def encoded_alike(rows: Floats) -> NDArray[np.bool_]:
    """Which rows every one of llama.cpp's activation quantizers turns into the same bytes."""
    alike = np.ones(len(rows), np.bool_)
    for format in (Q8_0, Q8_1, Q8_K):
        if rows.shape[1] % format.block_size == 0:
            encodings = np.stack([format.quantize(rows, rounding) for rounding in format.roundings])
            alike &= (encodings == encodings[0]).all(axis=(0, 2))
    if rows.shape[1] % Q8_K.block_size == 0:
        # Given both +max and -max, the repack path may take the other as its peak.
        blocks = rows.reshape(len(rows), -1, Q8_K.block_size)
        alike &= (blocks.max(axis=-1) != -blocks.min(axis=-1)).all(axis=-1)
    return alike


def spread_rows(received: dict[str, Floats], k: int, count: int) -> Floats:
    """`count` different rows of length k, evenly spaced over the layers, projections and tokens."""
    distinct = {row.tobytes(): row for rows in received.values() if rows.shape[1] == k for row in rows}
    rows = np.stack(list(distinct.values()))
    rows = rows[encoded_alike(rows)]
    if len(rows) < count:
        raise ParityError(f"only {len(rows)} rows of {k} values are encoded alike; use a longer text")
    return rows[np.arange(count) * (len(rows) - 1) // (count - 1)]
