"""One line of a manifest: a function, the op that it computes, and how it is called."""

from dataclasses import dataclass, field
from functools import cached_property

from parity.formats import Format
from parity.ops.base import Case, Number, Op, Operand, size_words
from parity.subjects.signature import Call

SPLIT_ROLES = ("ith", "nth", "row_begin", "row_end")


def roles_of(op: type[Op]) -> tuple[str, ...]:
    """All that a kernel's arguments may name."""
    passed = [it for it in op.operands if it.passed]
    return (
        *(role for it in passed for role in (it.role, it.by_value) if role),
        *("out", "k", "blocks", *op.axes, *op.settings, "out_stride", "out_stride_bytes"),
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

    @property
    def roles(self) -> frozenset[str]:
        return self.call.roles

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
        roles = (*(it.role for it in self.op.operands), "out", "scratch", "packed")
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
        for operand in case.op.operands:
            if operand.neutral is not None and operand.role in case and operand.role not in self.roles:
                return f"takes no {operand.role}"
        for name, own in case.op.resolve(dict(self.built_in), case.k).items():
            if name not in self.roles and own != case.settings[name]:
                return f"has {name} = {own:g} built in, not {case.settings[name]:g}"
        return case.op.refusal(case, self.x)
