"""`-k` expressions, as in pytest: words joined by and, or, not and brackets. A word matches part of a name."""

import ast
import re
from collections.abc import Callable, Container, Iterable, Sequence

from parity.errors import ParityError, nearest

WORD = re.compile(r"[^\s()]+")
OPERATORS = ("and", "or", "not")
LONGEST_EXPRESSION = 2000
LONGEST_ADVICE = 300


def comma_list(values: Iterable[str] | None) -> list[str]:
    return [word.strip() for value in values or () for word in value.split(",") if word.strip()]


def any_of(expressions: Sequence[str] | None) -> str:
    """One expression for a repeated -k. It matches whatever any of them matches."""
    if not expressions or not all(expression.strip() for expression in expressions):
        return ""
    if len(expressions) == 1:
        return expressions[0]
    return " or ".join(f"({Selection(expression).expression})" for expression in expressions)


def selecting(*names: str) -> str:
    """An expression that matches whatever has all these names, however they are spelt."""
    words = [word.upper() if word in OPERATORS else word for name in names for word in WORD.findall(name)]
    while len(expression := " and ".join(words)) > LONGEST_EXPRESSION and len(words) > 1:
        words.pop()
    return expression[:LONGEST_EXPRESSION]


class Selection:
    def __init__(self, expression: str = "") -> None:
        self.expression = expression
        self._tree: ast.expr | None = None
        self.words = [word.lower() for word in WORD.findall(expression) if word not in OPERATORS]
        if len(expression) > LONGEST_EXPRESSION:
            raise ParityError(f"-k is longer than the limit of {LONGEST_EXPRESSION} characters.")
        if expression.strip():
            # Each word goes in a list, since Python would join two strings that stand side by side.
            source = WORD.sub(lambda word: word[0] if word[0] in OPERATORS else f"[{word[0].lower()!r}]", expression)
            try:
                self._tree = ast.parse(" ".join(source.split()), mode="eval").body
                self._value(self._tree, lambda word: None)
            except (SyntaxError, RecursionError) as error:
                raise ParityError(f"Cannot read -k {expression!r}. Join words with and, or, not.") from error

    def takes(self, *names: str) -> bool:
        text = " ".join(names).lower()
        return self._tree is None or bool(self._value(self._tree, lambda word: word in text))

    def require_matches(self, names: Iterable[str]) -> None:
        """Raises ParityError for a word that is in none of `names`. They are read only until every word is found."""
        unmatched, seen = self.words, set()
        for name in names if unmatched else ():
            unmatched = [word for word in unmatched if word not in name.lower()]
            if not unmatched:
                return
            seen.add(name)
        if unmatched:
            advice = nearest(unmatched[0], sorted(seen))[:LONGEST_ADVICE]
            raise ParityError(f"-k: {unmatched[0]!r} matches no name, so correct it or leave it out. {advice}")

    def may_take(self, *names: str, further: str | None = None, elsewhere: Container[str] = ()) -> bool:
        """Whether the expression may match these names, once more are known. False only if no further name could make
        it match. `further` holds all such names with an underscore, and no word of `elsewhere` is one."""
        text = " ".join(names).lower()

        def matches(word: str) -> bool | None:
            ruled_out = word in elsewhere or (further is not None and "_" in word and word not in further.lower())
            return word in text or (False if ruled_out else None)

        return self._tree is None or self._value(self._tree, matches) is not False

    def _value(self, node: ast.expr, matches: Callable[[str], bool | None]) -> bool | None:
        """Three-valued: None is "not known yet"."""
        match node:
            case ast.List([ast.Constant(str(word))]):
                return matches(word)
            case ast.UnaryOp(ast.Not(), operand):
                value = self._value(operand, matches)
                return None if value is None else not value
            case ast.BoolOp(operator, operands):
                values = [self._value(operand, matches) for operand in operands]
                deciding = isinstance(operator, ast.Or)
                return deciding if deciding in values else None if None in values else not deciding
        raise SyntaxError


EVERYTHING = Selection()
