"""A manifest that misdescribes a sound function. Each experiment calls it as another manifest line would."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations, product

import numpy as np

from parity.arrays import Array
from parity.formats import FORMATS, Activation, Coded, Format, Plain
from parity.inputs.case import Case, Op, all_ops
from parity.inputs.conversion_cases import quantize_cases
from parity.inputs.decoder_case import DecoderCase
from parity.inputs.noise import matmul_case
from parity.judge.diagnosis.causes import Diagnosis
from parity.judge.diagnosis.lab import Lab, require
from parity.native.manifest import ROLES, X_TYPES, Kernel
from parity.native.signature import Parameter

Renaming = Mapping[str, str]
OTHER_UNITS = (
    ("k", "blocks"),
    ("out_stride", "out_stride_bytes"),
    ("w_stride", "w_stride_blocks"),
    ("x_stride", "x_stride_blocks"),
)
FORGOTTEN = ("out_stride", "w_stride", "x_stride", "rows", "tokens", "bias")
WHOLE_BLOCKS = 256  # of every type
MOST_CRASHES = 8  # each costs a new worker
NEAR = 0.05


def _swaps(roles: frozenset[str], kinds: tuple[str, ...]) -> list[tuple[str, Renaming]]:
    pairs = combinations([role for role in kinds if role in roles], 2)
    return [(f"{first} and {second}", {first: second, second: first}) for first, second in pairs]


def _other_arguments(kernel: Kernel) -> Iterator[tuple[str, tuple[Parameter, ...]]]:
    parameters, roles = kernel.call.parameters, kernel.call.roles

    def renamed(names: Renaming) -> tuple[Parameter, ...]:
        return tuple(replace(it, value=names.get(str(it.value), it.value)) for it in parameters)

    for listed, meant in (pair for units in OTHER_UNITS for pair in (units, units[::-1]) if pair[0] in roles):
        yield f"it is given {meant} where args has {listed}", renamed({listed: meant})
    buffers, sizes = _swaps(roles, ("w", "x", "out", "bias")), _swaps(roles, ("k", "blocks", "rows", "tokens"))
    for words, names in buffers + sizes:
        yield f"{words} change places in args", renamed(names)
    for role in FORGOTTEN if "out" in roles else ():
        if role in ROLES[kernel.op.section] and not any(it.startswith(role) for it in roles):
            yield f"args ends with {role}", (*parameters, Parameter(role, "q"))
    for (buffer_words, buffer_names), (size_words, size_names) in product(buffers, sizes):
        yield f"{buffer_words} change places in args, and so do {size_words}", renamed({**buffer_names, **size_names})


def _other_types(kernel: Kernel) -> Iterator[tuple[str, Kernel]]:
    """Those with blocks of the same size are left to the experiments on how a block is read."""
    op, x = kernel.op, kernel.x
    for other in X_TYPES if x else ():
        if other is not x:
            yield f'x = "{other}"', replace(kernel, x=other)
    for fmt in FORMATS.values() if op.section != "quantize" else ():
        other_op = Op(op.section, fmt)
        if isinstance(fmt, Coded | Plain) and fmt.block_bytes != op.format.block_bytes and other_op in all_ops():
            if x is None:
                yield f'type = "{fmt}"', replace(kernel, op=other_op)
                continue
            yield f'w = "{fmt}"', replace(kernel, op=other_op)
            if isinstance(x, Activation) and x is not other_op.activations:
                yield (
                    f'w = "{fmt}" and x = "{other_op.activations}"',
                    replace(kernel, op=other_op, x=other_op.activations),
                )


def _small_case(lab: Lab, op: Op, x: Format | None) -> tuple[Case, Array]:
    """With roughly its answer."""
    w = lab.noise.weights(op.format, 3, WHOLE_BLOCKS)
    if x is None:
        return Case(op, "probe", w, fixed=False), op.format.exact_values(w)
    x_float = lab.noise.activations(x, 2, WHOLE_BLOCKS)
    return replace(matmul_case(op, "probe", w, x_float), fixed=False), x_float @ op.format.exact_values(w).T


def misdescribed(lab: Lab) -> Diagnosis | None:
    """The cases are small enough to stay in mapped memory under most wrong descriptions."""
    kernel = lab.subject.kernel
    require(lab.is_native and not isinstance(lab.case, DecoderCase) and not (kernel.pack or kernel.scratch))
    require(len(lab.tally.passed) < lab.tally.cases / 2)
    case = lab.random(2 * lab.unit, rows=4, tokens=3)
    if lab.op.section == "quantize":
        case = next(it for it in quantize_cases(lab.op) if it.probed)
    case = replace(case, bias=lab.noise.floats(case.rows)) if lab.subject.has_bias else case

    # A fault that only some values meet may go away under another description too, so most must be wrong.
    as_described = lab.run(case)
    if as_described.output is not None and not as_described.fault:
        bad = lab.judge(case, as_described.output).bad
        if bad is None or bad.mean() < 0.6:
            return None
    crashes = 0

    def works(other: Kernel, case: Case, roughly: Array | None = None) -> bool:
        nonlocal crashes
        require(crashes < MOST_CRASHES)
        outcome = lab.run(case, described=other)
        crashes += outcome.output is None
        if outcome.output is None or outcome.fault:
            return False
        if roughly is not None and not np.linalg.norm(outcome.output - roughly) <= NEAR * np.linalg.norm(roughly):
            return False
        return lab.judge(case, outcome.output, other).bad is None

    for change, parameters in _other_arguments(kernel):
        if works(replace(kernel, call=replace(kernel.call, parameters=parameters)), case):
            return Diagnosis("arguments", f"is right when {change}")
    crashes = 0
    for change, other in _other_types(kernel):
        if works(other, *_small_case(lab, other.op, other.x)):
            return Diagnosis("types", f"is right with {change} in the manifest")
    return None
