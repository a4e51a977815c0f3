"""The ops of a decoder besides matmul. Manifests, invocation, references and replay all read this table."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from parity.formats import FORMATS

ROPE_MODES = {"normal": 0, "neox": 2}
Number = int | float


@dataclass(frozen=True)
class Operand:
    role: str
    axes: int = 1  # how many of the op's axes it runs along; each call gets its own part of it
    neutral: float | None = None  # makes it optional: the value that changes no bit of the result
    by_value: str | None = None  # a role that passes one element in place of the pointer


@dataclass(frozen=True)
class DecoderOp:
    operands: tuple[Operand, ...]  # x comes first
    axes: tuple[str, ...] = ("rows",)  # size roles, outermost first; the caller loops over those that a kernel lacks
    settings: Mapping[str, Number] = field(default_factory=dict)  # what a kernel without that role is taken to use
    types: tuple[str, ...] = ()  # the choices for the key `type`, where there is one
    updates: str | None = None  # the operand that `out` holds beforehand
    in_place: bool = True  # a kernel may leave out `out`, and overwrite x
    libm: tuple[str, ...] = ()  # what llama.cpp calls for it; expf only for what is left after whole vectors

    @property
    def roles(self) -> tuple[str, ...]:
        passed = (role for it in self.operands for role in (it.role, it.by_value) if role)
        return (*passed, "out", "k", *self.axes, *self.settings)


X, Y = Operand("x"), Operand("y")
INDICES = Operand("indices", by_value="index")
WEIGHT_TYPES = tuple(name for name, fmt in FORMATS.items() if fmt.dot_type)

DECODER_OPS = {
    "get_rows": DecoderOp((Operand("x", axes=0), INDICES), types=WEIGHT_TYPES, in_place=False),
    "set_rows": DecoderOp((X, INDICES), types=("F16", "F32"), updates="cache", in_place=False),
    "add": DecoderOp((X, Y)),
    "mul": DecoderOp((X, Y)),
    "rms_norm": DecoderOp((X, Operand("weight", axes=0, neutral=1)), settings={"eps": 1e-5}),
    "silu": DecoderOp((X,), libm=("expf",)),
    "swiglu": DecoderOp((X, Y), libm=("expf",)),
    "soft_max": DecoderOp((X, Operand("mask", neutral=0)), settings={"scale": 1.0}, libm=("expf",)),
    "rope": DecoderOp(
        (Operand("x", axes=2), Operand("positions", by_value="position"), Operand("factors", axes=0, neutral=1)),
        axes=("tokens", "heads"),
        # dims = 0 stands for the whole head.
        settings={"dims": 0, "mode": 0, "freq_base": 10000.0, "freq_scale": 1.0, "attn_factor": 1.0},
        libm=("sinf", "cosf", "powf"),
    ),
}
FLOAT_ROLES = frozenset(
    role for op in DECODER_OPS.values() for role, value in op.settings.items() if isinstance(value, float)
)
OPERAND_ROLES = frozenset(operand.role for op in DECODER_OPS.values() for operand in op.operands)
