"""The rule for every path that a user names as an output.

An output may create a file, or replace an empty file or an earlier output of its own kind. It may also go to a pipe or
a terminal. Anything else is refused before the work starts.
"""

import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from parity.errors import ParityError
from parity.files import read_at_most, require_creatable, whole_or_nothing

HEAD_BYTES = 1 << 16  # enough to recognise any of our files, however large the file is
LARGEST_EDITABLE = 256 << 20
CHECKSUM_LABEL = "parity checksum: "
CHECKSUM_LINE = re.compile(rf"^[^\w\n]+{CHECKSUM_LABEL}([0-9a-f]{{16}})\b.*\n?".encode(), re.MULTILINE)
STANDARD_STREAMS = (1, 2)


@dataclass(frozen=True)
class OutputKind:
    name: str  # for messages, like "a trace"
    recognises: Callable[[Path], bool]  # whether parity wrote this file as such an output
    is_text: bool = False  # `write_output` writes it, so it can join standard output


@dataclass(frozen=True)
class Output:
    option: str  # as the user spells it, like "--json"
    path: Path
    kind: OutputKind


def starts_with(pattern: bytes) -> Callable[[Path], bool]:
    """A test of a file's first bytes against a regular expression, in which `.` matches any byte."""

    def recognises(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(HEAD_BYTES), re.DOTALL))

    return recognises


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def with_checksum(text: str, comment: str) -> str:
    """For an output that people edit: adds a last line that shows later whether they did. `comment` is like "# {}"."""
    return text + comment.format(CHECKSUM_LABEL + checksum(_encoded(text))) + "\n"


def _was_edited(path: Path) -> bool:
    if (content := read_at_most(path, LARGEST_EDITABLE)) is None:
        return False
    line = CHECKSUM_LINE.search(content)
    return bool(line and line[1].decode() != checksum(content[: line.start()] + content[line.end() :]))


def _standard_stream(path: Path) -> int | None:
    """The descriptor of standard output or standard error, if `path` leads to the same file."""
    for descriptor in STANDARD_STREAMS:
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _is_stream(output: Output) -> bool:
    """Whether writing to it replaces nothing. Any number of outputs may share such a path."""
    with suppress(OSError):
        mode = output.path.stat().st_mode
        if stat.S_ISCHR(mode) or stat.S_ISFIFO(mode):
            return True
    return output.kind.is_text and _standard_stream(output.path) is not None


def _identity(path: str | Path) -> object:
    """Equal for all the names of one file, through symbolic and hard links, and also before it exists."""
    try:
        status = Path(path).stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _why_not_replaceable(path: Path, kind: OutputKind) -> str | None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        return "it is a folder"
    if not stat.S_ISREG(mode):
        return "it is a disk or a socket"
    # Root passes os.access on any file, so the permission bits are read too.
    if not (mode & 0o222 and os.access(path, os.W_OK)):
        return "it is read-only"
    if read_at_most(path, 0) is not None:
        return None
    if not kind.recognises(path):
        return f"it exists, and is not {kind.name} that parity wrote"
    if kind.is_text and _was_edited(path):
        return "it was edited after parity wrote it"
    return None


def check_outputs(outputs: Iterable[Output], inputs: Iterable[str | Path | None] = ()) -> None:
    """Raises ParityError unless every output may be written. `inputs` are the paths that the same command reads."""
    taken = {_identity(path): "it is also an input of this command" for path in inputs if path}
    for output in outputs:
        path, identity = output.path, _identity(output.path)
        if _is_stream(output) and not (identity in taken and path.is_file()):
            continue
        try:
            why = taken.get(identity) or _why_not_replaceable(path, output.kind)
        except OSError as error:
            why = error.strerror or str(error)
        if why:
            raise ParityError(f"cannot write {path} for {output.option}: {why}. Name another file.")
        require_creatable(path)
        taken[identity] = f"{output.option} names it too"


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def write_output(output: Output, text: str) -> None:
    """Writes a text output whole. The rule is applied again, since a file may have appeared during the work."""
    check_outputs([output])
    # In `--markdown /dev/stdout >> log`, a new file would replace the log.
    if descriptor := _standard_stream(output.path):
        with suppress(BrokenPipeError), open(descriptor, "wb", closefd=False) as stream:
            stream.write(_encoded(text))
        return
    with whole_or_nothing(output.path) as temporary:
        temporary.write_bytes(_encoded(text))
