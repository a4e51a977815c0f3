"""A manifest that misdescribes a sound function. Each experiment calls it as another manifest line would."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations, product

import numpy as np

from parity.arrays import Array
from parity.diagnose.trials import Trials
from parity.inputs.noise import Noise
from parity.ops.base import Case, Diagnosis, require
from parity.subjects.kernel import Kernel, roles_of
from parity.subjects.signature import Parameter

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
    # Two inputs of one shape that change places make another valid case, which is the op's own experiment.
    shapes = [it.axes for it in kernel.op.operands]
    swappable = [it.role for at, it in enumerate(kernel.op.operands) if it.axes not in shapes[:at] and not it.is_index]
    buffers, sizes = _swaps(roles, (*swappable, "out")), _swaps(roles, ("k", "blocks", *kernel.op.axes[::-1]))
    for words, names in buffers + sizes:
        yield f"{words} change places in args", renamed(names)
    for role in FORGOTTEN if "out" in roles else ():
        if role in roles_of(type(kernel.op)) and not any(it.startswith(role) for it in roles):
            yield f"args ends with {role}", (*parameters, Parameter(role, "q"))
    for (buffer_words, buffer_names), (size_words, size_names) in product(buffers, sizes):
        yield f"{buffer_words} change places in args, and so do {size_words}", renamed({**buffer_names, **size_names})


def _is_near(case: Case, got: Array) -> bool:
    """Under another type, bytes may read as scales so wild that the bound allows anything."""
    return all(
        np.linalg.norm(got - it.exact) <= NEAR * np.linalg.norm(it.exact) for it in case.op.arithmetic(case).bounds
    )


def misdescribed(trials: Trials) -> Diagnosis | None:
    """The cases are small enough to stay in mapped memory under most wrong descriptions."""
    lab, kernel, op = trials.lab, trials.kernel, trials.kernel.op
    require(trials.subject.in_worker and not (kernel.pack or kernel.scratch))
    require(len(trials.tally.passed) < trials.tally.cases / 2)
    if op.writes_blocks:  # there may be no judging it without a recorded answer
        case = next(it for it in op.cases(Noise(str(op))) if it.probed)
    else:
        case = lab.random(2 * lab.unit, rows=4, tokens=3)
    optional = (
        it for it in op.operands if it.neutral is not None and it.role in kernel.roles and it.axes[0] in case.sizes
    )
    case = case.having(**{it.role: lab.noise.floats(*(case.sizes[axis] for axis in it.axes)) for it in optional})
    # A fault that only some values meet may go away under another description too, so most must be wrong.
    as_described = trials.run(case)
    if as_described.output is not None and not as_described.fault:
        bad = lab.judge(case, as_described.output).bad
        if bad is None or bad.mean() < 0.6:
            return None
    crashes = 0

    def works(other: Kernel, case: Case) -> bool:
        nonlocal crashes
        require(crashes < MOST_CRASHES)
        outcome = trials.run(case, described=other)
        crashes += outcome.output is None
        if outcome.output is None or outcome.fault:
            return False
        return _is_near(case, outcome.output) and trials.judge(case, outcome.output, other).bad is None

    for change, parameters in _other_arguments(kernel):
        if works(replace(kernel, call=replace(kernel.call, parameters=parameters)), case):
            return Diagnosis("arguments", f"is right when {change}")
    crashes = 0
    for change, other_op, x in op.other_types(kernel.x):
        small = replace(other_op.random(lab.noise, {"rows": 3, "tokens": 2, "k": WHOLE_BLOCKS}), fixed=False)
        if works(replace(kernel, op=other_op, x=x), small):
            return Diagnosis("types", f"is right with {change} in the manifest")
    return None
