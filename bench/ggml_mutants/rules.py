"""The places in a function where one token can be changed, and what it can be changed to."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tree_sitter import Node

from bench.ggml_mutants.source import Function, descendants, text_of
from tests.mutants.mutator import BINARY, NAMES

NO_COMPUTATION = re.compile(r"(?i)\w*(assert|abort|unused|print|prefetch|log_)\w*")
LEFT_ALONE = ("array_declarator", "template_argument_list", "static_assert_declaration", "ERROR")
TEST_OF_A_TYPE = re.compile(r"[=!]= GGML_TYPE_")
INDEX_SIZE_OR_STRIDE = re.compile(r"(i|ne|nb)[a-z]?\d+")
INTEGER = re.compile(r"(0x[\da-f]+|\d+)([ul]*)", re.IGNORECASE)

SIMILAR_FUNCTIONS = NAMES | {
    "sinf": ["cosf"], "cosf": ["sinf"], "expf": ["exp2f"], "expm1f": ["expf"], "logf": ["log2f"], "log1pf": ["logf"],
    "tanhf": ["erff"], "erff": ["tanhf"], "sqrtf": ["cbrtf"], "fminf": ["fmaxf"], "fmaxf": ["fminf"],
    "floorf": ["truncf"], "ceilf": ["truncf"], "truncf": ["floorf"], "roundf": ["rintf"],
}  # fmt: skip


class Place(NamedTuple):
    function: Function
    row: int  # from 0
    column: int
    old: str
    replacements: list[str]


def places_in(function: Function) -> list[Place]:
    variables = {text_of(node) for node in descendants(function.body) if node.type == "identifier"}
    return [
        Place(function, token.start_point[0], token.start_point[1], text_of(token), replacements)
        for token in _tokens(function.body)
        if (replacements := _replacements(token, variables))
    ]


def _tokens(node: Node) -> Iterator[Node]:
    """Leaves out assertions, the lengths of arrays, and the tests that choose a function by a tensor's type."""
    callee = node.child_by_field_name("function")
    if node.type in LEFT_ALONE or (callee and NO_COMPUTATION.fullmatch(text_of(callee))):
        return
    if node.type == "binary_expression" and TEST_OF_A_TYPE.search(text_of(node)):
        return
    if not node.children:
        yield node
    for child in node.children:
        if child != node.child_by_field_name("declarator") or child.type == "init_declarator":
            yield from _tokens(child)


def _replacements(token: Node, variables: set[str]) -> list[str]:
    assert token.parent
    text = text_of(token)
    if token.type == "number_literal":
        return _other_numbers(text)
    if token.parent.type in ("binary_expression", "assignment_expression") and not token.is_named:
        return BINARY.get(text, [])
    if token.type == "identifier" and token == token.parent.child_by_field_name("function"):
        return SIMILAR_FUNCTIONS.get(text, [])
    if token.type == "identifier":
        return sorted(other for other in variables if _are_confusable(text, other))
    return []


def _other_numbers(text: str) -> list[str]:
    if integer := INTEGER.fullmatch(text.removeprefix("-")):
        value = int(text.removesuffix(integer[2]), 0)
        return [f"({other}{integer[2]})" for other in (value + 1, value - 1)]
    return [f"(2*{text})" if re.search("[1-9]", text) else f"(1+{text})"]


def _are_confusable(name: str, other: str) -> bool:
    """Such as nb01 and nb1, i02 and i12, or KH and KW."""
    if name == other or len(name) == 1:
        return False
    first, second = INDEX_SIZE_OR_STRIDE.fullmatch(name), INDEX_SIZE_OR_STRIDE.fullmatch(other)
    if first and second:
        return first[1] == second[1]
    return name[:-1] == other[:-1]
