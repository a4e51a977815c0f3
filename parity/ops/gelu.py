"""GELU in its tanh form. llama.cpp looks it up in a table from half precision to half precision."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from parity.arrays import Array
from parity.formats import Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.ops.base import ULP, Arithmetic, Case, Coarse, Estimate, Formula, Op, Spelling
from parity.ops.base.floats import EDGES, LENGTHS, NOT_FINITE, both_signs, libm
from parity.ops.base.soundness import HALF_TABLE

SQRT_2_OVER_PI, CUBIC = 0.7978845608028654, 0.044715
HALF_ULP = 2.0**-11
ERF_DISTANCE = 2.0**-10  # twice the most by which the erf form differs
OTHER_CURVE = "is close to GELU's tanh form, but is its erf form or has a coarser tanh"


def _by_tanh(x: Array, cubic: float = CUBIC) -> Array:
    return np.asarray(x / 2 * (1 + np.tanh(SQRT_2_OVER_PI * x * (1 + cubic * x * x))))


def _in_float32(case: Case) -> Array:
    return np.asarray(0.5 * case.x * (1 + libm("tanhf", SQRT_2_OVER_PI * case.x * (1 + CUBIC * case.x * case.x))))


class Gelu(Op):
    name = "gelu"
    spread = 4
    nodes = ("GELU",)
    libm = ("tanhf",)
    spellings = (Spelling(name, "gelu(?!_(quick|erf|and|mul))", precedence=6),)

    def cases(self, noise: Noise) -> Iterator[Case]:
        yield self.case("real", x=real_activations(1, 576))
        yield self.case("sweep", x=(np.arange(-384, 384, dtype=np.float32) + noise.floats(1, 768)) / 32)
        for k in LENGTHS:
            yield replace(self.case(f"length-{k}", x=noise.floats(3, k) * 4), probed=k > 3)
        # The table ends at 10, and halves at 65,504.
        yield self.case("extremes", x=both_signs(0, 2.0**-149, 2.0**-25, 2.0**-14, 9.999, 10, 50, 7e4, 1e12)[None])
        yield replace(self.case("not-finite", x=np.resize(EDGES[-4:], (1, 16))), advisory=NOT_FINITE)

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        x = case.doubles("x")
        exact = np.where(x < -10, 0, _by_tanh(x))
        # The table rounds its input, which moves the result along the curve, and then its output.
        moved = np.maximum(*(np.abs(_by_tanh(x * (1 + side * HALF_ULP)) - exact) for side in (1, -1)))
        # 1 + tanh cancels for a negative x, which leaves a few ulp of 1; subnormal halves are 2^-24 apart.
        rounding = moved + np.abs(exact) * HALF_ULP * (1 + HALF_TABLE) + (4 * np.abs(x) + 1) * ULP
        return Estimate(exact, rounding, Coarse(np.minimum(np.abs(x), 1) * ERF_DISTANCE, "coarse-exp", OTHER_CURVE))

    def slips(self) -> Mapping[str, Formula]:
        return {
            "leaves out the cubic term": lambda case: _by_tanh(case.doubles("x"), cubic=0),
            "computes quick GELU, x * sigmoid(1.702 x)": lambda case: case.x / (1 + np.exp(-1.702 * case.doubles("x"))),
            "computes SiLU": lambda case: case.x / (1 + np.exp(-case.doubles("x"))),
            "computes ReLU": lambda case: np.maximum(case.doubles("x"), 0),
        }

    def formulas(self) -> Mapping[str, Formula]:
        return {"computes it in float32 with libm's tanhf, where llama.cpp has a half-precision table": _in_float32}
