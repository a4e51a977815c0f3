"""Output files that are written whole or not at all, and input files that have a limit."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from parity.errors import ParityError

LOCK = ".lock"
LOCKS = f".parity-{'[0-9a-f]' * 16}*{LOCK}"


def read_at_most(path: Path, limit: int) -> bytes | None:
    """The file's content, or None if it has over `limit` bytes. A pipe or a device has no size to ask for."""
    with path.open("rb") as file:
        content = file.read(limit + 1)
    return content if len(content) <= limit else None


def _clear_abandoned(folder: Path) -> None:
    for lock in folder.glob(LOCKS):
        with suppress(OSError), lock.open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock.with_suffix("").unlink(missing_ok=True)
            lock.unlink()


@contextmanager
def _temporary_file(folder: Path, suffix: str) -> Iterator[Path]:
    """The system frees its lock however we die, so a later run can tell that it is abandoned.

    The lock is a file of its own, since a linker replaces the file that it is to write.
    """
    _clear_abandoned(folder)
    temporary = folder / f".parity-{secrets.token_hex(8)}{suffix}"
    lock = temporary.with_name(temporary.name + LOCK)
    with lock.open("xb") as file:
        try:
            with suppress(OSError):  # where there are no locks, nothing is cleared either
                fcntl.flock(file, fcntl.LOCK_EX)
            temporary.touch(exist_ok=False)
            yield temporary
        finally:
            temporary.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ParityError(
            f"cannot write {path}: {error.strerror or error}; check that its folder exists, is writable and has room"
        ) from error


def _file_behind(path: Path) -> Path:
    """The file that writing to `path` creates or replaces, through any symbolic links."""
    target = Path(os.path.realpath(path))
    # realpath takes `missing/..` for `.`, where the system finds no such path. That must not lead to an existing file.
    if target.exists():
        path.stat()
    return target


def require_creatable(path: Path) -> None:
    """Raises ParityError unless the folder of `path` takes a new file, as `whole_or_nothing` needs."""
    with _writing(path), _temporary_file(_file_behind(path).parent, ""):
        pass


@contextmanager
def whole_or_nothing(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file that becomes `path` if the block succeeds, and is removed if not."""
    with _writing(path):
        if path.is_dir():
            raise ParityError(f"cannot write {path}: it is a folder; name a file")
        if path.exists() and not path.is_file():
            yield path  # a rename would replace the pipe or device (/dev/null) itself
            return
        target = _file_behind(path)
        with _temporary_file(target.parent, path.suffix[:16]) as temporary:
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())  # some file systems report a full disk only here
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
