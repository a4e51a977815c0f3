"""One line of a manifest: a function, the op that it computes, and how it is called."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from parity.formats import Format
from parity.ops.base import Case, CaseMaker, CSignature, Number, Op, Operand, Sizes, size_words
from parity.subjects.narrow import PRECISIONS, Types
from parity.subjects.signature import Call, largest_of
from parity.subjects.storage import LEAST_GAP, Spacing, Storage, buffers_of, spacings_of

SPLIT_ROLES = ("ith", "nth", "row_begin", "row_end")
MOST_ROUNDED_STATES = 8  # a narrow state is rounded after each call, which the op's bound does not know of
Ties = tuple[tuple[str, int | str], ...]  # of each axis that is not free, its length or the axis that it equals


def tied(op: Op, ties: Ties, sizes: Sizes) -> dict[str, int]:
    """The nearest sizes that go together. With some fixed, the others may have no such values."""
    pinned = {axis: to for axis, to in ties if isinstance(to, int)}

    def follow(sizes: Sizes) -> dict[str, int]:
        held = {**sizes, **pinned}
        return held | {axis: held[to] for axis, to in ties if isinstance(to, str)}

    return follow(CaseMaker.of(op).fitted(follow(sizes)))


def roles_of(op: type[Op]) -> tuple[str, ...]:
    """All that a kernel's arguments may name, but for the strides and capacities that name their axis."""
    passed = [it for it in op.operands if it.passed]
    return (
        *(role for it in passed for role in (it.role, it.by_value) if role),
        *("out", "k", "blocks", *op.axes, *op.sizes, *op.settings, "out_stride", "out_stride_bytes"),
        *(
            role
            for role in (*CSignature.of(op).forms, *(it.role for it in op.pieces[1:]))
            if all(role != it.role for it in passed)
        ),
        *(f"{it.role}_stride{unit}" for it in passed if len(it.axes) > 1 for unit in ("", "_blocks")),
        *(SPLIT_ROLES if "rows" in op.axes else SPLIT_ROLES[:2]),
        *("scratch", "scratch_size"),
    )


