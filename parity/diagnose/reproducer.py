"""Writes a failing case as a C program that needs nothing but the library under test."""

import math
import mmap
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from parity.arrays import POISON, Array, bits, first_place
from parity.diagnose.earlier_calls import AfterEarlierCalls
from parity.errors import ParityError
from parity.files import require_creatable
from parity.formats import BF16, F16, F32, Format
from parity.judge.result import Result
from parity.native.buffers import FENCE_BYTES, Buffer
from parity.native.compile import instruction_model
from parity.native.process import PAGE_BYTES, Crash
from parity.native.targets import ASK_FOR_TILES, host_has_tiles
from parity.ops.base import Case, CSignature, Finding, Layout, position_text
from parity.overwrite import Output, OutputKind, check_outputs, starts_with, with_checksum, write_output
from parity.subjects.ggml_files import base_library_of
from parity.subjects.invocation import CallGrid, Invocation, NativeSubject
from parity.subjects.signature import Parameter, Struct, dtype_of

MAX_CHECKS = 8
C_TYPES = {"f": "float", "d": "double", "f32": "float", "f64": "double", "bool": "_Bool"}
READERS: dict[Format, str] = {F32: "from_f32", F16: "from_f16", BF16: "from_bf16"}
WORKSPACES = ("scratch", "packed")


def _c_string(text: str | Path) -> str:
    """A C string literal. `?` is escaped too, because of trigraphs."""
    return '"' + re.sub(rb'[^ -~]|["\\?]', lambda match: b"\\%03o" % match[0][0], os.fsencode(text)).decode() + '"'


def _c_comment(text: str) -> str:
    """The text, wrapped and without anything that could end a C comment."""
    safe = re.sub(r"[^ -~]|\\", "_", text).replace("*/", "* /").replace("/*", "/ *").replace("??", "? ?")
    return "\n * ".join(textwrap.wrap(safe, 110))


def _c_double(value: float) -> str:
    return repr(float(value)).replace("nan", "NAN").replace("inf", "INFINITY")


def _c_type(parameter: Parameter) -> str:
    """A parameter's type in C. A struct is passed by pointer, unless it lies inside another."""
    value = parameter.value
    if parameter.kind == "s":
        return "by_value"  # `_statements` declares it
    if isinstance(value, Struct):
        return _c_struct(value) if value.is_member else "void *"
    return "void *" if parameter.is_pointer else C_TYPES.get(parameter.width, f"{dtype_of(parameter.width)}_t")


def _c_struct(struct: Struct) -> str:
    return f"struct {{ {' '.join(f'{_c_type(field)} f{place};' for place, field in enumerate(struct.fields))} }}"


def _pointer(invocation: Invocation, address: int) -> str:
    """A C expression for an address in one of the call's buffers."""
    for role, buffer in invocation.buffers.items():
        if 0 <= (offset := address - buffer.address) <= buffer.size:
            return f"{role}.at + {offset}" if offset else f"{role}.at"
    return "NULL"


def _literal(invocation: Invocation, parameter: Parameter, values: Mapping[str, Any]) -> str:
    """A C expression for the argument of one parameter."""
    if isinstance(struct := parameter.value, Struct):
        fields = f"{{{', '.join(_literal(invocation, field, values) for field in struct.fields)}}}"
        if parameter.kind == "s":
            return f"(by_value){fields}"
        return fields if struct.is_member else f"&({_c_struct(struct)}){fields}"
    value: Any = parameter.argument(values)
    if parameter.is_pointer:
        return _pointer(invocation, int(value))
    return _c_double(value) if parameter.kind in "fd" else str(int(value))


