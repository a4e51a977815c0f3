"""One line of a manifest: a function, the op that it computes, and how it is called."""

from dataclasses import dataclass, field
from functools import cached_property

from parity.formats import Format
from parity.ops.base import Case, Number, Op, Operand, Sizes, size_words
from parity.subjects.signature import Call

SPLIT_ROLES = ("ith", "nth", "row_begin", "row_end")
Ties = tuple[tuple[str, int | str], ...]  # of each axis that is not free, its length or the axis that it equals


def tied(op: Op, ties: Ties, sizes: Sizes) -> dict[str, int]:
    """The nearest sizes that go together. With some fixed, the others may have no such values."""
    pinned = {axis: to for axis, to in ties if isinstance(to, int)}

    def follow(sizes: Sizes) -> dict[str, int]:
        held = {**sizes, **pinned}
        return held | {axis: held[to] for axis, to in ties if isinstance(to, str)}

    return follow(op.fitted(follow(sizes)))


def roles_of(op: type[Op]) -> tuple[str, ...]:
    """All that a kernel's arguments may name."""
    passed = [it for it in op.operands if it.passed]
    return (
        *(role for it in passed for role in (it.role, it.by_value) if role),
        *("out", "k", "blocks", *op.axes, *op.sizes, *op.settings, "out_stride", "out_stride_bytes"),
        *(role for role in (*op.forms, *(it.role for it in op.pieces[1:])) if all(role != it.role for it in passed)),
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
    fixed: tuple[tuple[str, int], ...] = ()  # the sizes that it has built in

    @property
    def roles(self) -> frozenset[str]:
        return self.call.roles

    @cached_property
    def told(self) -> frozenset[str]:
        """Its roles, and those that it gets in another form."""
        return self.roles.union(*(meant for role, meant in self.op.forms.items() if role in self.roles))

    @cached_property
    def ties(self) -> Ties:
        untold = {axis: it.otherwise for axis, it in self.op.sizes.items() if it.otherwise and axis not in self.told}
        return tuple((untold | dict(self.fixed)).items())

    def fitted(self, sizes: Sizes) -> Sizes:
        return tied(self.op, self.ties, sizes)

    @property
    def symbols(self) -> list[str]:
        return [call.symbol for call in (self.call, self.scratch, self.pack, self.packed_size) if call]

    @cached_property
    def axes(self) -> frozenset[str]:
        """Those that one call covers. The caller loops over the others."""
        return frozenset(self.op.axes) & (self.roles | {"rows"} if "row_end" in self.roles else self.roles)

    @property
    def splits(self) -> bool:
        return bool(self.roles & {"ith", "row_end"})

    @cached_property
    def _all_roles(self) -> frozenset[str]:
        return self.roles | self.pack.roles if self.pack else self.roles

    @property
    def buffers(self) -> list[str]:
        roles = (*(it.role for it in (*self.op.operands, *self.op.results())), "scratch", "packed")
        return [role for role in roles if role in self._all_roles]

    def has_stride(self, role: str) -> bool:
        return any(f"{role}_stride{unit}" in self._all_roles for unit in ("", "_blocks", "_bytes"))

    def gets_null_for(self, operand: Operand) -> bool:
        return operand.neutral is None or (operand.null if self.takes_null is None else self.takes_null)

    def refusal(self, case: Case) -> str | None:
        """Why it cannot take the case."""
        for axis, most in self.limits:
            if case.sizes.get(axis, 0) > most:
                return f"is meant for {size_words(axis, most)} at most, not {case.sizes[axis]:,}"
        for axis, to in self.ties:
            if case.sizes[axis] != (size := case.sizes[to] if isinstance(to, str) else to):
                return f"takes only {size_words(axis, size)} here, not {case.sizes[axis]:,}"
        for operand in case.op.operands:
            if operand.neutral is not None and operand.role in case and operand.role not in self.told:
                return f"takes no {operand.role}"
        for name, own in case.op.resolve(dict(self.built_in), case.k).items():
            if name not in self.told and own != case.settings[name] and not case.op.settings[name].is_hint:
                return f"has {name} = {own:g} built in, not {case.settings[name]:g}"
        return case.op.refusal(case, self.x)
