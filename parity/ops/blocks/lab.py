"""The lab for a kernel that reads blocks. It shows them as they are or, in a matmul, times chosen activations."""

import numpy as np
from numpy.typing import ArrayLike

from parity.arrays import Array, Bytes, Doubles, Floats
from parity.formats import Activation, Coded, Format, activations_of, encode_activations
from parity.ops.base import Case, Lab


class BlockLab(Lab):
    weights_role = "x"

    @property
    def multiplies(self) -> bool:
        return self.x_format is not None

    @property
    def activations(self) -> Format:
        return activations_of(self.format)

    @property
    def takes_codes(self) -> bool:
        """Otherwise it gets floats, or another type made from them, and a block's peak decides its scale."""
        return isinstance(self.x_format, Activation) and self.x_format is self.activations

    def weights(self, rows: int, k: int = 0) -> Bytes:
        return self.noise.weights(self.format, rows, k or self.unit)

    def with_scales(self, w: Bytes, d: ArrayLike | None = None, dmin: ArrayLike | None = None) -> Bytes:
        fmt, blocks = self.format, self.format.blocks(w.copy())
        if d is not None and isinstance(fmt, Coded):
            fmt.write_d(blocks, d)
        elif d is not None and fmt.has_field("d"):
            blocks["d"] = d
        if dmin is not None and isinstance(fmt, Coded) and fmt.min_field:
            blocks[fmt.min_field] = dmin
        return blocks.view(np.uint8)

    def with_weights(self, w: Bytes) -> Case:
        return Case(self.op, "probe", {"x": w}, fixed=False)

    def times(self, w: Bytes, x_float: Floats, x: Bytes | None = None) -> Case:
        x = encode_activations(self.activations, x_float) if x is None else x
        return Case(self.op, "probe", {"w": w, "x": x, "x_float": x_float}, fixed=False)

    def times_codes(self, w: Bytes, codes: Array, scales: ArrayLike = 1.0) -> Case:
        """Activations of codes [tokens, k] under scales that broadcast to [tokens, blocks]."""
        fmt = self.activations
        blocks, scales = codes.reshape(len(codes), -1, fmt.block_size), np.asarray(scales, np.float32)
        x_float = np.asarray(blocks * scales[..., None], np.float32).reshape(codes.shape)
        return self.times(w, x_float, fmt.from_codes(blocks, scales) if isinstance(fmt, Activation) else None)

    def read(self, w: Bytes, positions: Array | None = None, scales: ArrayLike = 1.0) -> Doubles:
        """The weights as the kernel sees them, [rows, positions]."""
        return self.output(self.with_weights(w))[:, slice(None) if positions is None else positions].astype(np.float64)

    def reproduces(self, case: Case, got: Array) -> bool:
        """`explains`, for a case that was rewritten to hold a mistake."""
        return self.explains(case, got)
