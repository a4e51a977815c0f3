"""One input to an op of decoder_ops.py."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from parity.arrays import Array
from parity.inputs.case import PART, Case
from parity.inputs.decoder_ops import DECODER_OPS, DecoderOp, Number

WIDEST_VECTOR = 16


@dataclass(frozen=True, eq=False)
class DecoderCase(Case):
    """
    get_rows   x [table rows, bytes], indices int32 [rows]                           ->  float32 [rows, k]
    set_rows   x [rows, k], indices int64 [rows], cache [cache rows, k]              ->  the cache afterwards
    rope       x [tokens, heads, k], positions int32 [tokens], factors [dims / 2]    ->  float32 [tokens * heads, k]
    others     x, y and mask [rows, k], weight [k]                                   ->  float32 [rows, k]
    """

    others: Mapping[str, Array] = field(default_factory=dict)  # the operands after x, by role
    given: Mapping[str, Number] = field(default_factory=dict)  # the settings that are not the op's defaults

    @property
    def spec(self) -> DecoderOp:
        return DECODER_OPS[self.op.section]

    @property
    def operands(self) -> dict[str, Array]:
        return {"x": self.x, **self.others}

    @cached_property
    def settings(self) -> dict[str, Number]:
        return self.resolve(self.given)

    def resolve(self, given: Mapping[str, Number]) -> dict[str, Number]:
        """Every setting, as a kernel receives it."""
        settings = {**self.spec.settings, **given}
        if settings.get("dims") == 0:
            settings["dims"] = self.k
        return {key: type(self.spec.settings[key])(np.float32(value)) for key, value in settings.items()}

    @property
    def keywords(self) -> dict[str, Any]:
        return {**{role: array.copy() for role, array in self.others.items()}, **self.settings}

    @property
    def extents(self) -> tuple[int, ...]:
        """The length of each of the op's axes."""
        return self.others.get("indices", self.x).shape[: len(self.spec.axes)]

    @property
    def rows(self) -> int:
        return math.prod(self.extents)

    @property
    def k(self) -> int:
        return self.op.format.row_length(self.x) if self.x.dtype == np.uint8 else int(self.x.shape[-1])

    @property
    def out_shape(self) -> tuple[int, int]:
        return len(self.others[self.spec.updates]) if self.spec.updates else self.rows, self.k

    @property
    def out_dtype(self) -> np.dtype[Any]:
        return self.others[self.spec.updates].dtype if self.spec.updates else np.dtype(np.float32)

    @property
    def libm(self) -> tuple[str, ...]:
        return tuple(name for name in self.spec.libm if name != "expf" or self.k % WIDEST_VECTOR)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr(sorted(self.settings.items())).encode())
        for role, array in sorted(self.operands.items()):
            digest.update(f"{role} {array.shape}".encode() + array.tobytes())
        return digest.hexdigest()[:32]

    @property
    def k_step(self) -> int:
        """The multiple at which rows may be cut; all of k where a part of a row is no valid input."""
        return 1 if self.spec.in_place and not self.others.keys() & {"mask", "positions"} else self.k

    def cut(self, rows: slice = slice(None), tokens: slice = slice(None), k: slice = slice(None)) -> Self:
        """`rows` is along the op's outermost axis."""
        along_rows = {operand.role for operand in self.spec.operands if operand.axes}
        parts = {role: array[rows] if role in along_rows else array for role, array in self.operands.items()}
        parts = {role: np.ascontiguousarray(it[..., k] if self.k_step == 1 else it) for role, it in parts.items()}
        name = self.name.removesuffix(PART) + PART
        return replace(self, name=name, x=parts.pop("x"), others=parts, probed=False, fixed=False, row_numbers=None)

    def canonical(self, output: Array) -> Array:
        return np.where(np.isnan(output), output.dtype.type("nan"), output)
