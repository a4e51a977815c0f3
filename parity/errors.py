"""The error that users see."""

from collections.abc import Iterable
from difflib import get_close_matches


class ParityError(Exception):
    """A bad call or bad input. The message names the cause and the fix; the CLI exits 2."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known one, or else all of them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    if close:
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    return f"Choose from: {', '.join(by_lower_case.values())}."
