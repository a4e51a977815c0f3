"""A draft as TOML. Whatever a symbol holds, it stays inside its string or its comment."""

from collections.abc import Iterator
from pathlib import Path

from parity.errors import ParityError
from parity.init.entry import Draft, Entry
from parity.ops import OPS
from parity.overwrite import Output, OutputKind, starts_with, with_checksum, write_output
from parity.subjects.manifest import LARGEST_MANIFEST
from parity.subjects.manifest_values import escaped, toml_key, toml_string, toml_value

HEADINGS = {
    False: "# Drafted by `parity init`, from the functions' names and prototypes. Check each line marked `guess`.\n"
    "# A line that they do not settle is commented out: mend it, or let `parity init --probe` try it.",
    True: "# Drafted by `parity init --probe`, which ran each function.\n"
    "# A line that did not compute its op is commented out. If it describes its function, enable it: that has a bug.",
}
DRAFT = OutputKind("a draft", starts_with(rb"# Drafted by `parity init( --probe)?`, "), is_text=True)
LEGEND = "# `args` lists the C arguments by role: w is the weights, x the input, and k the elements in a row."
MOST_UNPLACED, MOST_NAMED = 1000, 20
LONGEST_COMMENT = 400


def _comment(text: str) -> str:
    return f"# {escaped(text)[:LONGEST_COMMENT]}"


def _entry(entry: Entry) -> Iterator[str]:
    if entry.prototype:
        yield _comment(entry.prototype)
    line = f"{toml_key(entry.name)} = {toml_value(entry.keys)}"
    remark = entry.why or entry.note or (entry.guesses and f"guess: {'; '.join(entry.guesses)}")
    yield ("# " if entry.why else "") + line + (f"  {_comment(remark)}" if remark else "")


def draft_text(draft: Draft) -> str:
    lines = [HEADINGS[draft.probed], LEGEND]
    if draft.init:
        lines.append(f"init = [{', '.join(map(toml_string, draft.init))}]  # guess: these must run first")
    lines += ["", "[builds]", *(f"{toml_key(label)} = {toml_string(path)}" for label, path in draft.builds.items())]
    for section in OPS:
        if entries := [entry for entry in (*draft.kernels, *draft.commented) if entry.section == section]:
            lines += ["", f"[{section}]", *(line for entry in entries for line in _entry(entry))]
    if draft.unplaced:
        lines += ["", "# Not placed. Give any that is a kernel a line above."]
        for unplaced in sorted(draft.unplaced, key=lambda entry: not entry.why)[:MOST_UNPLACED]:
            described = (
                unplaced.prototype if unplaced.prototype and unplaced.symbol in unplaced.prototype else unplaced.symbol
            )
            lines.append(_comment(f"  {described}{(': ' if unplaced.why else '')}{unplaced.why}"))
        if len(draft.unplaced) > MOST_UNPLACED:
            lines.append(f"#   and {len(draft.unplaced) - MOST_UNPLACED:,} more, which --json lists")
    text = with_checksum("\n".join(lines) + "\n\n", "# {}")
    if len(text.encode()) > LARGEST_MANIFEST:
        raise ParityError(f"{len(draft.kernels):,} kernels do not fit in a manifest of 1 MiB. List them with globs.")
    return text


def draft_summary(draft: Draft) -> str:
    lines = [
        f"kernels: {len(draft.kernels)}, commented out: {len(draft.commented)}, other exports: {len(draft.unplaced)}"
    ]
    if draft.commented and draft.probed:
        names = ", ".join(escaped(entry.name) for entry in draft.commented[:MOST_NAMED])
        more = ", ..." if len(draft.commented) > MOST_NAMED else ""
        lines.append(f"Not checked until you enable them, and each may have a bug: {names}{more}")
    elif draft.commented:
        lines.append("Each has its reason beside it. With --probe, they are run to find out how to call them.")
    if not any(entry.prototype for entry in (*draft.kernels, *draft.commented)):
        is_module = any(path.endswith(".wasm") for path in draft.builds.values())
        how = "Draft from a native build with -g" if is_module else "Build with -g"
        lines.append(f"Only the names were known. {how}, and the arguments are read from the debug info.")
    return "\n".join(lines)


def save_draft(draft: Draft, path: Path) -> None:
    write_output(Output("-o", path, DRAFT), draft_text(draft))
