"""Writes a failing case as a C program that needs nothing but the library under test."""

import math
import mmap
import os
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from parity.arrays import POISON, bits
from parity.diagnose.earlier_calls import AfterEarlierCalls
from parity.errors import ParityError
from parity.files import whole_or_nothing
from parity.judge.result import Result
from parity.native.buffers import FENCE_BYTES, Buffer
from parity.native.compile import instruction_model
from parity.native.process import PAGE_BYTES, Crash
from parity.native.targets import ASK_FOR_TILES, host_has_tiles
from parity.ops.base import Finding, Layout
from parity.subjects.ggml_files import base_library_of
from parity.subjects.invocation import CallGrid, Invocation, NativeSubject
from parity.subjects.signature import POINTER_ROLES, Parameter

MOST_CHECKS = 8
C_TYPES = {"q": "int64_t", "i": "int32_t", "f": "float", "d": "double"}
WORKSPACES = ("scratch", "packed")


def _c_string(text: str | Path) -> str:
    """`?` is escaped too, because of trigraphs."""
    return '"' + re.sub(rb'[^ -~]|["\\?]', lambda it: b"\\%03o" % it[0][0], os.fsencode(text)).decode() + '"'


def _c_comment(text: str) -> str:
    safe = re.sub(r"[^ -~]|\\", "_", text).replace("*/", "* /").replace("/*", "/ *").replace("??", "? ?")
    return "\n * ".join(textwrap.wrap(safe, 110))


def _c_double(value: float) -> str:
    return repr(float(value)).replace("nan", "NAN").replace("inf", "INFINITY")


def _is_pointer(parameter: Parameter) -> bool:
    return parameter.value in POINTER_ROLES


def _pointer(plan: Invocation, address: int) -> str:
    for role, buffer in plan.buffers.items():
        if 0 <= (offset := address - buffer.address) <= buffer.size:
            return f"{role}.at + {offset}" if offset else f"{role}.at"
    return "NULL"


def _literal(plan: Invocation, parameter: Parameter, value: Any) -> str:
    if _is_pointer(parameter):
        return _pointer(plan, int(value))
    return _c_double(value) if parameter.kind in "fd" else str(value)


def _statements(plan: Invocation, step: CallGrid) -> Iterator[str]:
    parameters = step.call.parameters
    types = ", ".join("void *" if _is_pointer(it) else C_TYPES[it.kind] for it in parameters) or "void"
    returns = "void" if step.stored_at is None else C_TYPES[plan.kernel.returns]
    yield f"{returns} (*function)({types}) = ({returns} (*)({types}))find({_c_string(step.call.symbol)});"
    for stored_at, *values in np.broadcast(0 if step.stored_at is None else step.stored_at, *step.arguments):
        words = (_literal(plan, *pair) for pair in zip(parameters, values, strict=True))
        call = f"function({', '.join(words)})"
        yield f"store({_pointer(plan, int(stored_at))}, (float){call});" if stored_at else f"{call};"


def _checks(finding: Finding, plan: Invocation) -> Iterator[str]:
    case, got, ideal = finding.case, finding.output, finding.ideal
    if finding.bad is None or got is None or ideal is None:
        return
    stride = plan.buffers[plan.result].stride
    # Each way of being right, as the exact values and how far from them an output may lie.
    bounds = case.op.arithmetic(case, plan.kernel.x).bounds
    tolerances = [(it.exact, it.allowed) for it in bounds] or [(ideal, np.zeros(ideal.shape))]
    for line, column in np.argwhere(finding.bad)[:MOST_CHECKS].tolist():
        place = line, column
        offset = column * stride + line * got.itemsize if plan.transposed else line * stride + column * got.itemsize
        start = f"{_c_string(case.position(line, column))}, {plan.result}.at + {offset}"
        if got.dtype != np.float32:
            yield f"expect_bits({start}, {got.itemsize}, {int(bits(ideal)[place]):#x});"
            continue
        ranges = sorted(
            {(float(exact[place]), float(allowed[place])) for exact, allowed in tolerances},
            key=lambda it: (np.float32(it[0]) != ideal[place], it),
        )
        ranges = [it for it in ranges if not abs(float(got[place]) - it[0]) <= it[1]]
        listed = ", ".join(f"{{{_c_double(exact)}, {_c_double(allowed)}}}" for exact, allowed in ranges)
        yield from [f"expect({start}, {len(ranges)}, (range[]){{{listed}}});"] * bool(ranges)


def _placed(buffer: Buffer, layout: Layout, plan: Invocation) -> dict[str, object]:
    """Where it lay between its guard pages, and what it held."""
    room = PAGE_BYTES * math.ceil((buffer.size + 4 * FENCE_BYTES) / PAGE_BYTES)
    position = layout.position_of(buffer.role)
    at_end = room - buffer.size - -(buffer.address + buffer.size) % mmap.PAGESIZE
    offset = {"end": at_end, "start": 0}.get(position, FENCE_BYTES + buffer.address % FENCE_BYTES)
    content = "" if (buffer.rows == POISON).all() else " ".join(f"0x{byte:02x}," for byte in buffer.rows.tobytes())
    return {
        "role": buffer.role,
        "shape": (room, offset, len(buffer.rows), buffer.row_bytes, buffer.stride),
        "lines": [content[start : start + 108].rstrip() for start in range(0, len(content), 108)],
        "writable": buffer.role in (plan.result, *WORKSPACES),
    }


def _file_stem(result: Result) -> str:
    """Two names that differ keep differing."""
    name = f"{result.kernel}.{result.build}"
    return re.sub(r"[^\w.-]|^[.-]", lambda it: f"%{ord(it[0]):02x}", name, flags=re.ASCII)[-200:]


def save_reproducer(finding: Finding, subject: NativeSubject, result: Result, folder: Path) -> Path:
    library, runtime, stem = subject.library, subject.library.build.runtime, _file_stem(result)
    plan, steps = Invocation(library, subject.kernel, finding.case, finding.layout), []
    with suppress(Crash):  # a size query that crashes is then the last step
        steps = [*plan.add_workspaces().packing, plan.calls()]
    inits = [CallGrid(call, call.arguments({})) for call in library.init]
    templates = Environment(
        loader=PackageLoader("parity.diagnose", ""), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(string=_c_string, comment=_c_comment)
    source = templates.get_template("reproducer.c.j2").render(
        result=result,
        compile=f"{runtime.compiler} {stem}.c -o repro -ldl",
        emulator="".join(f"{word} " for word in runtime.emulator),
        library=library.path,
        preloads=filter(None, [instruction_model() if runtime.traps else None, base_library_of(library.path)]),
        tile_request=ASK_FOR_TILES if subject.ran == "native" and host_has_tiles() else (),
        seconds=math.ceil(library.timeout),
        poison=POISON,
        earlier_calls=isinstance(subject, AfterEarlierCalls),
        buffers=[_placed(buffer, finding.layout, plan) for buffer in plan.buffers.values()],
        inits=[list(_statements(plan, step)) for step in inits],
        steps=[list(_statements(plan, step)) for step in (*plan.queries, *steps)],
        checks=list(_checks(finding, plan)),
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ParityError(f"--reproducers: cannot make the folder {folder}: {error.strerror}") from error
    with whole_or_nothing(folder / f"{stem}.c") as temporary:
        temporary.write_text(source + "\n")
    return folder / f"{stem}.c"
