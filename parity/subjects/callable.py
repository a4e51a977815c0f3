"""A Python function as a subject."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from parity.arrays import Array, as_bytes
from parity.errors import ParityError
from parity.formats import F16, F32, Format
from parity.ops.base import (
    GUARDED,
    Case,
    CSignature,
    Fault,
    Layout,
    Op,
    Operand,
    Outcome,
    neutral_values,
    require,
    written_out,
)
from parity.subjects.kernel import Kernel
from parity.subjects.manifest import described
from parity.subjects.narrow import stored, widened
from parity.subjects.refusals import size_refusal
from parity.subjects.signature import Call, Parameter
from parity.subjects.subject import Subject
from parity.subjects.tensors import Arrays

BY_POSITION = ("w", "x")


class WrongResult(Exception):
    """The function returned something else than its op's results."""


def _keywords(function: Callable[..., Any]) -> tuple[set[str], bool]:
    """The keyword parameters that a function names, and whether it takes any other."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:  # an extension's function may not say
        return set(), True
    named = {
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    return named, any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _roles(op: Op, named: set[str], takes_any: bool) -> list[str]:
    """The op's roles to pass to a function that has the parameters `named`, and `**kwargs` if `takes_any`.

    What is rare, may be absent or replaces another role goes only to a function that names it.
    """
    c_signature = CSignature.of(op)
    forms = [role for role in c_signature.forms if role in named]
    replaced = {role for form in forms for role in c_signature.forms[form]} - named
    operands = [
        operand
        for operand in op.operands
        if (operand.passed or operand.role == c_signature.updates) and operand.role not in c_signature.forms
    ]
    usual = [operand.role for operand in operands if operand.neutral is not None and not operand.null]
    usual += (name for name, setting in op.settings.items() if not setting.on_request)
    wanted = named | {operand.role for operand in operands if not operand.optional} | set(usual if takes_any else ())
    offered = [*(operand.role for operand in operands), *op.settings, *forms]
    return [role for role in offered if role in wanted - replaced]


class PythonSubject(Subject):
    """A Python function that computes an op. It gets `w` and `x` by position, and its other operands and its settings
    as keywords named after their roles."""

    build, in_worker = "python", False

    def __init__(
        self,
        function: Callable[..., Any],
        op: Op,
        x_format: Format | None = None,
        keys: Mapping[str, Any] | None = None,
        arrays: Arrays | None = None,
    ) -> None:
        keys, name = keys or {}, getattr(function, "__name__", "function")
        self._named, takes_any = _keywords(function)
        roles = [role for role in _roles(op, self._named, takes_any) if role not in keys]
        # Its arrays' shapes tell it every size.
        roles += [*op.sizes, *(result.role for result in op.results())]
        call = Call(name, tuple(Parameter(role, "q") for role in roles))
        self.kernel = described(Kernel(name, op, x_format, call, in_c=False), keys)
        if looped := [axis for axis, _ in self.kernel.fixed if axis in op.axes]:
            raise ParityError(f"fixed: a function gets whole arrays, so it must take any number of {looped[0]}.")
        self._function, self._arrays = function, arrays or Arrays()

    def _input(self, operand: Operand, values: Array) -> tuple[Array, Format | None]:
        """An operand's values in the function's type and order of axes, and that type, which is None for bytes."""
        storage, own = self.kernel.buffers.storages.get(operand.role), self.kernel.op.format_of(operand, self.kernel.x)
        fmt = storage.format if storage else own
        if fmt is not own:
            values = stored(values, fmt, own)
        is_activation = operand.role == "x" and self.kernel.x in (F32, F16)
        if fmt.block_size == 1 and (
            is_activation or self._arrays.types_all or operand.role in dict(self.kernel.orders)
        ):
            values = values.view(fmt.dtype["value"]) if fmt.has_field("value") else values
        return (values.transpose(storage.order) if storage else values), None if values.dtype == np.uint8 else fmt

    def _arguments(self, case: Case) -> tuple[dict[str, tuple[Array, Format | None]], dict[str, Any]]:
        """The function's arguments for a case, by role: its arrays, each with its type, and its other keywords."""
        op, roles = case.op, self.kernel.roles
        c_signature = CSignature.of(op)
        forms = c_signature.in_forms(case, self.kernel.knows)
        absent = [
            operand
            for operand in op.operands
            if operand.role in roles and operand.role not in case and operand.role not in forms
        ]
        neutral = {
            operand.role: neutral_values(case, operand)
            for operand in absent
            if not self.kernel.buffers.gets_null_for(operand)
        }
        given = {**c_signature.passed(case, self.kernel.x), **neutral, **case.settings, **forms}
        arrays = {
            operand.role: self._input(operand, np.asarray(given[operand.role]))
            for operand in op.operands
            if operand.role in roles and operand.role in given
        }
        others: dict[str, Any] = dict.fromkeys(operand.role for operand in absent if operand.role not in arrays)
        others |= {role: value for role, value in given.items() if role in roles and role not in arrays}
        return arrays, others | {axis: case.sizes[axis] for axis in op.sizes if axis in self._named}

    def _result(self, case: Case, result: Operand, returned: object) -> Array:
        """One returned array in the op's own type and order of axes. Raises WrongResult for another shape or type."""
        op, storage = case.op, self.kernel.buffers.storages[result.role]
        own, (values, type_name) = op.format_of(result), self._arrays.read(returned)
        extents = result.extents(case.sizes) if op.pieces else case.out_extents
        shape = tuple(extents[place] for place in storage.order)
        is_flat = shape == extents and not op.pieces and result.role not in dict(self.kernel.orders)
        if op.writes_blocks and self._arrays.types_all and type_name == self._arrays.name_of(own):
            values, type_name = as_bytes(values), "uint8"
        wanted = "uint8" if op.writes_blocks else self._arrays.name_of(storage.format)
        if values.shape not in (shape, case.out_shape if is_flat else shape) or type_name != wanted:
            which = f" for {result.role}" if op.pieces else ""
            raise WrongResult(f"returned {type_name} {values.shape}{which}, not {wanted} {shape}")
        values = values.reshape(shape).transpose(np.argsort(storage.order)).copy()
        return values if storage.format is own else widened(as_bytes(values), storage.format, own)

    def _output(self, case: Case, returned: Any) -> Array:
        if not (pieces := case.op.pieces):
            return self._result(case, case.op.out, returned).reshape(case.out_shape)
        if not isinstance(returned, tuple | list) or len(returned) != len(pieces):
            raise WrongResult(f"must return a tuple of {len(pieces)}: {', '.join(piece.role for piece in pieces)}")
        return case.joined([self._result(case, *pair) for pair in zip(pieces, returned, strict=True)])

    def run(self, case: Case, layout: Layout = GUARDED) -> Outcome:
        require(not size_refusal(self.kernel, case))  # only an experiment would ask
        case = written_out(case)
        arrays, others = self._arguments(case)
        keywords = {role: self._arrays.make(*typed) for role, typed in arrays.items()}
        inputs = {role: keywords.pop(role) for role in BY_POSITION if role in keywords}
        try:
            with np.errstate(all="ignore"):
                output = self._output(case, self._function(*inputs.values(), **keywords, **others))
        except WrongResult as error:
            return Outcome(None, Fault("shape", str(error), "wrong"))
        except (Exception, SystemExit) as error:
            return Outcome(None, Fault("exception", f"raised {error!r}"))
        changed = any(
            self._arrays.read(array)[0].tobytes() != arrays[role][0].tobytes() for role, array in inputs.items()
        )
        return Outcome(output, Fault("input-changed", "changed its input") if changed else None)
