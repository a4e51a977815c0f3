"""The lab for a matmul."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from parity.arrays import Array, Bytes, Doubles
from parity.ops.base import Case
from parity.ops.blocks.lab import BlockLab
from parity.ops.matmul.bound import bound_of


class MatmulLab(BlockLab):
    weights_role = "w"

    def read(self, w: Bytes, positions: Array | None = None, scales: ArrayLike = 1.0) -> Doubles:
        """The weights as the kernel sees them. Each position is read by a one-hot token, under that position's entry of
        `scales`."""
        k, hot = self.format.row_length(w), 1 if self.takes_codes else 127
        codes = (np.arange(k) == (np.arange(k) if positions is None else positions)[:, None]) * np.int8(hot)
        return self.output(self.times_codes(w, codes, np.reshape(scales, (-1, 1)))).T.astype(np.float64) / hot

    def reproduces(self, case: Case, got: Array) -> bool:
        """The mistake may have made scales that no bound applies to."""
        bound = bound_of(case)
        # No way to treat the activations is further off than this, and trying them all takes time.
        roughly = replace(bound, allowed=bound.allowed * 2**19 / (case.k + 8))
        return bool(bound.applies.mean() >= 0.5) and not roughly.outside(got).any() and self.explains(case, got)
