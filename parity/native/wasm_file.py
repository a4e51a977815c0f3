"""The little of WebAssembly's binary format that is needed without wasmtime, or before it."""

from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

from parity.errors import ParityError

MAGIC, VERSION = b"\0asm", b"\1\0\0\0"
MEMORY_SECTION, EXPORT_SECTION = 5, 7
FUNCTION = 0
HAS_MAXIMUM = 1
MOST_PAGES = 1 << 16


def _number(stream: BytesIO) -> int:
    """LEB128: seven bits a byte, the lowest first."""
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = stream.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("a number does not end")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encoded(value >> 7)


def _sections(module: bytes) -> Iterator[tuple[int, bytes]]:
    stream = BytesIO(module)
    if stream.read(8) != MAGIC + VERSION:
        raise ValueError("it is a component, or of a later version")
    while kind := stream.read(1):
        size = _number(stream)
        if len(content := stream.read(size)) < size:
            raise ValueError("it is cut short")
        yield kind[0], content


def exported_functions(path: Path) -> tuple[str, ...]:
    names = []
    try:
        stream = BytesIO(dict(_sections(path.read_bytes())).get(EXPORT_SECTION, b"\0"))
        for _ in range(_number(stream)):
            name, kind, _index = stream.read(_number(stream)).decode(), _number(stream), _number(stream)
            if kind == FUNCTION:
                names.append(name)
    except (ValueError, OverflowError) as error:
        raise ParityError(f"{path} is not a WebAssembly module that can be read ({error}).") from error
    return tuple(sorted(names))


def with_growing_memory(module: bytes) -> bytes:
    """The same module, with the largest limit on its memory. A case's buffers have to fit into it."""
    parts = [MAGIC + VERSION]
    for kind, content in _sections(module):
        stream = BytesIO(content)
        if kind == MEMORY_SECTION and _number(stream) == 1 and (flags := _number(stream)) & HAS_MAXIMUM:
            content = b"".join(map(_encoded, (1, flags, _number(stream), MOST_PAGES)))
        parts += [bytes([kind]), _encoded(len(content)), content]
    return b"".join(parts)
