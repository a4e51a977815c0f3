"""An op as a kernel computes it whose inputs or outputs are F16 or BF16.

Cases and outputs stay float32, and hold only values of the narrow types. The op is right on the rounded inputs, and its
output may be rounded once more.
"""

from parity.subjects.narrow.arithmetic import NARROW_STEPS
from parity.subjects.narrow.op import Narrowed, Types, narrowed, output_type, wide
from parity.subjects.narrow.values import encoded, stored, widened

__all__ = [
    "NARROW_STEPS",
    "Narrowed",
    "Types",
    "encoded",
    "narrowed",
    "output_type",
    "stored",
    "wide",
    "widened",
]