def _statements(invocation: Invocation, step: CallGrid) -> Iterator[str]:
    """The C statements that look up a step's function and make each of its calls."""
    parameters, roles = step.call.parameters, sorted(step.call.roles)
    types = ", ".join(map(_c_type, parameters)) or "void"
    returns = "void" if step.stored_at is None else C_TYPES[invocation.kernel.returns]
    for parameter in parameters:
        if parameter.kind == "s" and isinstance(parameter.value, Struct):
            yield f"typedef {_c_struct(parameter.value)} by_value;"
    yield f"{returns} (*function)({types}) = ({returns} (*)({types}))find({_c_string(step.call.symbol)});"
    adds_up, summed_at = step.stored_at is not None and invocation.kernel.adds_up(invocation.case), None
    if adds_up:
        yield "double sum;"
    columns = np.broadcast_arrays(
        0 if step.stored_at is None else step.stored_at, *(step.values[role] for role in roles)
    )
    for stored_at, *values in zip(*(column.flat for column in columns), strict=True):
        words = (_literal(invocation, parameter, dict(zip(roles, values, strict=True))) for parameter in parameters)
        call = f"function({', '.join(words)})"
        if adds_up:
            call, summed_at = f"(sum {'+=' if stored_at == summed_at else '='} {call})", stored_at
        yield f"store({_pointer(invocation, int(stored_at))}, (float){call});" if stored_at else f"{call};"


def _offsets(invocation: Invocation) -> dict[str, Array]:
    """For each buffer that the kernel wrote, the byte offset of each output, shaped like that result."""
    op, written = invocation.case.op, {}
    for role in (holder for holder in invocation.kernel.buffers.holders if holder in invocation.arrangements):
        arrangement = invocation.arrangements[role]
        blocks = np.broadcast_to(arrangement.offset(np.indices(arrangement.extents, sparse=True)), arrangement.extents)
        within = np.arange(arrangement.storage.format.block_bytes if op.writes_blocks else 1)
        written[role] = (blocks[..., None] + within).reshape(-1, arrangement.extents[-1] * len(within))
    gathered = CSignature.of(op).gathered(invocation.case, invocation.kernel.knows, written)
    shapes = [piece.extents(invocation.case.sizes) for piece in op.pieces] or [invocation.case.out_extents]
    return {
        role: gathered[role].reshape(shape)
        for role, shape in zip(invocation.kernel.buffers.holders, shapes, strict=True)
        if role in written
    }


def _where(invocation: Invocation, case: Case, place: tuple[int, int]) -> tuple[str, tuple[int, ...]]:
    """The buffer that holds one output, and its index in that result."""
    marked = np.zeros(case.out_shape, bool)
    marked[place] = True
    pieces = zip(invocation.kernel.buffers.holders, case.split(marked), strict=True)
    return next((role, first_place(piece)) for role, piece in pieces if piece.any())


def _checks(finding: Finding, invocation: Invocation) -> Iterator[str]:
    """C statements that test the first few wrong outputs against their right values."""
    case, got, ideal = finding.case, finding.output, finding.ideal
    if finding.bad is None or got is None or ideal is None:
        return
    # Each way of being right, as the exact values and how far from them an output may lie.
    with np.errstate(all="ignore"):
        arithmetic = case.op.arithmetic(case, invocation.kernel.x)
        bounds = [*arithmetic.bounds, *filter(None, [arithmetic.judge(got, ideal).bound])]
    tolerances = [(bound.exact, bound.allowed) for bound in bounds] or [(ideal, np.zeros(ideal.shape))]
    offsets = _offsets(invocation)
    for line, column in np.argwhere(finding.bad)[:MAX_CHECKS].tolist():
        place = line, column
        role, index = _where(invocation, case, place)
        position, at = _c_string(position_text(case, *place)), f"{role}.at + {offsets[role][index]}"
        fmt = invocation.kernel.buffers.storages[role].format
        if got.dtype != np.float32:
            want = ideal[place][None].astype(fmt.dtype["value"]) if got.dtype.kind == "i" else ideal[place][None]
            yield f"expect_bits({position}, {at}, {want.itemsize}, {int(bits(want)[0]):#x});"
            continue
        ranges = sorted(
            {(float(exact[place]), float(allowed[place])) for exact, allowed in tolerances},
            key=lambda interval: (np.float32(interval[0]) != ideal[place], interval),
        )
        ranges = [(exact, allowed) for exact, allowed in ranges if not abs(float(got[place]) - exact) <= allowed]
        # Some faults show only over many outputs, each of which is inside its bound.
        ranges = ranges or [(float(ideal[place]), abs(float(got[place]) - float(ideal[place])) / 2)]
        listed = ", ".join(f"{{{_c_double(exact)}, {_c_double(allowed)}}}" for exact, allowed in ranges)
        yield f"expect({position}, {READERS[fmt]}({at}), {len(ranges)}, (range[]){{{listed}}});"


