"""The prompt of a trace, from `--prompt`, `--prompt-file` or `--tokens`."""

import io
import json
import os
import shlex
from pathlib import Path

from parity.errors import ParityError


def parse_prompt(text: str | None, token_ids: str | None, file: Path | None = None) -> str | tuple[int, ...]:
    """The text or the token ids to run. Exactly one of the three options must be given."""
    match text, token_ids, file:
        case str(), None, None:
            return _literal_text(text)
        case None, str(), None:
            return _token_ids(token_ids)
        case None, None, Path():
            return _text_of_file(file)
    raise ParityError("give one of --prompt TEXT, --prompt-file FILE and --tokens IDS")


def _literal_text(text: str) -> str:
    # pathlib would raise for a text that is too long to be a path.
    if os.path.isfile(text):  # noqa: PTH113
        raise ParityError(
            f"--prompt takes the text itself, and {text!r} is a file; give --prompt-file {shlex.quote(text)}. "
            "If you did mean those words, put them in a file"
        )
    return text


def _token_ids(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(word) for word in text.strip().strip("[]").replace(",", " ").split())
    except ValueError:
        raise ParityError(f"--tokens is {text[:80]!r}; give token ids, like 1,504,338") from None


def _text_of_file(path: Path) -> str:
    """The text without a byte order mark, with LF line ends and, as llama.cpp's -f, without one final newline."""
    try:
        data = path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().removesuffix("\n")
    except OSError as error:
        raise ParityError(f"cannot read --prompt-file {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ParityError(f"--prompt-file {path} is not Unicode text at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise ParityError(f"--prompt-file {path} is not text, since it has a zero byte; save it as UTF-8")
    if not text:
        raise ParityError(f"--prompt-file {path} is empty")
    return text