@dataclass(frozen=True)
class Kernel:
    name: str  # the symbol, unless `symbol` gives that; it may be a glob
    op: Op
    x: Format | None = None  # how it takes x, where the op leaves a choice
    call: Call = field(default=Call("", ()))
    against: tuple[str, ...] = ()
    returns: str = "f"
    scratch: Call | None = None
    pack: Call | None = None
    packed_size: Call | None = None
    scalar_in: tuple[str, ...] = ()
    takes_null: bool | None = None  # for an absent operand, in place of neutral values; None leaves it to the op
    built_in: tuple[tuple[str, Number], ...] = ()  # the settings that the manifest states
    limits: tuple[tuple[str, int], ...] = ()  # the largest sizes that it is meant for
    fixed: Ties = ()  # the sizes that it has built in
    in_stretches: bool = False  # a row that is longer than its fixed K takes several calls
    orders: tuple[tuple[str, tuple[str, ...]], ...] = ()  # the buffers whose axes lie in another order than the op's
    types: Types = ()  # and those whose values have another type
    in_c: bool = True  # otherwise it is a Python function or a graph, which gets whole arrays
    on_device: bool = False  # it may sum in F16 and flush subnormals

    @property
    def roles(self) -> frozenset[str]:
        return self.call.roles

    @cached_property
    def told(self) -> frozenset[str]:
        """Its roles, and those that it gets in another form, unless it has them built in."""
        in_forms = {it for role, meant in CSignature.of(self.op).forms.items() if role in self.roles for it in meant}
        return self.roles | (in_forms - dict(self.built_in).keys())

    @cached_property
    def knows(self) -> frozenset[str]:
        """What a form need not express: its roles, its built-in settings, and the axes that one call covers."""
        return self.roles.union(dict(self.built_in), self.axes if self.in_c else self.op.axes)

    @property
    def is_plain(self) -> bool:
        """It takes any size, and its buffers as the op declares them, in no struct."""
        return not (self.fixed or self.orders or self.types) and self.call.leaves == list(self.call.parameters)

    @cached_property
    def ties(self) -> Ties:
        untold = {axis: it.otherwise for axis, it in self.op.sizes.items() if it.otherwise and axis not in self.told}
        return tuple((axis, to) for axis, to in (untold | dict(self.fixed)).items() if axis not in self._tiles)

    @cached_property
    def _tiles(self) -> dict[str, int]:
        """The fixed sizes that a larger case can be cut into."""
        cut = {*self.op.axes, *["k"] * self.in_stretches} - self.op.sizes.keys()
        # Lines that only fill the last tile would change a state, and a form may count them.
        is_apart = not (self.op.pieces or self.roles & CSignature.of(self.op).forms.keys())
        tiles = {axis: size for axis, size in self.fixed if axis in cut and isinstance(size, int)}
        return {axis: size for axis, size in tiles.items() if is_apart or size == 1}

    @cached_property
    def steps(self) -> dict[str, int]:
        """Of each axis that the caller loops over, how much one call covers."""
        stepped, tiles = (*self.op.axes, *["k"] * self.in_stretches), self._tiles
        return {axis: tiles.get(axis, 1) for axis in stepped if axis in tiles or axis not in self.axes}

    @property
    def sums_stretches(self) -> bool:
        return self.in_stretches and CSignature.of(self.op).along_k == "summed"

    def adds_up(self, case: Case) -> bool:
        """Whether the caller sums several calls' results, so that the float order is not the kernel's alone."""
        return self.sums_stretches and case.k > self.steps["k"]

    def fitted(self, sizes: Sizes) -> Sizes:
        return tied(self.op, self.ties, sizes)

    @property
    def symbols(self) -> list[str]:
        return [call.symbol for call in (self.call, self.scratch, self.pack, self.packed_size) if call]

    @cached_property
    def axes(self) -> frozenset[str]:
        """Those of which one call covers more than a line."""
        known = self.roles | {"rows"} if "row_end" in self.roles else self.roles
        fixed = dict(self.fixed)
        return frozenset(axis for axis in self.op.axes if (fixed[axis] != 1 if axis in fixed else axis in known))

    @property
    def splits(self) -> bool:
        return bool(self.roles & {"ith", "row_end"})

    @cached_property
    def _all_roles(self) -> frozenset[str]:
        return self.roles | self.pack.roles if self.pack else self.roles

    @property
    def buffers(self) -> list[str]:
        roles = (*(it.role for it in (*self.op.operands, *self.op.results())), "scratch", "packed")
        return [role for role in dict.fromkeys(roles) if role in self._all_roles]

    @cached_property
    def holders(self) -> list[str]:
        """The buffer that ends up with each result."""
        if self.op.pieces:
            return [it.role if it.role in self.roles else str(it.overwrites) for it in self.op.pieces]
        return ["out" if "out" in self.roles or CSignature.of(self.op).without_out != "overwrites x" else "x"]

    @cached_property
    def spacings(self) -> dict[str, Spacing]:
        """Its strides and capacities."""
        return {role: it for role, it in spacings_of(type(self.op)).items() if role in self._all_roles}

    @cached_property
    def shared(self) -> list[tuple[str, ...]]:
        """Those of them that one argument stands for."""
        leaves = (it for call in (self.call, self.pack) if call for it in call.leaves)
        return [(str(it.value), *it.also) for it in leaves if it.also]

    @cached_property
    def storages(self) -> dict[str, Storage]:
        found, orders, types = {}, dict(self.orders), dict(self.types)
        for place, (role, operand) in enumerate(buffers_of(type(self.op)).items()):
            axes, fmt = operand.axes, types.get(role) or self.op.format_of(operand, self.x)
            order = tuple(map(axes.index, orders[role]) if role in orders else range(len(axes)))
            spacings = {name: it for name, it in self.spacings.items() if it.buffer == role}
            # Unequal gaps show a kernel that steps through one buffer by another's stride.
            gap = LEAST_GAP + place * any(it.axis for it in spacings.values())
            found[role] = Storage(axes, fmt, order, spacings, self.steps, gap)
        return found

    def has_stride(self, role: str) -> bool:
        return any(it.buffer == role for it in self.spacings.values())

    @cached_property
    def narrow_integers(self) -> list[tuple[str, str]]:
        narrow = (it for it in self.call.leaves if it.width in ("bool", "i8", "u8", "i16", "u16"))
        return [(it.value, it.width) for it in narrow if isinstance(it.value, str)]

    def gets_null_for(self, operand: Operand) -> bool:
        return operand.neutral is None or (operand.null if self.takes_null is None else self.takes_null)

    @cached_property
    def carried(self) -> list[tuple[Operand, str]]:
        """Each state that goes from one call to the next, with the axis along which it does."""
        states = (it for it in self.op.pieces if it.overwrites and self.in_c)
        return [(it, axis) for it in states for axis in self.steps if axis not in it.axes]

    def _most_calls(self, state: Operand) -> float:
        """That one state may go through."""
        old = self.storages[str(state.overwrites)]
        new = self.storages[state.role] if state.role in self.roles else old
        if (old.format, old.order) != (new.format, new.order) or (old is not new and (old.spacings or new.spacings)):
            return 1
        return MOST_ROUNDED_STATES if new.format in PRECISIONS else math.inf

    def size_refusal(self, case: Case) -> str | None:
        """Why it cannot even be called on the case."""
        for axis, to in self.ties:
            if case.sizes[axis] != (size := case.sizes[to] if isinstance(to, str) else to):
                return f"takes only {size_words(axis, size)} here, not {case.sizes[axis]:,}"
        if self.in_stretches and case.k % self.steps["k"]:
            return f"takes {self.steps['k']} elements a call, which do not fill a row of {case.k:,}"
        for state, axis in self.carried:
            if case.sizes[axis] > self._most_calls(state):
                return f"cannot carry its {state.overwrites} over {size_words(axis, case.sizes[axis])}"
        return None

    def refusal(self, case: Case) -> str | None:
        """Why it cannot take the case."""
        if why := self.size_refusal(case):
            return why
        for role, width in self.narrow_integers:
            if case.settings.get(role, 0) > largest_of(width):
                return f"takes {role} as {width}, which cannot hold {case.settings[role]}"
        for axis, most in self.limits:
            if case.sizes.get(axis, 0) > most:
                return f"is meant for {size_words(axis, most)} at most, not {case.sizes[axis]:,}"
        for operand in case.op.operands:
            if operand.neutral is not None and operand.role in case and operand.role not in self.told:
                return f"takes no {operand.role}"
        for name, own in case.op.resolve(dict(self.built_in), case.k).items():
            if name not in self.told and own != case.settings[name] and not case.op.settings[name].is_hint:
                return f"has {name} = {own:g} built in, not {case.settings[name]:g}"
        c_signature = CSignature.of(case.op)
        return c_signature.refusal(case, self.x) or c_signature.role_refusal(case, self.roles)
