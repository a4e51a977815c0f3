"""Says why a kernel cannot take a case, from what its manifest line tells."""

import math

from parity.numeric.precision import NARROW_FLOATS
from parity.ops.base import Case, CSignature, Operand, size_words
from parity.subjects.kernel import Kernel
from parity.subjects.signature import largest_of

MOST_ROUNDED_STATES = 8  # a narrow state is rounded after each call, which the op's bound does not know of


def _most_calls(kernel: Kernel, state: Operand) -> float:
    """How many calls in a row may pass a state on. It is one where the new state is not laid out like the old."""
    old = kernel.buffers.storages[str(state.overwrites)]
    new = kernel.buffers.storages[state.role] if state.role in kernel.roles else old
    if (old.format, old.order) != (new.format, new.order) or (old is not new and (old.spacings or new.spacings)):
        return 1
    return MOST_ROUNDED_STATES if new.format in NARROW_FLOATS else math.inf


def size_refusal(kernel: Kernel, case: Case) -> str | None:
    """Why the kernel cannot even be called on a case of these sizes, or None if it can."""
    for axis, to in kernel.ties:
        if case.sizes[axis] != (size := case.sizes[to] if isinstance(to, str) else to):
            return f"takes only {size_words(axis, size)} here, not {case.sizes[axis]:,}"
    if kernel.in_stretches and case.k % kernel.steps["k"]:
        return f"takes {kernel.steps['k']} elements a call, which do not fill a row of {case.k:,}"
    for state, axis in kernel.buffers.carried:
        if case.sizes[axis] > _most_calls(kernel, state):
            return f"cannot carry its {state.overwrites} over {size_words(axis, case.sizes[axis])}"
    return None


def refusal(kernel: Kernel, case: Case) -> str | None:
    """Why the kernel cannot take the case, or None if it can."""
    if why := size_refusal(kernel, case):
        return why
    for role, width in kernel.call.narrow_integers:
        if case.settings.get(role, 0) > largest_of(width):
            return f"takes {role} as {width}, which cannot hold {case.settings[role]}"
    for axis, most in kernel.limits:
        if case.sizes.get(axis, 0) > most:
            return f"is meant for {size_words(axis, most)} at most, not {case.sizes[axis]:,}"
    for operand in case.op.operands:
        if operand.neutral is not None and operand.role in case and operand.role not in kernel.told:
            return f"takes no {operand.role}"
    for name, own in case.op.resolve(dict(kernel.built_in), case.k).items():
        if name not in kernel.told and own != case.settings[name] and not case.op.settings[name].is_hint:
            return f"has {name} = {own:g} built in, not {case.settings[name]:g}"
    c_signature = CSignature.of(case.op)
    return c_signature.refusal(case, kernel.x) or c_signature.role_refusal(case, kernel.roles)
