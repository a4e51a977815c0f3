"""What an op declares of each thing that a kernel is passed."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from parity.faults.rewrite import Number
from parity.formats import F32, I32, I64, Format


@dataclass(frozen=True)
class Operand:
    role: str
    axes: tuple[str, ...] = ("rows", "k")  # outermost first
    format: Format | None = F32  # None: the op's own
    optional: bool = False
    neutral: float | None = None  # where a case lacks it, the value that changes no bit of the result
    null: bool = False  # where a case lacks it, a kernel gets NULL unless its manifest line says otherwise
    by_value: str | None = None  # a role that passes one element in place of the pointer
    points_into: str | None = None  # the axis that its values index
    passed: bool = True  # False: a case holds it, but no kernel's arguments name it
    second: bool = False  # it has the op's second format
    overwrites: str | None = None  # of a piece of the output: the operand that holds it if a kernel lacks its role

    def extents(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """The operand's shape for these sizes, in elements."""
        return tuple(sizes[axis] for axis in self.axes)

    @property
    def is_index(self) -> bool:
        return self.format in (I32, I64)


@dataclass(frozen=True)
class Setting:
    default: Number  # what a kernel without that role is taken to use
    usual: tuple[Number, ...] = ()  # what faulty kernels have built in
    tried: tuple[Number, ...] = ()  # in generated cases, besides the default
    names: Mapping[str, int] = field(default_factory=dict)  # the words for its values in a manifest
    meanings: Mapping[Number, str] = field(default_factory=dict)  # what a kernel does that always uses this value
    signed: bool = False  # it may be negative
    on_request: bool = False  # few kernels have it, so a Python callable gets it only by naming it, not in **kwargs
    only_with: tuple[str, ...] = ()  # it changes nothing for a kernel that has none of these roles
    is_hint: bool = False  # it chooses only the float order, so a kernel that lacks the role still takes the case
    is_flag: bool = False  # a manifest may say true or false
    nudge: float = 0  # an audit fits it if set: by this share it moves the output clearly, yet about linearly


@dataclass(frozen=True)
class Size:
    """An axis other than `k` that one call covers whole, so that nobody can loop over it for the kernel."""

    otherwise: int | str | None = None  # for a kernel that lacks the role: its length, or the axis that it equals
    needed: bool = True  # False where a kernel can do without knowing it
    or_else: str | None = None  # its only other length: the axis that it then equals, which `fixed` may name
    shared_by: str | None = None  # the longer axis, several of whose lines use each of its own
