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
from parity.ops.base import Case, Finding, Layout
from parity.overwrite import Output, OutputKind, check_outputs, starts_with, with_checksum, write_output
from parity.subjects.ggml_files import base_library_of
from parity.subjects.invocation import CallGrid, Invocation, NativeSubject
from parity.subjects.signature import Parameter, Struct, dtype_of

MOST_CHECKS = 8
C_TYPES = {"f": "float", "d": "double", "f32": "float", "f64": "double", "bool": "_Bool"}
READERS: dict[Format, str] = {F32: "from_f32", F16: "from_f16", BF16: "from_bf16"}
WORKSPACES = ("scratch", "packed")


def _c_string(text: str | Path) -> str:
    """`?` is escaped too, because of trigraphs."""
    return '"' + re.sub(rb'[^ -~]|["\\?]', lambda it: b"\\%03o" % it[0][0], os.fsencode(text)).decode() + '"'


def _c_comment(text: str) -> str:
    safe = re.sub(r"[^ -~]|\\", "_", text).replace("*/", "* /").replace("/*", "/ *").replace("??", "? ?")
    return "\n * ".join(textwrap.wrap(safe, 110))


def _c_double(value: float) -> str:
    return repr(float(value)).replace("nan", "NAN").replace("inf", "INFINITY")


def _c_type(parameter: Parameter) -> str:
    """A struct's is that of a pointer, unless it lies inside another."""
    value = parameter.value
    if isinstance(value, Struct):
        return _c_struct(value) if value.is_member else "void *"
    return "void *" if parameter.is_pointer else C_TYPES.get(parameter.width, f"{dtype_of(parameter.width)}_t")


def _c_struct(struct: Struct) -> str:
    return f"struct {{ {' '.join(f'{_c_type(it)} f{place};' for place, it in enumerate(struct.fields))} }}"


def _pointer(plan: Invocation, address: int) -> str:
    for role, buffer in plan.buffers.items():
        if 0 <= (offset := address - buffer.address) <= buffer.size:
            return f"{role}.at + {offset}" if offset else f"{role}.at"
    return "NULL"


def _literal(plan: Invocation, parameter: Parameter, values: Mapping[str, Any]) -> str:
    if isinstance(struct := parameter.value, Struct):
        fields = f"{{{', '.join(_literal(plan, it, values) for it in struct.fields)}}}"
        return fields if struct.is_member else f"&({_c_struct(struct)}){fields}"
    value: Any = parameter.argument(values)
    if parameter.is_pointer:
        return _pointer(plan, int(value))
    return _c_double(value) if parameter.kind in "fd" else str(int(value))


def _statements(plan: Invocation, step: CallGrid) -> Iterator[str]:
    parameters, roles = step.call.parameters, sorted(step.call.roles)
    types = ", ".join(map(_c_type, parameters)) or "void"
    returns = "void" if step.stored_at is None else C_TYPES[plan.kernel.returns]
    yield f"{returns} (*function)({types}) = ({returns} (*)({types}))find({_c_string(step.call.symbol)});"
    adds_up, latest = step.stored_at is not None and plan.kernel.adds_up(plan.case), None
    yield from ["double sum;"] * adds_up
    columns = np.broadcast_arrays(0 if step.stored_at is None else step.stored_at, *(step.values[it] for it in roles))
    for stored_at, *values in zip(*(it.flat for it in columns), strict=True):
        words = (_literal(plan, it, dict(zip(roles, values, strict=True))) for it in parameters)
        call = f"function({', '.join(words)})"
        if adds_up:
            call, latest = f"(sum {'+=' if stored_at == latest else '='} {call})", stored_at
        yield f"store({_pointer(plan, int(stored_at))}, (float){call});" if stored_at else f"{call};"


def _offsets(plan: Invocation) -> dict[str, Array]:
    """By the buffers that the kernel wrote, where each output lies in it, with the axes of its result."""
    op, written = plan.case.op, {}
    for role in (it for it in plan.kernel.holders if it in plan.arrangements):
        laid = plan.arrangements[role]
        blocks = np.broadcast_to(laid.offset(np.indices(laid.extents, sparse=True)), laid.extents)
        within = np.arange(laid.storage.format.block_bytes if op.writes_blocks else 1)
        written[role] = (blocks[..., None] + within).reshape(-1, laid.extents[-1] * len(within))
    gathered = op.gathered(plan.case, plan.kernel.knows, written)
    shapes = [plan.case.extents_of(it) for it in op.pieces] or [plan.case.out_extents]
    return {
        role: gathered[role].reshape(it)
        for role, it in zip(plan.kernel.holders, shapes, strict=True)
        if role in written
    }


