"""argsort and top_k: the places of a row's values, by size. Equal values may come in any order."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from parity.arrays import Array, Floats, bits, first_place, unwritten
from parity.formats import BF16, I32, Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.numeric.precision import rounded_to
from parity.ops.base import (
    SOUND,
    Arithmetic,
    Case,
    CaseMaker,
    CSignature,
    Diagnosis,
    Diagnostics,
    InLlama,
    Lab,
    Number,
    Pool,
    Sizes,
    Soundness,
    TracedNode,
    fitting,
    written_out,
)
from parity.ops.base.floats import EDGES, LENGTHS
from parity.ops.base.op import Op
from parity.ops.base.pool import Folded
from parity.ops.base.roles import Operand, Setting
from parity.ops.base.witnesses import runs_of

ASCENDING, DESCENDING = 0, 1
# What faulty kernels compare in place of the values. The finest come first, since a coarser one allows their outputs.
KEYS: dict[Diagnosis, Callable[[Floats], Array]] = {
    Diagnosis(
        "wrong-formula", "compares the floats' bits as signed integers, which reverses the negative ones"
    ): lambda x: x.view(np.int32),
    Diagnosis(
        "wrong-formula", "compares the floats' bits as unsigned integers, which puts the negative ones on top"
    ): bits,
    Diagnosis("wrong-formula", "compares magnitudes"): np.abs,
    Diagnosis("half-precision", "compares in half precision"): lambda x: x.astype(np.float16),
    Diagnosis("half-precision", "compares in BF16"): lambda x: rounded_to(BF16, x),
    Diagnosis("wrong-formula", "compares the values cut to integers"): np.trunc,
}


@dataclass(frozen=True)
class _Order(Arithmetic):
    keys: Array  # [rows, k], to be taken from the least
    count: int
    is_ordered: bool  # otherwise only the set of places matters

    @cached_property
    def value(self) -> Array:
        return np.argsort(self.keys, axis=1, kind="stable")[:, : self.count].astype(np.int32)

    def faults(self, got: Array) -> Array:
        places = got.clip(0, self.keys.shape[1] - 1)
        by_place, repeated = np.argsort(got, axis=1, kind="stable"), np.zeros(got.shape, bool)
        np.put_along_axis(repeated, by_place[:, 1:], np.diff(np.take_along_axis(got, by_place, 1)) == 0, 1)
        taken, wanted = (np.take_along_axis(self.keys, indices, 1) for indices in (places, self.value))
        if self.is_ordered:
            misplaced = taken != wanted
        else:  # a value that equals the last one wanted is too many only if a better one is left out for it
            last = wanted[:, -1:]
            is_spare = (taken == last).cumsum(axis=1) > (wanted == last).sum(axis=1, keepdims=True)
            misplaced = (taken > last) | ((taken == last) & is_spare)
        has_an_order = ~np.isnan(self.keys).any(axis=1, keepdims=True)
        return np.asarray((places != got) | repeated | (misplaced & has_an_order))

    def canonical(self, got: Array) -> Array:
        return np.where(self.faults(got).any(axis=1, keepdims=True), got, self.value)

    def judge(self, got: Array, want: Array | None = None) -> Soundness:
        if not (bad := self.faults(got)).any():
            return SOUND
        ideal = self.value.copy()
        for row in () if self.is_ordered else np.flatnonzero(bad.any(axis=1)):
            # Beside each wrong place goes one that is missing.
            ideal[row, bad[row]] = self.value[row][~np.isin(self.value[row], got[row][~bad[row]])][: bad[row].sum()]
        return Soundness("wrong", bad=bad, ideal=ideal)


class _PoolWithTies(Pool):
    def unlike(self, output: Array, small_output: Array | None = None) -> Iterator[Folded]:
        """Copies of a row that settle its ties differently are alike."""
        if small_output is not None and np.array_equal(output, self.expand(small_output)):
            return iter(())
        own = None if small_output is None else self.small.canonical(small_output)
        return super().unlike(written_out(self.case).canonical(output), own)


def _runs(lab: Lab) -> list[tuple[Case, Array]]:
    """The lab's cases, each with its output as the kernel gave it and not in canonical form."""
    return [(case, lab.output(case)) for case, _ in runs_of(lab)]


