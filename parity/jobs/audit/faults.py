"""The faults that a node may have: those that its op declares, and those that any op with such operands can have."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from parity.arrays import Array
from parity.jobs.audit.ideal import ideal
from parity.jobs.audit.products import FLOATS, is_product
from parity.ops.base import Case, Estimate
from parity.ops.base.fitting import _other_inputs as other_readings
from parity.trace.graph import Node

MASK, POSITIONS = "mask", "positions"
TAILS = (1, 8, 16, 32, 64, 256)


@dataclass(frozen=True)
class Fault:
    """Nodes that have equal faults may have them together, as when one function serves both."""

    cause: str
    detail: str
    change: Callable[[Node, list[Case]], Sequence[Case | Array]] = field(compare=False)


def _in_each(cause: str, detail: str, change: Callable[[Case], Case | Array]) -> Fault:
    return Fault(cause, detail, lambda _, cases: [change(case) for case in cases])


def with_setting(name: str, value: float, detail: str = "") -> Fault:
    return _in_each("setting", detail, lambda case: replace(case, given={**case.given, name: value}))


def _is_another(case: Case, other: Case) -> bool:
    if other.settings != case.settings or other.operands.keys() != case.operands.keys():
        return case.op.is_valid(other)
    alike = all(it is case[role] or np.array_equal(it, case[role]) for role, it in other.operands.items())
    return not alike and case.op.is_valid(other)


def _declared(case: Case) -> Iterator[Fault]:
    def reading(detail: str, case: Case) -> Case:
        return next((other for found, other in other_readings(case) if found.detail == detail), case)

    for found, other in other_readings(case):
        if _is_another(case, other):
            yield _in_each(found.cause, found.detail, partial(reading, found.detail))
    for detail, formula in case.op.slips().items():
        yield _in_each("wrong-formula", detail, formula)
    for title, estimate in getattr(case.op, "look_alikes", tuple)():
        yield _in_each("wrong-formula", f"computes {title}", partial(_exact, estimate))


def _exact(estimate: Callable[[Case], Estimate], case: Case) -> Array:
    return estimate(case).exact


def _of_products(node: Node, cases: Sequence[Case]) -> Iterator[Fault]:
    def without(lost: slice, case: Case) -> Case:
        x = case[FLOATS].copy()
        x[..., lost] = 0
        return case.having(x_float=x)

    k = cases[0].k
    for count in sorted(it for it in {*TAILS, *(k % width for width in (*TAILS, 128, 512, 1024))} if 0 < it < k):
        yield _in_each(
            "dropped-tail", f"leaves out the last {count} of its inputs", partial(without, slice(-count, None))
        )
    for count in (it for it in (32, 256) if it < k):
        yield _in_each("block-count", f"leaves out the first {count} of its inputs", partial(without, slice(count)))
    if 1 < len(cases) < node.output.shape[1] and node.output.shape[0] == 1:
        by_remainder = "gives head h the KV head h % kv_heads, not h / (heads / kv_heads)"
        yield Fault("operand", by_remainder, partial(_regrouped, lambda head, groups: head % groups))
        yield Fault("operand", "gives every head the first KV head", partial(_regrouped, lambda head, groups: 0))


def _regrouped(choose: Callable[[int, int], int], node: Node, cases: list[Case]) -> list[Case]:
    """A product whose heads share matrices has a case for each matrix. This gives one for each head."""
    heads = np.split(np.concatenate([case[FLOATS] for case in cases]), node.output.shape[1])
    return [cases[choose(head, len(cases))].having(x=None, x_float=x) for head, x in enumerate(heads)]


def _of_masks() -> Iterator[Fault]:
    def seeing(seen: Callable[[Array], Array], case: Case) -> Case:
        was_seen = case[MASK] > -np.inf
        is_seen = seen(was_seen) & was_seen.any(axis=0)  # no engine has llama.cpp's padding
        return case.having(mask=np.where(is_seen, np.where(was_seen, case[MASK], 0), -np.inf).astype(np.float32))

    def later(seen: Array) -> Array:
        return np.pad(seen[:, :-1], ((0, 0), (1, 0)))

    def earlier(seen: Array) -> Array:
        return np.pad(seen[:, 1:], ((0, 0), (0, 1)))

    ways: dict[str, Callable[[Array], Array]] = {
        "lets each query see the key after its own": lambda seen: seen | later(seen),
        "lets each query see every key of the step: the mask is not applied": np.ones_like,
        "hides each query's own key from it": lambda seen: seen & (earlier(seen) | ~later(seen)),
        "has a window that is one key too long": lambda seen: seen | earlier(seen),
    }
    return (_in_each("operand", detail, partial(seeing, seen)) for detail, seen in ways.items())


def _of_orders(case: Case) -> Iterator[Fault]:
    """The GGUF converter reorders the rows of Q and K, so an engine may have weights of the other order."""

    def in_order(order: Array, case: Case) -> Array:
        return ideal(case.having(x=case.x[..., order]))[0][..., order.argsort()]

    evens_first = np.arange(case.k).reshape(-1, 2).T.ravel()
    for order, words in ((evens_first, "the even ones first"), (evens_first.argsort(), "its halves interleaved")):
        detail = f"pairs a head's elements as if they lay in another order, with {words}"
        yield _in_each("layout", detail, partial(in_order, order))


def faults_of(node: Node, cases: Sequence[Case]) -> list[Fault]:
    case = cases[0]
    if is_product(case):
        return list(_of_products(node, cases))
    if case.op.out_dtype != np.float32 or case.op.updates:
        return []
    faults = [*(_of_masks() if MASK in case else ()), *_declared(case)]
    if POSITIONS in case and case.k % 2 == 0:
        faults += _of_orders(case)
    if case.x.dtype == np.float32 and case.x.size == np.prod(case.out_shape):
        faults.insert(0, _in_each("not-written", "does nothing: its output is its input", lambda case: case.x))
    return list(dict.fromkeys(faults))
