"""The functions of ggml's CPU backend, as the compiler sees them after conditional compilation."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser

LINE_MARKER = re.compile(r'\s*# (\d+) "([^"]+)"')
# These macros stand where C++ allows no name, so the parser gets spaces in their place.
BARE_MACROS = re.compile(rb"\b(GGML_TENSOR_\w*LOCALS\w*(\(.*\))?|GGML_RESTRICT|NOINLINE)")


@dataclass(frozen=True, eq=False)
class Function:
    file: str  # under ggml/src/ggml-cpu
    name: str
    owner: str  # the class of a method, or ""
    body: Node
    lines: list[bytes]  # the whole file's, empty where they are not compiled

    @property
    def path(self) -> str:
        return f"{self.file}:{self.owner}:{self.name}"

    @cached_property
    def names(self) -> set[str]:
        """Every name in the body. A function that is passed to a template may parse as a type."""
        return {text_of(node) for node in descendants(self.body) if node.type.endswith("identifier")}


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


def descendants(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from descendants(child)


def compiled_lines(preprocessed: str, folder: Path) -> dict[str, list[bytes]]:
    """Splits the output of `gcc -E -fdirectives-only` into the files under `folder`, each line at its own number."""
    files: dict[Path, dict[int, str]] = defaultdict(dict)
    current, number = Path(), 0
    for line in preprocessed.split("\n"):
        if marker := LINE_MARKER.match(line):
            current, number = Path(marker[2]), int(marker[1])
            continue
        if line:
            files[current][number] = line
        number += 1
    return {
        str(path.resolve().relative_to(folder)): [lines.get(row + 1, "").encode() for row in range(max(lines))]
        for path, lines in files.items()
        if path.resolve().is_relative_to(folder)
    }


def functions_of(file: str, lines: list[bytes]) -> Iterator[Function]:
    text = BARE_MACROS.sub(lambda macro: b" " * len(macro[0]), b"\n".join(lines))
    for node in descendants(Parser(Language(tree_sitter_cpp.language())).parse(text).root_node):
        body, declarator = node.child_by_field_name("body"), node.child_by_field_name("declarator")
        if node.type == "function_definition" and body and declarator:
            name = next((text_of(part) for part in descendants(declarator) if part.type.endswith("identifier")), "")
            yield Function(file, name, _owner(node), body, lines)


def _owner(function: Node) -> str:
    node = function.parent
    while node and node.type not in ("class_specifier", "struct_specifier"):
        node = node.parent
    name = node.child_by_field_name("name") if node else None
    return text_of(name) if name else ""