def _tells_apart(lab: Lab, key: Callable[[Floats], Array]) -> bool:
    """A coarse key allows almost any output. So the kernel must also be blind to what the key cannot see."""
    case = lab.case
    for spread in (2.0**-1, 2.0**-9, 2.0**-12):
        if key(np.array([1 + spread], np.float32)) == key(np.ones(1, np.float32)):
            rows = [1 + np.abs(lab.noise.floats(*case.x.shape)) * np.float32(spread) for _ in range(8)]
            return len({lab.output(case.having(x=values)).tobytes() for values in rows}) > 1
    return False


def _other_keys(lab: Lab) -> Diagnosis | None:
    runs = _runs(lab)
    for found, key in KEYS.items():
        fits = all(lab.explains(case.having(x=key(case.x).astype(np.float64)), got) for case, got in runs)
        if fits and not _tells_apart(lab, key):
            return found
    if lab.op.out.axes[-1] == "k" and all(lab.explains(case, got.argsort().astype(np.int32)) for case, got in runs):
        return Diagnosis("wrong-formula", "gives each element's rank, not the element of each rank")
    return None


def _other_values(lab: Lab) -> Diagnosis | None:
    """Whether the same order is found once the values are made plainer."""
    case, x = lab.case, lab.case.x
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape).astype(np.float32)
    apart = np.sign(x) * np.where(x < 0, ranks.max() + 1 - ranks, ranks + 1)  # with the signs that they had
    row, column = first_place(lab.bad)
    place = lab.got[row, column]
    fate = f"it gives place {place}" + (" twice" if (lab.got[row] == place).sum() > 1 and 0 <= place < case.k else "")
    fate = "a place is not written" if unwritten(lab.got)[row, column] else fate
    distinct = x.argsort(axis=1, kind="stable").argsort(axis=1).astype(np.float32)
    for kind, plainer in (
        ("infinite or huge values", x.clip(-1e30, 1e30)),
        ("values that lie close together", apart),
        ("values that are not above 0", ranks + 1 if x.min() <= 0 else x),
        ("equal values", distinct + 1),
    ):
        if lab.is_right(case.having(x=plainer)):
            return Diagnosis("value-dependent", f"is right without {kind}; with them, {fate}")
    return None


class Sort(Op):
    out = Operand("out", format=I32)

    def order(self, case: Case) -> _Order:
        raise NotImplementedError

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return self.order(case)

    def canonical(self, case: Case, output: Array) -> Array:
        """Every right answer to a row becomes the one that a stable sort gives."""
        return self.order(case).canonical(output)


class SortSignature(CSignature, of=Sort):
    without_out = None