def _placed(buffer: Buffer, layout: Layout, invocation: Invocation) -> dict[str, object]:
    """What the template needs to put a buffer where it lay between its guard pages, with what it held."""
    room = PAGE_BYTES * math.ceil((buffer.size + 4 * FENCE_BYTES) / PAGE_BYTES)
    position = layout.position_of(buffer.role)
    at_end = room - buffer.size - -(buffer.address + buffer.size) % mmap.PAGESIZE
    offset = {"end": at_end, "start": 0}.get(position, FENCE_BYTES + buffer.address % FENCE_BYTES)
    content = "" if (buffer.rows == POISON).all() else " ".join(f"0x{byte:02x}," for byte in buffer.rows.tobytes())
    *counts, row_bytes = buffer.rows.shape
    # Axes of one line, and rows that lie back to back, need no loop.
    loops = [
        (count, stride)
        for count, stride in zip(counts, buffer.rows.strides, strict=False)
        if count > 1 and buffer.has_gaps
    ]
    return {
        "role": buffer.role,
        "shape": (room, offset, row_bytes if loops else buffer.rows.size),
        "loops": [*loops, (0, 0)],
        "lines": [content[start : start + 108].rstrip() for start in range(0, len(content), 108)],
        "writable": buffer.role in (*invocation.writable, *WORKSPACES),
    }


def _file_stem(kernel: str, build: str) -> str:
    """A safe file name for a kernel and build. Escaping keeps different names apart."""
    name = f"{kernel}.{build}"
    return re.sub(r"[^\w.-]|^[.-]", lambda match: f"%{ord(match[0]):02x}", name, flags=re.ASCII)[-200:]


def _output(folder: Path, stem: str) -> Output:
    start = rb"/\* .*\./repro\n \*\n \* An argument names another build of the library\."
    return Output("--reproducers", folder / f"{stem}.c", OutputKind("a reproducer", starts_with(start), is_text=True))


def check_reproducers(folder: Path, kernels_and_builds: Iterable[tuple[str, str]]) -> None:
    """Raises ParityError unless a reproducer could be saved for each. It makes no folder, since none may fail."""
    nearest_existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest_existing.is_dir():
        raise ParityError(f"cannot write in {folder} for --reproducers: {nearest_existing} is not a folder.")
    require_creatable(nearest_existing / "reproducer.c")
    outputs = (_output(folder, _file_stem(kernel, build)) for kernel, build in kernels_and_builds)
    check_outputs(output for output in outputs if os.path.lexists(output.path))


def save_reproducer(finding: Finding, subject: NativeSubject, result: Result, folder: Path) -> Path:
    """Writes the C program for a finding into `folder`, and returns its path."""
    library, runtime, stem = subject.library, subject.library.build.runtime, _file_stem(result.kernel, result.build)
    if runtime.module:
        raise ParityError("it is a C program, which cannot load a WebAssembly module")
    invocation, steps = Invocation(library, subject.kernel, finding.case, finding.layout), []
    with suppress(Crash):  # a size query that crashes is then the last step
        steps = [*invocation.add_workspaces().packing, invocation.calls()]
    inits = [CallGrid(call, []) for call in library.init]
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
        buffers=[_placed(buffer, finding.layout, invocation) for buffer in invocation.buffers.values()],
        inits=[list(_statements(invocation, step)) for step in inits],
        steps=[list(_statements(invocation, step)) for step in (*invocation.queries, *steps)],
        checks=list(_checks(finding, invocation)),
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ParityError(f"--reproducers: cannot make the folder {folder}: {error.strerror}") from error
    output = _output(folder, stem)
    write_output(output, with_checksum(source + "\n", "/* {} */"))
    return output.path
