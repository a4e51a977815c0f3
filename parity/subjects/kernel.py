"""One line of a manifest: a function, the op that it computes, and how it is called."""

from dataclasses import dataclass, field
from functools import cached_property

from parity.formats import Format
from parity.ops.base import Case, CaseMaker, CSignature, Number, Op, Operand, Sizes
from parity.subjects.narrow import Types
from parity.subjects.signature import Call
from parity.subjects.storage import LEAST_GAP, Spacing, Storage, buffers_of, spacings_of

SPLIT_ROLES = ("ith", "nth", "row_begin", "row_end")
Ties = tuple[tuple[str, int | str], ...]  # of each axis that is not free, its length or the axis that it equals


def tied(op: Op, ties: Ties, sizes: Sizes) -> dict[str, int]:
    """The sizes nearest to `sizes` that suit both the op and a kernel's `ties`. Where no sizes suit both, the ties
    win."""
    pinned = {axis: to for axis, to in ties if isinstance(to, int)}

    def follow(sizes: Sizes) -> dict[str, int]:
        held = {**sizes, **pinned}
        return held | {axis: held[to] for axis, to in ties if isinstance(to, str)}

    return follow(CaseMaker.of(op).fitted(follow(sizes)))


def roles_of(op: type[Op]) -> tuple[str, ...]:
    """All that a kernel's arguments may name, but for the strides and capacities that name their axis."""
    passed = [operand for operand in op.operands if operand.passed]
    return (
        *(role for operand in passed for role in (operand.role, operand.by_value) if role),
        *("out", "k", "blocks", *op.axes, *op.sizes, *op.settings, "out_stride", "out_stride_bytes"),
        *(
            role
            for role in (*CSignature.of(op).forms, *(piece.role for piece in op.pieces[1:]))
            if all(role != operand.role for operand in passed)
        ),
        *(f"{operand.role}_stride{unit}" for operand in passed if len(operand.axes) > 1 for unit in ("", "_blocks")),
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
        """The roles whose values reach the kernel through its arguments, directly or inside a form.

        A form is one argument that stands for several roles, as `sections` does for the lengths of RoPE's sections. A
        setting that is built in does not count as passed by a form.
        """
        forms = CSignature.of(self.op).forms
        in_forms = {name for role, meant in forms.items() if role in self.roles for name in meant}
        return self.roles | (in_forms - dict(self.built_in).keys())

    @cached_property
    def knows(self) -> frozenset[str]:
        """The roles that the kernel has without the help of a form: its own arguments, its built-in settings, and the
        axes that one call covers."""
        return self.roles.union(dict(self.built_in), self.axes if self.in_c else self.op.axes)

    @cached_property
    def ties(self) -> Ties:
        """The sizes that a case must have: those built in, and the defaults of those that the kernel is not told."""
        sizes = self.op.sizes.items()
        untold = {axis: size.otherwise for axis, size in sizes if size.otherwise and axis not in self.told}
        return tuple((axis, to) for axis, to in (untold | dict(self.fixed)).items() if axis not in _tiles(self))

    @cached_property
    def steps(self) -> dict[str, int]:
        """For each axis that the caller loops over, how many lines one call covers."""
        tiles = _tiles(self)
        return {axis: tiles.get(axis, 1) for axis in _loop_axes(self) if axis in tiles or axis not in self.axes}

    def adds_up(self, case: Case) -> bool:
        """Whether the caller sums several calls' results, so that the float order is not the kernel's alone."""
        return sums_stretches(self) and case.k > self.steps["k"]

    def fitted(self, sizes: Sizes) -> Sizes:
        return tied(self.op, self.ties, sizes)

    @property
    def symbols(self) -> list[str]:
        return [call.symbol for call in (self.call, self.scratch, self.pack, self.packed_size) if call]

    @cached_property
    def axes(self) -> frozenset[str]:
        """The axes of which one call covers more than a line."""
        known = self.roles | {"rows"} if "row_end" in self.roles else self.roles
        fixed = dict(self.fixed)
        return frozenset(axis for axis in self.op.axes if (fixed[axis] != 1 if axis in fixed else axis in known))

    @property
    def splits(self) -> bool:
        """Whether the kernel can do a part of the work, as one of several threads."""
        return bool(self.roles & {"ith", "row_end"})

    @cached_property
    def buffers(self) -> "KernelBuffers":
        return KernelBuffers(self)


def _loop_axes(kernel: Kernel) -> tuple[str, ...]:
    """The axes over which a caller could loop."""
    return (*kernel.op.axes, "k") if kernel.in_stretches else tuple(kernel.op.axes)


def _tiles(kernel: Kernel) -> dict[str, int]:
    """The fixed sizes that a larger case can be cut into."""
    cut = set(_loop_axes(kernel)) - kernel.op.sizes.keys()
    # Lines that only fill the last tile would change a state, and a form may count them.
    is_apart = not (kernel.op.pieces or kernel.roles & CSignature.of(kernel.op).forms.keys())
    tiles = {axis: size for axis, size in kernel.fixed if axis in cut and isinstance(size, int)}
    return {axis: size for axis, size in tiles.items() if is_apart or size == 1}


def sums_stretches(kernel: Kernel) -> bool:
    """Whether a long row takes several calls, whose results the caller adds."""
    return kernel.in_stretches and CSignature.of(kernel.op).along_k == "summed"


class KernelBuffers:
    """The buffers that a kernel is passed, and how each lies in memory."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._op = kernel, kernel.op
        self._passed = kernel.roles | kernel.pack.roles if kernel.pack else kernel.roles

    @property
    def roles(self) -> list[str]:
        """The buffers that the kernel or its packing function takes: operands, then results, then workspaces."""
        roles = (*(operand.role for operand in (*self._op.operands, *self._op.results())), "scratch", "packed")
        return [role for role in dict.fromkeys(roles) if role in self._passed]

    @cached_property
    def holders(self) -> list[str]:
        """For each of the op's results, the buffer that holds it after the call."""
        roles = self._kernel.roles
        if self._op.pieces:
            return [piece.role if piece.role in roles else str(piece.overwrites) for piece in self._op.pieces]
        return ["out" if "out" in roles or CSignature.of(self._op).without_out != "overwrites x" else "x"]

    @cached_property
    def spacings(self) -> dict[str, Spacing]:
        """The strides and capacities that the kernel takes, by role."""
        return {role: spacing for role, spacing in spacings_of(type(self._op)).items() if role in self._passed}

    @cached_property
    def shared_spacings(self) -> list[tuple[str, ...]]:
        """Each group of strides or capacities that one argument stands for."""
        leaves = (leaf for call in (self._kernel.call, self._kernel.pack) if call for leaf in call.leaves)
        return [(str(leaf.value), *leaf.also) for leaf in leaves if leaf.also]

    @cached_property
    def storages(self) -> dict[str, Storage]:
        """The type, the order of the axes and the strides of every buffer that the op has, by role."""
        kernel, found = self._kernel, {}
        orders, types = dict(kernel.orders), dict(kernel.types)
        for place, (role, operand) in enumerate(buffers_of(type(self._op)).items()):
            axes, fmt = operand.axes, types.get(role) or self._op.format_of(operand, kernel.x)
            order = tuple(map(axes.index, orders[role]) if role in orders else range(len(axes)))
            spacings = {name: spacing for name, spacing in self.spacings.items() if spacing.buffer == role}
            gap = LEAST_GAP
            if any(spacing.axis for spacing in spacings.values()):
                gap += place  # unequal gaps show a kernel that steps through one buffer by another's stride
            found[role] = Storage(axes, fmt, order, spacings, kernel.steps, gap)
        return found

    def has_stride(self, role: str) -> bool:
        return any(spacing.buffer == role for spacing in self.spacings.values())

    def gets_null_for(self, operand: Operand) -> bool:
        """Whether the kernel gets NULL where a case lacks this operand, and not values that change nothing."""
        if operand.neutral is None:
            return True
        return operand.null if self._kernel.takes_null is None else self._kernel.takes_null

    @cached_property
    def carried(self) -> list[tuple[Operand, str]]:
        """Each state that goes from one call to the next, with the axis along which it does."""
        states = (piece for piece in self._op.pieces if piece.overwrites and self._kernel.in_c)
        return [(state, axis) for state in states for axis in self._kernel.steps if axis not in state.axes]


def form_of(kernel: Kernel, setting: str) -> str | None:
    """The argument that carries a setting which has none of its own, as a mask does a window."""
    forms = CSignature.of(kernel.op).forms
    carriers = (role for role, meant in forms.items() if role in kernel.roles and setting in meant)
    return None if setting in kernel.knows else next(carriers, None)
