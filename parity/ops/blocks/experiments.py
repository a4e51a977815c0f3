"""The order of the experiments on a kernel that reads blocks."""

from parity.ops.base import Diagnosis, Experiments, Lab, fitting
from parity.ops.blocks import codes, lengths, scales


def constant_factor_of_random(lab: Lab) -> Diagnosis | None:
    case = lab.random(3 * lab.unit)
    return fitting.constant_factor(lab, [lab.judge(case, lab.output(case))])


TAILS: Experiments = {"a dropped tail": lengths.coverage, "unwritten output": fitting.not_written}
TABLES: Experiments = {"the entries of its grid": codes.grid_entries}
BLOCK_SIZE: Experiments = {"the size of a block": lengths.block_stride}
DECODING: Experiments = {
    "the order of the fields": scales.field_offsets,
    "16-bit floats": scales.precision,
    "misread scales": scales.ordinary_scales,
    "the layout of a block": codes.layout,
}
READING: Experiments = {
    "a fault between blocks": lengths.several_blocks,
    **DECODING,
    "subnormal and huge scales": scales.extreme_scales,
}
