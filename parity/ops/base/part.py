"""The parts of an op: separate classes that each say one thing about it, such as how a C kernel takes it.

An op does not know its parts. A part names its op, and is looked up by it:

    class RmsNormInLlama(InLlama, of=RmsNorm):
        nodes = ("RMS_NORM",)

    InLlama.of(op).nodes
"""

from typing import Any, ClassVar, Self

from parity.ops.base.op import Op


class OpPart:
    """Each direct subclass is one kind of part, and holds the defaults for an op that declares none of that kind."""

    _declared: ClassVar[dict[type[Op], Any]]  # the parts of one kind, by the class of their op

    def __init_subclass__(cls, of: type[Op] | None = None) -> None:
        if OpPart in cls.__bases__:
            cls._declared = {Op: cls}
        elif of is not None:
            if of in cls._declared:
                raise TypeError(f"{of.__name__} already has the part {cls._declared[of].__name__}")
            cls._declared[of] = cls

    def __init__(self, op: Op) -> None:
        self.op = op

    @classmethod
    def of(cls, op: Op | type[Op]) -> Self:
        """The op's part of this kind, or else that of its nearest base class. A class stands for its op on F32."""
        if isinstance(op, type):
            op = op()
        for kind in type(op).__mro__:
            if kind in cls._declared:
                break
        part: Self = cls._declared[kind](op)
        return part
