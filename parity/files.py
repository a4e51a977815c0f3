"""Output files that are written whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from parity.errors import ParityError


@contextmanager
def whole_or_nothing(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file that becomes `path` if the block succeeds, and is removed if not."""
    try:
        if path.is_dir():
            raise ParityError(f"cannot write {path}: it is a folder; name a file")
        if path.exists() and not path.is_file():
            yield path  # a rename would replace the pipe or device (/dev/null) itself
            return
        target = Path(os.path.realpath(path))  # write through a symbolic link
        temporary = target.with_name(f".parity-{secrets.token_hex(8)}{path.suffix[:16]}")
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())  # some file systems report a full disk only here
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise ParityError(
            f"cannot write {path}: {error.strerror or error}; check that its folder exists, is writable and has room"
        ) from error
