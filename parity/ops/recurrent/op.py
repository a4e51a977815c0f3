"""What the recurrent ops share. Each takes a state and tokens of each sequence, and gives `out` and `new_state`."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from parity.arrays import Array
from parity.formats import I32, Format
from parity.inputs.noise import Noise
from parity.ops.base import (
    Case,
    CaseMaker,
    CSignature,
    Diagnosis,
    Diagnostics,
    Estimate,
    Extremes,
    InLlama,
    Lab,
    Lead,
    Number,
    Op,
    Operand,
    Sizes,
    TracedNode,
)
from parity.ops.base.read_back import IN_ONE_PATH, OF_OUTPUTS
from parity.ops.recurrent.read_back import carrying

IDS = Operand("ids", ("sequences",), I32, optional=True)
LONG_PROMPT = 447  # with a prompt of 70, its leftover tells every usual length of a chunk apart
TOKEN_WORK = 384  # the bound takes a step in Python for each token, which costs as much as so many elements


def state_operand(*axes: str) -> Operand:
    return Operand("state", ("sequences", *axes))


def new_state_of(state: Operand) -> Operand:
    return Operand("new_state", state.axes, overwrites="state")


def with_whole_groups(sizes: Sizes, groups: str) -> Sizes:
    return {**sizes, "heads": -(-sizes["heads"] // sizes[groups]) * sizes[groups]}


def with_snapshots(case: Case, node: TracedNode) -> list[Case]:
    """A node may also give the states after the tokens before the last. Each is that of a case with fewer tokens."""
    snapshots = node.int_param(0)
    node.refuse(snapshots > case.tokens, "with more snapshots than tokens")
    return [case, *(case.take(tokens=slice(-dropped)) for dropped in range(1, snapshots))]


def _slots(case: Case, roles: Collection[str]) -> Array:
    """Each sequence's place in a table of twice as many states. One call on all of them gets them last to first."""
    return np.arange(1, 2 * len(case.x), 2, dtype=np.int32)[:: -1 if "sequences" in roles else 1].copy()


def in_table(case: Case, roles: Collection[str]) -> tuple[Array, Array]:
    """The states among others that are of no sequence, and the ids that find them."""
    if "new_state" in roles and "tokens" not in roles and case.tokens > 1:  # the next call's table is new_state
        slots, table = np.arange(len(case.x), dtype=np.int32), case["state"]
    else:
        slots, table = _slots(case, roles), np.repeat(1 - case["state"], 2, axis=0)
        table[slots] = case["state"]
    # A call on one sequence is handed the table from that sequence's number on.
    return table, slots if "sequences" in roles else slots - np.arange(len(slots), dtype=np.int32)


class Recurrent(Op):
    axes = ("sequences", "tokens")
    out = Operand("out", ("sequences", "results"))

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Estimate:
        raise NotImplementedError

    def work(self, sizes: Sizes) -> int:
        state = math.prod(sizes.get(axis, sizes["k"]) for axis in self.pieces[1].axes)
        return sizes["tokens"] * (state + TOKEN_WORK)


class RecurrentSignature(CSignature, of=Recurrent):
    forms: ClassVar[Mapping[str, tuple[str, ...]]] = {"ids": ()}

    def in_forms(self, case: Case, roles: Collection[str]) -> dict[str, Array | Number]:
        return dict(zip(("state", "ids"), in_table(case, roles), strict=True)) if "ids" in roles else {}

    def gathered(self, case: Case, roles: Collection[str], written: Mapping[str, Array]) -> Mapping[str, Array]:
        if "ids" not in roles or "new_state" in roles:
            return written
        return {**written, "state": written["state"].reshape(2 * len(case.x), -1)[_slots(case, roles)]}


class RecurrentCases(CaseMaker, of=Recurrent):
    pool_lines: ClassVar = {"sequences": 3, "tokens": 5}
    cost = 64

    def drawn(self, noise: Noise, sizes: Sizes, given: Mapping[str, Number]) -> Case:
        """A random case of these sizes, with ordinary values."""
        raise NotImplementedError

    def with_hazards(self, case: Case, noise: Noise) -> Case:
        return case

    def named(self, noise: Noise, name: str, shape: tuple[int, ...], **given: Number) -> Case:
        """A fixed case, with its sizes in the order of `largest`."""
        return replace(self.drawn(noise, dict(zip(self.largest, shape, strict=True)), given), name=name)

    def random(self, noise: Noise, sizes: Sizes) -> Case:
        return self.drawn(noise, sizes, {})

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        case = self.drawn(noise, sizes, given)
        case["state"][1::3] = 0  # as at the start of a prompt
        case = self.with_hazards(case, noise) if noise.integers(0, 1, 1)[0] else case
        added = (operand for operand in self.op.operands if operand.role in optional)
        return case.having(**{operand.role: noise.floats(*operand.extents(case.sizes)) for operand in added})

    def k_step(self, case: Case, x_format: Format | None) -> int:
        return case.k

    def probes(self, case: Case) -> Iterator[dict[str, slice] | Case]:
        yield {"sequences": slice(-1, None)}


class RecurrentInLlama(InLlama, of=Recurrent):
    def node_outputs(self, cases: Sequence[Case], values: Array) -> list[Array]:
        """ggml writes the outputs of all the tokens, and then the state of each case."""
        shape = self.op.pieces[0].extents(cases[0].sizes)
        outputs, states = np.split(values.ravel(), [math.prod(shape)])
        return [
            case.joined([outputs.reshape(shape)[:, : case.tokens], state])
            for case, state in zip(cases, np.split(states, len(cases)), strict=True)
        ]

    def node_data(self, cases: Sequence[Case], outputs: Sequence[Array]) -> Array:
        pieces = [case.split(output) for case, output in zip(cases, outputs, strict=True)]
        return np.concatenate([pieces[0][0].ravel(), *(state.ravel() for _, state in pieces)])

    def libm_of(self, case: Case) -> tuple[str, ...]:
        return self.libm


class RecurrentExtremes(Extremes, of=Recurrent):
    def leads(self, roles: Collection[str]) -> Iterator[Lead]:
        """A server's table of states is what grows to gigabytes."""
        if "ids" in roles:
            yield Lead("sequences", ("state",), "ids")
        elif "window" not in roles:
            yield self.lead_on("sequences")


def _carrying(lab: Lab) -> Diagnosis | None:
    return carrying(lab, RecurrentDiagnostics.of(lab.op).simpler_cases)


class RecurrentDiagnostics(Diagnostics, of=Recurrent):
    read_backs: ClassVar = {**IN_ONE_PATH, **OF_OUTPUTS, "how it carries the state": _carrying}

    def simpler_cases(self, case: Case) -> dict[str, Case]:
        """The case with each of the op's steps made harmless, by the words for that."""
        return {}

    def only_decaying(self, case: Case) -> Case | None:
        """The case changed so that nothing is added to the state, or None if the op has no such form."""
        return None

    def slowly_decaying(self, case: Case) -> Case | None:
        """The case changed so that no product of decays is near float32's limits, or None if the op has no such
        form."""
        return None
