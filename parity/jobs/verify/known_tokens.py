"""Where llama.cpp's tokenizers are known to differ from the originals, whatever the GGUF says.

Each difference is a rewrite of the text. It explains a text only if the rewritten one gives exactly the other tokens.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class KnownDifference:
    detail: str
    rewrite: Callable[[str, Sequence[str]], str]  # takes a text, and the special tokens
    is_by_llama: bool  # llama.cpp acts as if the text were rewritten; otherwise the original does


def _composed(text: str, _: Sequence[str]) -> str:
    return unicodedata.normalize("NFC", text)


def _without_spacing_parts(text: str, _: Sequence[str]) -> str:
    """llama.cpp strips accents by keeping each character's first part, unless that is any kind of mark."""

    def kept(character: str) -> str:
        first, *rest = list(unicodedata.normalize("NFD", character))
        if unicodedata.category(first) in ("Mc", "Me"):
            return ""
        return character if all(unicodedata.category(part) == "Mn" for part in rest) else first

    return "".join(map(kept, text))


def _with_space_prefixes(text: str, special: Sequence[str]) -> str:
    """Both put a space before the first word. llama.cpp also puts one before a space, and after a special token."""
    pattern = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "$^"
    first, *rest = re.split(f"({pattern})", text)
    rest[1::2] = [f" {part}" if part else "" for part in rest[1::2]]
    return "".join([f" {first}" if first.startswith((" ", "\u2581")) else first, *rest])


# By the value of tokenizer.ggml.model.
KNOWN_DIFFERENCES = {
    "gpt2": KnownDifference("llama.cpp does not normalize text to NFC", _composed, False),
    "bert": KnownDifference(
        "llama.cpp strips vowel signs and parts of Hangul syllables as accents", _without_spacing_parts, True
    ),
    "llama": KnownDifference(
        "llama.cpp adds a space after a special token, and before a leading space", _with_space_prefixes, True
    ),
}
