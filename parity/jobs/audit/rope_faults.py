"""Faults of an engine's own rope, beside those that the op declares for any kernel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from parity.arrays import Array
from parity.faults.rewrite import Rewrite
from parity.formats import BF16, F16, Format
from parity.jobs.audit.fault_kinds import Candidate
from parity.jobs.audit.recompute import Recomputer
from parity.jobs.audit.results import WIRING
from parity.jobs.audit.rope_orders import ADJACENT_PAIRS
from parity.jobs.audit.spans import Graph, Span
from parity.nodes import NODE_OPS
from parity.numeric.precision import rounded_to
from parity.trace.graph import Node
from parity.trace.node_faults import NodeCall

LINEAR_FACTORS = 2, 4, 8
LLAMA_3_FACTORS = 8, 32  # of Llama 3.1 and 3.2
LLAMA_3_CONTEXT, LLAMA_3_FAST_TURNS = 8192, 4


@dataclass(frozen=True)
class Rope:
    """A plain rope, as an engine's author writes it. A fault is a change to one of its fields."""

    dims: int
    base: float
    pairs_neighbours: bool
    turned_pairs: int | None = None  # all, if none
    turned_heads: int | None = None
    restarts_in_each_head: bool = True
    first_exponent: int = 0  # in pairs
    speed: float = 1
    llama_3_factor: float = 1
    sine_signs: tuple[int, int] = (-1, 1)  # in a pair's first and second result
    overwrites: bool = False
    swaps_tables: bool = False
    frequency_type: Format | None = None
    angle_type: Format | None = None
    table_type: Format | None = None

    @classmethod
    def of(cls, node: Node) -> "Rope":
        params = NODE_OPS["ROPE"].read_params(node.params)
        return cls(int(params["dims"]), params["freq_base"], params["mode"] == ADJACENT_PAIRS)

    def turn(self, x: Array, positions: Array) -> Array:
        """`x` is [tokens, heads, head size]."""
        angles = _rounded(self.angle_type, positions.reshape(-1, 1, 1) * self._frequencies(x.shape[1]))
        cos, sin = _rounded(self.table_type, np.cos(angles)), _rounded(self.table_type, np.sin(angles))
        if self.swaps_tables:
            cos, sin = sin, cos
        first, second = slice(0, self.dims // 2), slice(self.dims // 2, self.dims)
        if self.pairs_neighbours:
            first, second = slice(0, self.dims, 2), slice(1, self.dims, 2)
        turned = x.astype(np.float64)
        turned[..., first] = x[..., first] * cos + self.sine_signs[0] * x[..., second] * sin
        source = turned if self.overwrites else x
        turned[..., second] = x[..., second] * cos + self.sine_signs[1] * source[..., first] * sin
        return turned.astype(np.float32)

    def _frequencies(self, heads: int) -> Array:
        """[heads, pairs]"""
        pair, head = np.arange(self.dims // 2), np.arange(heads)[:, None]
        steps = self.first_exponent + pair + head * (0 if self.restarts_in_each_head else len(pair))
        frequencies = self.speed * self.base ** (-2 * steps / self.dims)
        kept = np.clip((frequencies * LLAMA_3_CONTEXT / (2 * np.pi) - 1) / (LLAMA_3_FAST_TURNS - 1), 0, 1)
        frequencies *= kept + (1 - kept) / self.llama_3_factor
        is_turned = (pair < (self.turned_pairs or len(pair))) & (head < (self.turned_heads or heads))
        return _rounded(self.frequency_type, frequencies * is_turned)


def _rounded(narrow: Format | None, values: Array) -> Array:
    return values if narrow is None else rounded_to(narrow, values.astype(np.float32)).astype(np.float64)


def rope_faults(graph: Graph, recomputer: Recomputer, span: Span) -> Iterator[Candidate]:
    ropes = tuple(node for node in span.nodes if node.op == "ROPE")
    layer = (ropes[0] if ropes else span.target).layer
    if not (in_layer := [node for node in graph.steps[0] if node.op == "ROPE" and node.layer == layer]):
        return
    right, size = Rope.of(in_layer[0]), in_layer[0].output.shape[-1]
    heads = [node.output.shape[2] for node in in_layer]
    for detail, wrong in _wrong_ropes(right, max(heads), min(heads), size) if ropes else ():
        yield Rewrite("node", "wrong-formula", detail, partial(_turned_by, wrong)), ropes

    def turned(call: NodeCall) -> Array:
        positions = np.array(graph.positions(call.node))
        values = recomputer.result_of(call)
        return right.turn(values.reshape(len(positions), -1, size), positions).reshape(values.shape)

    if span.target.name.startswith("Vcur"):
        yield Rewrite("node", WIRING, "applies rope to V too", turned), (span.target,)


def table_roundings(span: Span) -> Iterator[Candidate]:
    """These are faults only where they take a tensor beyond its limits, since sound narrow engines have them too."""
    if ropes := tuple(node for node in span.nodes if node.op == "ROPE"):
        for narrow in (BF16, F16):
            apply = partial(_turned_by, replace(Rope.of(ropes[0]), table_type=narrow))
            yield Rewrite("node", "wrong-formula", f"rounds its cosines and sines to {narrow}", apply), ropes


def _turned_by(rope: Rope, call: NodeCall) -> Array:
    return rope.turn(call["src0"][0], call["src1"])[None]


def _wrong_ropes(right: Rope, heads: int, kv_heads: int, size: int) -> Iterator[tuple[str, Rope]]:
    but: Callable[..., Rope] = partial(replace, right)
    dims, base = right.dims, right.base
    for fewer in (dims // 2, dims // 4, dims * 3 // 4, dims - 2):
        some = f"turns only {fewer} of a head's {dims} elements"
        yield f"{some}, as if dims were {fewer}", but(dims=fewer)
        yield f"{some}, at their right frequencies", but(turned_pairs=fewer // 2)
    for fewer in dict.fromkeys((1, kv_heads, heads - 1)):
        yield f"turns only the first {fewer} of the heads", but(turned_heads=fewer)
    yield "turns the whole head, and ignores dims", but(dims=size)
    yield "has half the exponent in its frequencies, i / dims for 2 i / dims", but(base=base**0.5)
    yield "has twice the exponent in its frequencies", but(base=base**2)
    yield "has the wrong sign in the exponent of its frequencies", but(base=1 / base)
    yield "turns every pair at frequency 1, as if its exponent were cut to an integer", but(base=1.0)
    yield "gives each pair the next one's frequency", but(first_exponent=1)
    yield "does not start its frequencies again in each head", but(restarts_in_each_head=False)
    for count in dict.fromkeys((heads, kv_heads)):
        detail = f"divides the exponent of its frequencies by the width of {count} heads, and not of one"
        yield detail, but(base=base ** (1 / count))
    for factor in LLAMA_3_FACTORS:
        yield f"applies Llama 3's frequency scaling, with the factor {factor}", but(llama_3_factor=factor)
    for factor in LINEAR_FACTORS:
        yield f"divides the positions by {factor}, as linear scaling does", but(speed=1 / factor)
    yield "turns twice as far, as if it were applied twice", but(speed=2)
    yield "rotates the other way", but(sine_signs=(1, -1))
    yield "adds the sine's term in a pair's first element, where it must be subtracted", but(sine_signs=(1, 1))
    yield "subtracts the sine's term in a pair's second element, where it must be added", but(sine_signs=(-1, -1))
    yield "computes a pair's second element from the first one's new value", but(overwrites=True)
    yield "takes the sine for the cosine, and the cosine for the sine", but(swaps_tables=True)
    for narrow in (BF16, F16):
        yield f"rounds its frequencies to {narrow}", but(frequency_type=narrow)
        yield f"rounds its angles to {narrow}", but(angle_type=narrow)
        yield f"computes its frequencies and angles in {narrow}", but(frequency_type=narrow, angle_type=narrow)
