"""Types with grids or base-3 digits, which the gguf package decodes for us."""

import gguf
import numpy as np

from parity.arrays import Bytes, Doubles, Floats
from parity.formats.base import Field, Format


class Codebook(Format):
    def dequantize(self, data: Bytes) -> Floats:
        with np.errstate(all="ignore"):
            values = gguf.dequantize(np.ascontiguousarray(data), gguf.GGMLQuantizationType(self.id))
        return np.asarray(values, np.float32)

    def magnitudes(self, data: Bytes) -> Doubles:
        # Kernels add and remove offsets that the values do not show; none exceeds twice a block's largest value.
        sizes = np.abs(self.exact_values(data)).reshape(len(data), -1, self.block_size)
        magnitudes: Doubles = (sizes + 2 * sizes.max(axis=-1, keepdims=True)).reshape(len(data), -1)
        return magnitudes


def _wide(name: str, type_id: int, *fields: Field) -> Codebook:
    return Codebook(name=name, id=type_id, block_size=256, dot_type="Q8_K", fields=fields)


_D = ("d", "<f2")
IQ2_XXS = _wide("IQ2_XXS", 16, _D, ("qs", "<u2", 32))
IQ2_XS = _wide("IQ2_XS", 17, _D, ("qs", "<u2", 32), ("scales", "u1", 8))
IQ3_XXS = _wide("IQ3_XXS", 18, _D, ("qs", "u1", 96))
IQ1_S = _wide("IQ1_S", 19, _D, ("qs", "u1", 32), ("qh", "<u2", 8))
IQ3_S = _wide("IQ3_S", 21, _D, ("qs", "u1", 64), ("qh", "u1", 8), ("signs", "u1", 32), ("scales", "u1", 4))
IQ2_S = _wide("IQ2_S", 22, _D, ("qs", "u1", 64), ("qh", "u1", 8), ("scales", "u1", 8))
IQ1_M = _wide("IQ1_M", 29, ("qs", "u1", 32), ("qh", "u1", 16), ("scales", "u1", 8))
TQ1_0 = _wide("TQ1_0", 34, ("qs", "u1", 48), ("qh", "u1", 4), _D)
NVFP4 = Codebook(name="NVFP4", id=40, block_size=64, dot_type="Q8_0", fields=(("scales", "u1", 4), ("qs", "u1", 32)))
