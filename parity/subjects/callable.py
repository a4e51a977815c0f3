"""A Python function as a subject."""

import inspect
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from parity.formats import F16, F32, Format
from parity.ops.base import GUARDED, Case, Fault, Layout, Op, Outcome
from parity.subjects.kernel import Kernel
from parity.subjects.signature import Call, Parameter
from parity.subjects.subject import Subject

BY_POSITION = ("w", "x")


def _accepts(function: Callable[..., ArrayLike], keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except TypeError:
        return False
    except ValueError:  # an extension's function may not say
        pass
    return True


class PythonSubject(Subject):
    """It gets `w` and `x` by position, and its other operands and its settings as keywords named after their roles."""

    build, in_worker = "python", False

    def __init__(self, function: Callable[..., ArrayLike], op: Op, x_format: Format | None = None) -> None:
        offered = [
            *(it.role for it in op.operands if not it.null and (it.passed or it.role == op.updates)),
            *op.settings,
        ]
        needed = [it.role for it in op.operands if not it.optional]
        name = getattr(function, "__name__", "function")
        roles = (role for role in offered if role in needed or _accepts(function, role))
        call = Call(name, tuple(Parameter(role, "q") for role in roles))
        self.kernel, self._function = Kernel(name, op, x_format, call), function

    def run(self, case: Case, layout: Layout = GUARDED) -> Outcome:
        case, x_format = case.written_out, self.kernel.x
        absent = (it for it in case.op.operands if it.role in self.kernel.roles and it.role not in case)
        case = case.having(**{it.role: case.neutral(it) for it in absent})
        settings = {name: value for name, value in case.settings.items() if name in self.kernel.roles}
        given = {role: it for role, it in case.op.passed(case, x_format).items() if role in self.kernel.roles}
        if x_format in (F32, F16):
            given["x"] = given["x"].view(x_format.dtype["value"])
        keywords = {role: array.copy() for role, array in given.items()}
        inputs = {role: keywords.pop(role) for role in BY_POSITION if role in keywords}
        try:
            with np.errstate(all="ignore"):
                output = np.array(self._function(*inputs.values(), **keywords, **settings), order="C", copy=None)
        except (Exception, SystemExit) as error:
            return Outcome(None, Fault("exception", f"raised {error!r}"))
        if output.shape not in (case.out_shape, case.out_extents) or output.dtype != case.op.out_dtype:
            what = f"returned {output.dtype} {output.shape}, not {case.op.out_dtype} {case.out_shape}"
            return Outcome(None, Fault("shape", what, "wrong"))
        changed = any(array.tobytes() != given[role].tobytes() for role, array in inputs.items())
        fault = Fault("input-changed", "changed its input") if changed else None
        return Outcome(output.reshape(case.out_shape).copy(), fault)
