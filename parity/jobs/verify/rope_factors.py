"""Holds rope's tensors of factors to the original's frequencies.

Such a tensor has no original. In its slowest dimensions a wrong factor turns by less than the fastest ones round, at
any position, so no comparison of the graphs shows it.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from parity.arrays import Floats
from parity.inputs.gguf_reader import GgufFile
from parity.jobs.verify.results import Finding
from parity.nodes.rope import ROPE_PARAMS
from parity.trace.graph import Node
from parity.words import ranges

MAX_ERROR = 1e-3  # both sides compute the frequencies in float32
STILL = 1e-20  # a huge factor stands for a pair that does not turn


def wrong_rope_factors(model: GgufFile, nodes: Iterable[Node], originals: Sequence[Floats]) -> Iterator[Finding]:
    """`originals` has the frequencies of each of the original's ropes."""
    ropes = {node.source(2).storage.name: node for node in nodes if node.op == "ROPE" and any(node.sources[2:])}
    for name, node in ropes.items():
        place = list(ROPE_PARAMS).index
        base, scale, yarn = (node.float_param(place(each)) for each in ("freq_base", "freq_scale", "ext_factor"))
        pairs = node.params[place("dims")] // 2
        if yarn or name not in model.tensors:
            continue
        factors = model.tensors[name].format.dequantize(model.tensors[name].data).ravel()[:pairs]
        plain = scale * base ** (-np.arange(pairs) / pairs)
        misses = [
            (np.flatnonzero(~np.isclose(plain / factors, want, MAX_ERROR, STILL)), want)
            for want in originals
            if want.shape == factors.shape
        ]
        if misses and all(len(wrong) for wrong, _ in misses):
            wrong, want = min(misses, key=lambda miss: len(miss[0]))
            first = f"the first is {factors[wrong[0]]:.6g}, and should be {plain[wrong[0]] / want[wrong[0]]:.6g}"
            detail = f"{name} gives rope other frequencies than the original's, in {ranges('pair', wrong)}; {first}"
            yield Finding("weights", detail, tensor=name)
