"""A routed product as one plain matmul for each expert, which brings matmul's bounds and orders with it."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parity.arrays import Array, Bytes, Floats
from parity.formats import Format, encode_activations
from parity.ops.base import Arithmetic, Bound, Case, Restatement, Soundness
from parity.ops.matmul import Matmul

X_ROLES = ("x", "x_float")
WORST_FIRST = ("wrong", "approximate", "rounding")


def encoded(fmt: Format, x_float: Floats) -> Bytes:
    return encode_activations(fmt, x_float.reshape(-1, x_float.shape[-1])).reshape(*x_float.shape[:-1], -1)


def lines_of(case: Case, expert: int) -> Array:
    """The lines of the output that an expert computes."""
    return np.flatnonzero(case["ids"] == expert)


def product_of(case: Case, expert: int) -> Case:
    tokens, slots = np.nonzero(case["ids"] == expert)
    x = {role: case[role][tokens, slots % case.sizes["x_rows"]] for role in X_ROLES if role in case}
    return replace(case, op=Matmul(case.op.format), operands={"w": case["w"][expert], **x}, fixed=False)


def products_of(case: Case) -> list[Case]:
    return [product_of(case, expert) for expert in np.unique(case["ids"])]


def scattered(case: Case, outputs: Sequence[Array]) -> Array:
    """The whole output, from those of `products_of`."""
    by_expert = np.concatenate(outputs)
    whole = np.empty_like(by_expert)
    whole[np.argsort(case["ids"], axis=None, kind="stable")] = by_expert
    return whole


@dataclass(frozen=True)
class ByExpert:
    few: Restatement
    many: Restatement
    tokens: int  # an expert that has so many takes the second way

    def __call__(self, case: Case) -> Array:
        return scattered(
            case, [(self.many if product.tokens >= self.tokens else self.few)(product) for product in products_of(case)]
        )


class RoutedArithmetic(Arithmetic):
    """Each expert is judged apart, since a kernel may choose its method by the number of tokens that an expert has."""

    def __init__(self, case: Case, x_format: Format | None) -> None:
        self._case = case
        self._parts = [product.op.arithmetic(product, x_format) for product in products_of(case)]

    def on_a_device(self) -> Arithmetic:
        routed = copy(self)
        routed._parts = [part.on_a_device() for part in self._parts]
        return routed

    def _joined(self, bounds: Sequence[Bound]) -> Bound:
        fields = zip(*((bound.exact, bound.allowed, bound.applies) for bound in bounds), strict=True)
        return Bound(*(scattered(self._case, field) for field in fields))

    @cached_property
    def bounds(self) -> Sequence[Bound]:
        return self._by_way([part.bounds for part in self._parts])

    @property
    def every_bound(self) -> Iterator[Bound]:
        yield from self.bounds
        yield from self._by_way([list(part.every_bound) for part in self._parts])

    def _by_way(self, each: Sequence[Sequence[Bound]]) -> list[Bound]:
        return [self._joined([bounds[way % len(bounds)] for bounds in each]) for way in range(max(map(len, each)))]

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        case, experts = self._case, np.unique(self._case["ids"])
        found = [part.judge(got[lines_of(case, expert)]) for part, expert in zip(self._parts, experts, strict=True)]
        bounds = [judged.bound for judged in found if judged.bound]
        worst = replace(
            min(found, key=lambda judged: WORST_FIRST.index(judged.verdict)),
            undecided=scattered(case, [np.asarray(judged.undecided) for judged in found]),
            bound=self._joined(bounds),
        )
        if worst.bad is None:
            return worst
        pairs = list(zip(found, bounds, strict=True))
        bad = [np.zeros(bound.exact.shape, bool) if judged.bad is None else judged.bad for judged, bound in pairs]
        ideal = [bound.exact.astype(np.float32) if judged.ideal is None else judged.ideal for judged, bound in pairs]
        return replace(worst, bad=scattered(case, bad), ideal=scattered(case, ideal))
