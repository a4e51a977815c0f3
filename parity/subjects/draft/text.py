"""A draft as TOML. Whatever a symbol holds, it stays inside its string or its comment."""

import re
from collections.abc import Iterator
from pathlib import Path

from parity.errors import ParityError
from parity.files import whole_or_nothing
from parity.ops import OPS
from parity.subjects.draft.drafter import Draft
from parity.subjects.draft.entry import Entry
from parity.subjects.manifest import LARGEST_MANIFEST

HEADING = """\
# Drafted by `parity init`, from the functions' names and prototypes. Check each line marked `guess`.
# `args` lists the C arguments by role: w is the weights, x the input, and k the elements in a row."""
MOST_UNPLACED = 1000
LONGEST_COMMENT = 400


def _escaped(text: str) -> str:
    return "".join(it if it.isprintable() else f"\\U{ord(it):08x}" for it in text)


def _string(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise ParityError(f"A manifest is UTF-8, which {text!r} is not. Rename it.")
    return '"' + _escaped(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _key(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z0-9_-]+", text) else _string(text)


def _comment(text: str) -> str:
    return f"# {_escaped(text)[:LONGEST_COMMENT]}"


def _entry(entry: Entry) -> Iterator[str]:
    if entry.prototype:
        yield _comment(entry.prototype)
    keys = ", ".join(f"{key} = {_string(value)}" for key, value in entry.keys.items())
    guesses = "  " + _comment(f"guess: {'; '.join(entry.guesses)}") if entry.guesses else ""
    yield f"{_key(entry.name)} = {{ {keys} }}{guesses}"


def draft_text(draft: Draft) -> str:
    lines = [HEADING]
    if draft.init:
        lines.append(f"init = [{', '.join(map(_string, draft.init))}]  # guess: these must run first")
    lines += ["", "[builds]", *(f"{_key(label)} = {_string(path)}" for label, path in draft.builds.items())]
    for section in OPS:
        if entries := [entry for entry in draft.kernels if entry.section == section]:
            lines += ["", f"[{section}]", *(line for entry in entries for line in _entry(entry))]
    if draft.unplaced:
        lines += ["", "# Not placed. Give any that is a kernel a line above."]
        for it in sorted(draft.unplaced, key=lambda it: not it.why)[:MOST_UNPLACED]:
            described = it.prototype if it.prototype and it.symbol in it.prototype else it.symbol
            lines.append(_comment(f"  {described}{': ' * bool(it.why)}{it.why}"))
        if len(draft.unplaced) > MOST_UNPLACED:
            lines.append(f"#   and {len(draft.unplaced) - MOST_UNPLACED:,} more, which --json lists")
    text = "\n".join(lines) + "\n"
    if len(text.encode()) > LARGEST_MANIFEST:
        raise ParityError(f"{len(draft.kernels):,} kernels do not fit in a manifest of 1 MiB. List them with globs.")
    return text


def draft_summary(draft: Draft) -> str:
    guessed = sum(bool(entry.guesses) for entry in draft.kernels)
    summary = f"kernels: {len(draft.kernels)}, with a guess to check: {guessed}, other exports: {len(draft.unplaced)}"
    if not any(entry.prototype for entry in draft.kernels):
        summary += "\nOnly the names were known. Build with -g, and the arguments are read from the debug info."
    return summary


def save_draft(draft: Draft, path: Path, overwrite: bool = False) -> None:
    if path.is_file() and not overwrite:
        raise ParityError(f"{path} exists. Name another file, or give --force to replace it.")
    with whole_or_nothing(path) as temporary:
        temporary.write_text(draft_text(draft), encoding="utf-8")