def _where(plan: Invocation, case: Case, place: tuple[int, int]) -> tuple[str, tuple[int, ...]]:
    """The buffer that holds one output, and its index in that result."""
    marked = np.zeros(case.out_shape, bool)
    marked[place] = True
    pieces = zip(plan.kernel.holders, case.split(marked), strict=True)
    return next((role, first_place(it)) for role, it in pieces if it.any())


def _checks(finding: Finding, plan: Invocation) -> Iterator[str]:
    case, got, ideal = finding.case, finding.output, finding.ideal
    if finding.bad is None or got is None or ideal is None:
        return
    # Each way of being right, as the exact values and how far from them an output may lie.
    with np.errstate(all="ignore"):
        arithmetic = case.op.arithmetic(case, plan.kernel.x)
        bounds = [*arithmetic.bounds, *filter(None, [arithmetic.judge(got, ideal).bound])]
    tolerances = [(it.exact, it.allowed) for it in bounds] or [(ideal, np.zeros(ideal.shape))]
    offsets = _offsets(plan)
    for line, column in np.argwhere(finding.bad)[:MOST_CHECKS].tolist():
        place = line, column
        role, index = _where(plan, case, place)
        position, at, fmt = (
            _c_string(case.position(*place)),
            f"{role}.at + {offsets[role][index]}",
            plan.kernel.storages[role].format,
        )
        if got.dtype != np.float32:
            want = ideal[place][None].astype(fmt.dtype["value"]) if got.dtype.kind == "i" else ideal[place][None]
            yield f"expect_bits({position}, {at}, {want.itemsize}, {int(bits(want)[0]):#x});"
            continue
        ranges = sorted(
            {(float(exact[place]), float(allowed[place])) for exact, allowed in tolerances},
            key=lambda it: (np.float32(it[0]) != ideal[place], it),
        )
        ranges = [it for it in ranges if not abs(float(got[place]) - it[0]) <= it[1]]
        # Some faults show only over many outputs, each of which is inside its bound.
        ranges = ranges or [(float(ideal[place]), abs(float(got[place]) - float(ideal[place])) / 2)]
        listed = ", ".join(f"{{{_c_double(exact)}, {_c_double(allowed)}}}" for exact, allowed in ranges)
        yield f"expect({position}, {READERS[fmt]}({at}), {len(ranges)}, (range[]){{{listed}}});"


def _placed(buffer: Buffer, layout: Layout, plan: Invocation) -> dict[str, object]:
    """Where it lay between its guard pages, and what it held."""
    room = PAGE_BYTES * math.ceil((buffer.size + 4 * FENCE_BYTES) / PAGE_BYTES)
    position = layout.position_of(buffer.role)
    at_end = room - buffer.size - -(buffer.address + buffer.size) % mmap.PAGESIZE
    offset = {"end": at_end, "start": 0}.get(position, FENCE_BYTES + buffer.address % FENCE_BYTES)
    content = "" if (buffer.rows == POISON).all() else " ".join(f"0x{byte:02x}," for byte in buffer.rows.tobytes())
    *counts, row_bytes = buffer.rows.shape
    # Axes of one line, and rows that lie back to back, need no loop.
    loops = [it for it in zip(counts, buffer.rows.strides, strict=False) if it[0] > 1 and buffer.has_gaps]
    return {
        "role": buffer.role,
        "shape": (room, offset, row_bytes if loops else buffer.rows.size),
        "loops": [*loops, (0, 0)],
        "lines": [content[start : start + 108].rstrip() for start in range(0, len(content), 108)],
        "writable": buffer.role in (*plan.writable, *WORKSPACES),
    }


def _file_stem(kernel: str, build: str) -> str:
    """Two names that differ keep differing."""
    name = f"{kernel}.{build}"
    return re.sub(r"[^\w.-]|^[.-]", lambda it: f"%{ord(it[0]):02x}", name, flags=re.ASCII)[-200:]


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
    library, runtime, stem = subject.library, subject.library.build.runtime, _file_stem(result.kernel, result.build)
    if runtime.module:
        raise ParityError("it is a C program, which cannot load a WebAssembly module")
    plan, steps = Invocation(library, subject.kernel, finding.case, finding.layout), []
    with suppress(Crash):  # a size query that crashes is then the last step
        steps = [*plan.add_workspaces().packing, plan.calls()]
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
        buffers=[_placed(buffer, finding.layout, plan) for buffer in plan.buffers.values()],
        inits=[list(_statements(plan, step)) for step in inits],
        steps=[list(_statements(plan, step)) for step in (*plan.queries, *steps)],
        checks=list(_checks(finding, plan)),
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ParityError(f"--reproducers: cannot make the folder {folder}: {error.strerror}") from error
    output = _output(folder, stem)
    write_output(output, with_checksum(source + "\n", "/* {} */"))
    return output.path
