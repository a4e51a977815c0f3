"""The Python API: `parity check` as a function, and the same check for a Python callable."""

from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from parity.errors import ParityError, nearest, unsupported
from parity.formats import F32, TypeName, by_name
from parity.jobs.check.checker import Checker
from parity.jobs.check.run import check_callable, run_check
from parity.jobs.request import Request
from parity.judge.result import Report
from parity.ops import OPS
from parity.report.progress_bar import progress_bar
from parity.report.terminal import failures
from parity.report.wording import conclusion
from parity.subjects.callable import PythonSubject
from parity.subjects.manifest import parse_op
from parity.subjects.tensors import Arrays, Tensors, type_name


class CommonOptions(TypedDict, total=False):
    """Named as on the command line; `select` is -k."""

    against: str | Sequence[str]
    llama: str | Path
    dumps: str | Path
    select: str
    seed: int
    all_rows: bool
    accept: str | Sequence[str]
    effort: str


class Options(CommonOptions, total=False):
    kernels: str | Path
    lib: str | Path | Sequence[str | Path]
    isa: str | Sequence[str]
    require: str | Sequence[str]
    timeout: float
    reproducers: str | Path
    backend: str


def check(model: str | Path | None = None, **options: Unpack[Options]) -> Report:
    """Checks a library's kernels; with no options, our own. Raises ParityError for bad input."""
    with Checker(Request.of(model=model, **options)) as checker:
        return run_check(checker)


def check_function(
    function: Callable[..., Any],
    *,
    op: str | None = None,
    matmul: TypeName | None = None,
    x: TypeName = "F32",
    dequantize: TypeName | None = None,
    quantize: TypeName | None = None,
    model: str | Path | None = None,
    tensors: Literal["numpy", "torch"] = "numpy",
    device: str | None = None,
    floats: object = None,
    types: Mapping[str, object] | None = None,
    axes: Mapping[str, str] | None = None,
    fixed: Mapping[str, int | str] | None = None,
    limits: Mapping[str, int] | None = None,
    settings: Mapping[str, float | str] | None = None,
    **options: Unpack[CommonOptions],
) -> Report:
    """Checks a callable, in this process. `op` names any op and its types, such as "soft_max" or "get_rows Q8_0".
    The function takes (x, **its other roles), and returns the output, or a tuple of an op's several results.

    These say the same as `op` in short:

    matmul       function(w: uint8 [rows, bytes], x) -> float32 [tokens, rows]; x is float32 [tokens, k], or the
                 bytes of the type that `x` names
    dequantize   function(uint8 [rows, bytes]) -> float32 [rows, k]
    quantize     function(float32 [rows, k]) -> uint8 [rows, bytes]

    With tensors="torch" it gets PyTorch tensors on `device`. `floats`, `types`, `axes`, `fixed` and `limits` are as in
    a manifest, and `settings` has those that are built into the function.
    """
    known = [*CommonOptions.__annotations__, *signature(check_function).parameters]
    if unknown := [name for name in options if name not in known]:
        raise ParityError(f"Unknown option {unknown[0]!r}. {nearest(unknown[0], known)}")
    given = {"matmul": matmul, "dequantize": dequantize, "quantize": quantize}
    named = [f"{section} {by_name(name)}" for section, name in given.items() if name is not None]
    if op:
        named.append(op)
    if len(named) != 1:
        raise ParityError('Give exactly one of op=, matmul=, dequantize= and quantize=, such as op="rope".')
    section, _, type_names = named[0].partition(" ")
    if section not in OPS:
        raise ParityError(unsupported("op", section, OPS))
    if tensors not in ("numpy", "torch") or (device and tensors != "torch"):
        raise ParityError('tensors must be "numpy" or "torch", and only "torch" takes a device.')
    kind, (first, _, second) = OPS[section], type_names.partition("+")
    usual = "F32" if F32 in kind.formats else kind.formats[0].name
    tables = {"axes": axes, "fixed": fixed, "limits": limits}
    keys: dict[str, Any] = {**(settings or {}), **{key: table for key, table in tables.items() if table}}
    keys |= {"types": {role: type_name(name) for role, name in types.items()}} if types else {}
    keys |= {"floats": type_name(floats)} if floats is not None else {}
    arrays = Tensors(device or "cpu") if tensors == "torch" else Arrays()
    subject = PythonSubject(function, *parse_op(kind, first.strip() or usual, x, second.strip()), keys, arrays)
    with progress_bar() as progress, Checker(Request.of(model=model, **options), progress) as checker:
        return check_callable(checker, subject)


def assert_ok(report: Report) -> None:
    """Raises AssertionError, with each failure spelt out, unless `parity check` would exit 0."""
    __tracebackhide__ = True
    if not report.ok:
        lines = (line.plain for line in failures(report.failures, report, verbose=True))
        raise AssertionError("\n".join([conclusion(report), *report.unproved, "", *lines]).rstrip())