class SortCases(CaseMaker, of=Sort):
    cost = 64

    def rows_to_sort(self, noise: Noise) -> Iterator[tuple[str, Floats]]:
        yield "real", real_activations(1, 128)
        yield from ((f"length-{k}", noise.floats(3, k) * 8) for k in LENGTHS)
        yield "negative", -np.abs(noise.floats(2, 16)) - 1
        yield "ties", noise.integers(-1, 1, 2, 40).astype(np.float32)
        yield "close", 1 + noise.floats(2, 24).argsort(kind="stable").astype(np.float32) * np.float32(2.0**-23)
        # As a router leaves them when it has chosen among groups of experts.
        yield "masked", np.where(np.arange(32) // 4 == [[1], [7]], noise.floats(2, 32), np.float32(-np.inf))
        # A kernel that flushes subnormals, as a GPU may, takes them to equal zero.
        yield "edges", EDGES[~np.isnan(EDGES) & ((EDGES == 0) | (np.abs(EDGES) >= 2.0**-126))][None]

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        x = super().pool(noise, sizes, optional, given).x
        x[0], x[1], x[3] = np.sort(x[0]) - 2, np.sort(x[1])[::-1], np.where(x[3] == 0, x[2], -np.inf)
        return self.op.case("", x=x)

    def enlarge(self, small: Case, sizes: Mapping[str, int], turn: int) -> Pool:
        pool = super().enlarge(small, sizes, turn)
        return _PoolWithTies(pool.small, pool.case, pool.lines)


class SortDiagnostics(Diagnostics, of=Sort):
    experiments: ClassVar = {
        "its settings": fitting.other_inputs,
        "what it compares": _other_keys,
        "equal, negative and infinite values": _other_values,
        "unwritten output": fitting.not_written,
    }


class Argsort(Sort):
    name = "argsort"
    settings: ClassVar = {
        "order": Setting(
            DESCENDING,
            usual=(ASCENDING, DESCENDING),
            tried=(ASCENDING,),
            names={"ascending": ASCENDING, "descending": DESCENDING},
            meanings={ASCENDING: "sorts in ascending order", DESCENDING: "sorts in descending order"},
        )
    }

    def order(self, case: Case) -> _Order:
        return _Order(-case.x if case.settings["order"] == DESCENDING else case.x, case.k, is_ordered=True)


class ArgsortCases(SortCases, of=Argsort):
    largest: ClassVar = {"rows": 16_384, "k": 4096}  # a router may well sort in quadratic time
    model_shapes = ((1, 128), (512, 128), (4096, 32), (512, 256), (67, 512))

    def cases(self, noise: Noise) -> Iterator[Case]:
        for name, x in self.rows_to_sort(noise):
            for word, order in self.op.settings["order"].names.items():
                yield replace(self.op.case(f"{name}-{word}", {"order": order}, x=x), probed=name == "length-37")


class ArgsortInLlama(InLlama, of=Argsort):
    nodes = ("ARGSORT",)

    def of_node(self, node: TracedNode) -> list[Case]:
        return [node.by_rows(self.op, {"order": node.int_param(0)}, x=node.numbers(0))]


class TopK(Sort):
    """The places of the `top` largest. As in llama.cpp, they may come in any order."""

    name = "top_k"
    out = Operand("out", ("rows", "places"), I32)
    settings: ClassVar = {"top": Setting(1)}

    def implied_sizes(self, case: Case) -> dict[str, int]:
        return {"places": int(case.settings["top"])}

    def is_valid(self, case: Case) -> bool:
        return 1 <= case.settings["top"] <= case.k

    def order(self, case: Case) -> _Order:
        return _Order(-case.x, int(case.settings["top"]), is_ordered=False)


class TopKCases(SortCases, of=TopK):
    largest: ClassVar = {"rows": 16_384, "k": 262_144}
    model_shapes = ((1, 128), (512, 128), (512, 256), (67, 512), (1, 151_936))  # experts, and a vocabulary

    def cases(self, noise: Noise) -> Iterator[Case]:
        for name, x in self.rows_to_sort(noise):
            tops = {"real": (1, 2, 4, 6, 8, 10, 40), "length-3": (1, 3), "length-7": (2, 7)}.get(name, (1, 2, 8))
            for top in (top for top in tops if top <= x.shape[1]):
                yield replace(self.op.case(f"{name}-top-{top}", {"top": top}, x=x), probed=name == "length-37")

    def tried_settings(self, k: int) -> dict[str, Sequence[Number]]:
        return {"top": [top for top in (1, 2, 3, 4, 8, 10, 40, min(k, 65)) if top <= k]}


class TopKInLlama(InLlama, of=TopK):
    nodes = ("TOP_K",)

    def of_node(self, node: TracedNode) -> list[Case]:
        return [node.by_rows(self.op, {"top": node.shape[-1]}, x=node.numbers(0))]
