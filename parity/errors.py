"""The error that users see."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import zip_longest

LONG_NAME = 6  # letters. In one so long, a single wrong letter is a typo


class ParityError(Exception):
    """A bad call or bad input. The message names the cause and the fix; the CLI exits 2."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known one, or else all of them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    if close:
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    return f"Choose from: {', '.join(by_lower_case.values())}."


def _is_misspelling(word: str, name: str) -> bool:
    """Names of different things are often a letter apart, as `relu` and `gelu` are, so this is strict."""
    ours, theirs = (
        re.sub(r"([a-z])\1", r"\1", re.sub("[-_. ]", "", spelling.lower())).removesuffix("s")
        for spelling in (word, name)
    )
    if ours == theirs:
        return True
    if ours[:1] != theirs[:1] or re.findall("[0-9_]", word) != re.findall("[0-9_]", name):
        return False
    start = next(place for place, (one, other) in enumerate(zip_longest(ours, theirs)) if one != other)
    left, right = ours[start:], theirs[start:]
    is_swap = left[:2] == right[:2][::-1] and left[2:] == right[2:]
    is_one_letter_off = left[1:] in (right, right[1:]) or left == right[1:]
    return is_swap or (is_one_letter_off and len(theirs) >= LONG_NAME)


def unsupported(kind: str, word: str, choices: Iterable[str]) -> str:
    """A message about an unknown op, key or role. It suggests no other, unless this is that one misspelt."""
    choices = list(dict.fromkeys(choices))
    if meant := get_close_matches(
        word.lower(), [choice for choice in choices if _is_misspelling(word, choice)], n=1, cutoff=0
    ):
        return f"unknown {kind} {word!r}. Did you mean {meant[0]!r}?"
    return f"the {kind} {word!r} is not supported. These are: {', '.join(choices)}."
