"""A quantity that decays at each token, and how far float32 may misjudge that decay. Tokens are the first axis."""

import numpy as np

from parity.arrays import Array, Doubles, Floats
from parity.inputs.noise import Noise
from parity.numeric.bounded import ULP

LONGEST_CHUNK = 256
# As powers of 2. A head forgets within one token, or within thousands.
RATES = np.array([-7, 0, -3, -11, 3, -5])


def rates(noise: Noise, heads: int, width: int) -> Floats:
    """Positive, [heads, width]. Even a single head remembers more often than not."""
    powers = RATES[(np.arange(heads) + noise.integers(0, 1, 1) * 2) % len(RATES)]
    return np.asarray(np.ldexp(1 + np.abs(noise.floats(heads, width)), powers[:, None]), np.float32)


def sprinkled(values: Floats, noise: Noise, hazards: Floats) -> Floats:
    """A copy of `values` with about one in 32, and the last, replaced by one of `hazards`."""
    chosen = noise.integers(0, 31, *values.shape) == 0
    chosen.flat[-1] = True
    return np.where(chosen, hazards[noise.integers(0, len(hazards) - 1, *values.shape)], values)


def carried(start: Array, decays: Doubles, added: Doubles, combine: np.ufunc = np.add) -> Doubles:
    """The value before each token, and then after the last."""
    values = np.empty((len(added) + 1, *added.shape[1:]))
    values[0] = start
    for before, after, decay, term in zip(values[:-1], values[1:], decays, added, strict=True):
        combine(np.multiply(before, decay, out=after), term, out=after)
    return values


def decay_error(logs: Doubles) -> Doubles:
    """Relative, of each token's exp(log) and the product with it.

    An exp is good to a few ulp, and to three more for each unit of its argument. A chunked kernel takes differences
    of a running sum of the logs. The roundings of that sum act as errors in the logs, and scale with its size.
    """
    total = np.cumsum(np.abs(logs), axis=0)
    in_chunk = total.copy()
    in_chunk[LONGEST_CHUNK:] -= total[:-LONGEST_CHUNK]
    return np.asarray((6 + 3 * np.abs(logs) + 4 * in_chunk) * ULP)
