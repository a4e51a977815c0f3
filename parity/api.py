"""The Python API: `parity check` as a function, and the same check for a Python callable."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypedDict, Unpack

from numpy.typing import ArrayLike

from parity.errors import ParityError, nearest
from parity.formats import TypeName, by_name
from parity.jobs.check import Checker
from parity.jobs.request import Request
from parity.judge.result import Report
from parity.ops import OPS
from parity.report.progress_bar import progress_bar
from parity.report.terminal import failures
from parity.report.wording import conclusion
from parity.subjects.callable import PythonSubject
from parity.subjects.manifest import parse_op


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


def check(model: str | Path | None = None, **options: Unpack[Options]) -> Report:
    """Checks a library's kernels; with no options, our own. Raises ParityError for bad input."""
    with Checker(Request.of(model=model, **options)) as checker:
        return checker.run()


def check_function(
    function: Callable[..., ArrayLike],
    *,
    matmul: TypeName | None = None,
    x: TypeName = "F32",
    dequantize: TypeName | None = None,
    quantize: TypeName | None = None,
    decoder: str | None = None,
    model: str | Path | None = None,
    **options: Unpack[CommonOptions],
) -> Report:
    """Checks a callable, in this process. Give the type that it works on as one of:

    matmul       function(w: uint8 [rows, bytes], x) -> float32 [tokens, rows]; x is float32 [tokens, k], or the
                 bytes of the type that `x` names
    dequantize   function(uint8 [rows, bytes]) -> float32 [rows, k]
    quantize     function(float32 [rows, k]) -> uint8 [rows, bytes]

    or an op of the decoder, such as decoder="soft_max" or "get_rows Q8_0": function(x, **its other roles)
    """
    given = {"matmul": matmul, "dequantize": dequantize, "quantize": quantize}
    named = {section: name for section, name in given.items() if name is not None}
    if decoder:
        section, _, type_name = decoder.partition(" ")
        if section not in OPS:
            raise ParityError(f"A decoder has no op {section!r}. {nearest(section, OPS)}")
        named[section] = type_name or "F32"
    if len(named) != 1:
        raise ParityError(
            'Give exactly one of decoder=, matmul=, dequantize= and quantize=, such as dequantize="Q4_0".'
        )
    ((section, name),) = named.items()
    subject = PythonSubject(function, *parse_op(OPS[section], name, by_name(x).name))
    with Checker(Request.of(model=model, **options)) as checker, progress_bar() as progress:
        return checker.check_callable(subject, progress)


def assert_ok(report: Report) -> None:
    """Raises AssertionError, with each failure spelt out, unless `parity check` would exit 0."""
    __tracebackhide__ = True
    if not report.ok:
        raise AssertionError("\n".join([conclusion(report), *(line.plain for line in failures(report))]))
