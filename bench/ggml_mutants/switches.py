"""Writes mutants into the source, each behind a switch.

A mutant is a copy of its function's whole body. So it compiles to what the edit alone would give, and the original
keeps its expressions, in which the compiler fuses the same multiplications and additions as before.
"""

import re

from bench.ggml_mutants.mutants import Mutant
from bench.ggml_mutants.rules import Place
from bench.ggml_mutants.source import descendants, text_of

NAME_IN_MESSAGE = re.compile(r"\(mutant (\w+)\)")
DEVICE_NAME = re.compile(rb'(ggml_backend_cpu_device_get_name\([^)]*\) \{\s*return )"CPU"')


def with_switches(file: str, original: bytes, mutants: dict[Mutant, Place]) -> bytes:
    """The text of `file` with those of the mutants that are in it. Its lines keep their numbers."""
    insertions = []
    for mutant, place in mutants.items():
        if mutant.file == file:
            (first_row, first_column), (last_row, end) = place.function.body.start_point, place.function.body.end_point
            switch = f'if (ggml_mutant == 0x{mutant.name})\n#line {first_row + 1} "{file} (mutant {mutant.name})"\n'
            otherwise = f' else {{\n#line {first_row + 1} "{file}"\n'
            insertions.append(
                (first_row, first_column + 1, switch.encode() + _body(mutant, place) + otherwise.encode())
            )
            insertions.append((last_row, end, b"}"))
    lines = original.split(b"\n")
    for row, column, text in sorted(insertions, reverse=True):
        lines[row] = lines[row][:column] + text + lines[row][column:]
    return DEVICE_NAME.sub(rb"\1ggml_mutant_device_name()", b"\n".join(lines))


def _body(mutant: Mutant, place: Place) -> bytes:
    body, lines = place.function.body, list(place.function.lines)
    (first_row, first_column), (last_row, end) = body.start_point, body.end_point
    lines[last_row] = lines[last_row][:end]
    changed = lines[place.row]
    lines[place.row] = changed[: place.column] + mutant.new.encode() + changed[place.column + len(mutant.old) :]
    labels = [text_of(node.children[0]) for node in descendants(body) if node.type == "labeled_statement"]
    own_labels = "".join(f"__label__ {label}; " for label in labels)
    return b"{" + own_labels.encode() + b"\n".join(lines[first_row : last_row + 1])[first_column + 1 :]
