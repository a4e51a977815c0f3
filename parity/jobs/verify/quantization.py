"""Whether a tensor's values are an original's, within the error of the tensor's type."""

from dataclasses import dataclass

import numpy as np

from parity.arrays import Array, Floats
from parity.formats import F32, Format
from parity.numeric.bounded import ULP
from parity.numeric.precision import ROUNDOFF

GROUP = 32  # values, whose largest sets the step of most types
# A type of n bits for each weight leaves an RMS error of 0.7 to 1.3 times 2^-n of its groups' peaks.
BLOCK_ERROR_LIMIT = 3
MAX_BLOCK_ERROR = 0.85  # of a block's length, for the types so coarse that the limit above would admit zeros
USUAL_ERROR = 2.5  # times 2^-n, of a row's length
SMALLEST_HALF = 2.0**-24
VALUES_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Quantization:
    format: Format
    has_importance_matrix: bool  # a quantizer then gives up some blocks for others, so only whole rows are judged

    @property
    def _step(self) -> float:
        return float(2 ** (-8 * self.format.block_bytes / self.format.block_size))

    @property
    def usual_error(self) -> float:
        """About the relative error of a whole tensor, or a little more."""
        return USUAL_ERROR * self._step if self.format.block_size > 1 else ROUNDOFF.get(self.format, 0) + 4 * ULP

    def agreeing(self, got: Floats, want: Floats) -> Array:
        """For [rows, k] values, whether each block is within its limit: [rows, blocks]."""
        return np.concatenate([self._agreeing(got[rows], want[rows]) for rows in row_slices(got.shape)])

    def _agreeing(self, got: Floats, want: Floats) -> Array:
        size, apart = self.format.block_size, got - want
        if size == 1:
            floor = 4 * ULP if self.format is F32 else SMALLEST_HALF  # adding 1 and taking it off again rounds
            return np.asarray((np.abs(apart) <= self.usual_error * np.abs(want) + floor) | (got == want))
        # Scales are halves, so tiny ones lose bits. In a large block they multiply its groups' own scales.
        floor = SMALLEST_HALF / self._step * (64 if size > GROUP else 1)
        blocks = len(got), -1, got.shape[1] if self.has_importance_matrix else size
        peaks = np.abs(want).reshape(len(want), -1, min(GROUP, size)).max(axis=2)
        by_peaks = BLOCK_ERROR_LIMIT * self._step * _rms(peaks.reshape(len(got), got.shape[1] // blocks[2], -1))
        limits = np.minimum(by_peaks, MAX_BLOCK_ERROR * _rms(want.reshape(blocks)))
        return np.asarray(_rms(apart.reshape(blocks)) <= limits + floor)

    def explains(self, got: Floats, want: Floats) -> bool:
        """Whether every block agrees, and the errors are not those of a common factor, which blocks would hide."""
        if not self.agreeing(got, want).all():
            return False
        if self.format.block_size == 1 or not want.any():
            return True
        factor = fitted_factor(got, want)
        noise = relative_error(got, want, factor)
        # A quantizer that minimizes the error shrinks the values by its square, and one that clips them by more.
        return bool(abs(factor - 1) <= 3 * noise**2 + 8 * noise / np.sqrt(got.size) + 1e-3)


def _rms(blocks: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("rbk,rbk->rb", blocks, blocks) / blocks.shape[2]))


def _dot(first: Floats, second: Floats) -> float:
    return float(np.einsum("rk,rk->r", first, second).sum(dtype=np.float64))


def fitted_factor(got: Floats, want: Floats) -> float:
    return _dot(got, want) / (_dot(want, want) or 1)


def relative_error(got: Floats, want: Floats, factor: float = 1) -> float:
    """Against `want` times `factor`."""
    parts = (got[rows] - np.float32(factor) * want[rows] for rows in row_slices(got.shape))
    return float(np.sqrt(sum(_dot(apart, apart) for apart in parts) / (factor**2 * _dot(want, want) or 1)))


def row_slices(shape: tuple[int, ...]) -> list[slice]:
    """Parts of a [rows, k] array, for work whose temporaries would take gigabytes on a whole table of embeddings."""
    step = max(VALUES_AT_ONCE // shape[1], 1)
    return [slice(start, start + step) for start in range(0, shape[0], step)]
