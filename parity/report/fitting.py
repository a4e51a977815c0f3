"""Breaks the lines of any view so that they fit the terminal. A command to copy is never broken."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from rich.cells import cell_len
from rich.style import Style
from rich.text import Text

PIPED_WIDTH, LEAST_WIDTH = 120, 40
COMMAND = Style(meta={"command": True})  # marks text that must stay on one line
WORD = re.compile(r"(?:`[^`]*`|\S)+")  # a command between backticks counts as one word
COLUMN_GAP = re.compile(r" {2,}")
LEAST_MARGIN = 2  # so that a name at the start of a continued line cannot pass for a line of ours


def terminal_width() -> int:
    """The columns that standard output has, or that COLUMNS asks for."""
    if os.environ.get("COLUMNS", "").isdecimal():
        return max(LEAST_WIDTH, int(os.environ["COLUMNS"]))
    with suppress(OSError, ValueError, AttributeError):
        return max(LEAST_WIDTH, os.get_terminal_size(sys.stdout.fileno()).columns or PIPED_WIDTH)
    return PIPED_WIDTH


def _margin(line: str, width: int) -> int:
    """Where a continued line starts: under the last column that begins in the left half of the screen."""
    starts = (cell_len(line[: gap.end()]) for gap in COLUMN_GAP.finditer(line))
    return max([LEAST_MARGIN, *(start for start in starts if start <= width // 2)])


def _broken(line: Text, width: int) -> Iterator[Text]:
    text = line.plain
    if cell_len(text) <= width or any(span.style == COMMAND for span in line.spans):
        yield line
        return
    margin = _margin(text, width)
    indent, start, end = 0, 0, 0  # of the piece that is being filled
    for word in WORD.finditer(text):
        is_too_long = indent + cell_len(text[start : word.end()]) > width
        if is_too_long and indent + cell_len(text[start : word.start()]) > margin:
            yield Text(" " * indent) + line[start:end]
            indent, start = margin, word.start()
        end = word.end()
    yield Text(" " * indent) + line[start:end]


def fitted(view: Text, width: int) -> Text:
    """The view with each long line broken between words. A word that is too long, such as a path, stays whole."""
    return Text("\n").join(piece for line in view.split("\n", allow_blank=True) for piece in _broken(line, width))
