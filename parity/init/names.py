"""What a function's name says of it."""

import re
from dataclasses import dataclass, replace
from typing import Self

from parity.formats import FORMATS, Format
from parity.init.op_names import Spelling, names_of
from parity.ops import OPS
from parity.ops.base import CSignature, Op

# Short for a type, and so only a guess.
BARE = {"q2": "Q2_K", "q3": "Q3_K", "q4": "Q4_0", "q5": "Q5_0", "q6": "Q6_K", "q8": "Q8_0"}
SPELLINGS = {
    **{name.lower().replace("_", ""): name for name, fmt in FORMATS.items() if fmt.dot_type or name[0] == "Q"},
    **{"fp32": "F32", "float32": "F32", "float": "F32", "floats": "F32"},
    **{"fp16": "F16", "float16": "F16", "half": "F16", "bfloat16": "BF16"},
    **BARE,
}
# A type may have a break after any letter, but does not take its first from the word before: nt_q2_0 is no TQ2_0.
_ANY_SPELLING = "|".join(
    "(?!(?<=[a-z])._)" + "_?".join(spelling) for spelling in sorted(SPELLINGS, key=len, reverse=True)
)
# A type ends at the end of a word, after the M of Q4_K_M, or where another begins, as in q4kxq8k.
TYPE = re.compile(rf"({_ANY_SPELLING})(?:(?<=k)_?[sml])?(?:$|_|x?(?=[qf][0-9]|_))")
WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[^A-Za-z0-9]+")

OP_SPELLINGS = sorted(
    ((op, spelling) for op in OPS.values() for spelling in names_of(op).spellings), key=lambda pair: pair[1].precedence
)
# Functions that are no kernel. The first that fits decides.
KINDS = {
    "packed_size": r"(pre|re)?pack(ed)?_(.*_)?(size|bytes)|(size|bytes)_(.*_)?(pre|re)?pack(ed)?",
    "scratch_size": r"(scratch|work|workspace|tmp|temp|buf|buffer)_(.*_)?(size|bytes)|wsize",
    "init": r"init|initiali[sz]e|setup",
    "backward": r"(?<!rope_)back|backward|backprop|bwd?|grads?|gradients?|deriv|derivative|vjp",
    "other": r"size|bytes|name|version|test|bench|print|free|new|create|destroy|supported|available|is|has|main",
}
# Words that say how a function is written or called, and nothing of what it computes.
PLAIN_WORDS = re.compile(
    r"my|ggml|cpu|op|do|run|compute|apply|forward|fwd|kernel|impl|ref|reference|generic|naive|simple|basic|plain|scalar"
    r"|simd|vec|vector|vectori[sz]ed|unroll(ed)?[0-9]*|blocked|tiled|serial|parallel|threaded|mt|omp|opt|optimi[sz]ed"
    r"|sse[0-9]*|avx[0-9]*|fma|vnni|amx|neon|sve|arm|x86|v[0-9]+|rows?|blocks?|batch|batched|tokens?|heads?|one|single"
    r"|multi|in|place|inplace|out|strided|range|elementwise|ew|[12]d|to|from|with|and|by|convert|cvt|nt|(pre|re)?packed"
    r"|dequant|quantized|decode|prefill|stable|safe|online|exact|lookup|[fx]"
)
HELPER_WORDS = re.compile(r"get|size|bytes|wsize|scratch|work|workspace|te?mp|buf|buffer|(pre|re)?pack(ed)?|weights?")
# These do say, as does the name of a second op.
OTHER_FUNCTION = re.compile(r"log|loss|entropy|inverse|inv|precompute|sample|relu|sigmoid|dropout")


def _whole_words(pattern: str) -> str:
    return f"(?<![^_])(?:{pattern})(?![^_])"


def snake_case(name: str) -> str:
    return "_".join(filter(None, WORD_BREAK.split(name))).lower()


@dataclass(frozen=True)
class Resemblance:
    """Of a name to an op."""

    op: type[Op]
    spelling: Spelling
    strange: tuple[str, ...] = ()  # its other words, which may make it another function

    @property
    def other_function(self) -> str | None:
        """The word that does."""
        words = "_".join(self.strange)
        patterns = (OTHER_FUNCTION.pattern, *(spelling.pattern for op, spelling in OP_SPELLINGS if op is not self.op))
        return next((found[0] for pattern in patterns if (found := re.search(_whole_words(pattern), words))), None)

    def is_decided_by(self, word: str) -> bool:
        return bool(replace(self, strange=(word,)).other_function)


def _own_words(op: type[Op]) -> set[str]:
    roles = (*(operand.role for operand in op.operands), *op.settings, *CSignature.of(op).forms)
    values = (word for setting in op.settings.values() for word in setting.names)
    return {word + end for name in (op.name, *roles, *values) for word in name.split("_") for end in ("", "d", "ed")}


@dataclass(frozen=True)
class Name:
    text: str  # in snake case
    words: str  # the same without its types
    kind: str | None  # a key of KINDS
    types: tuple[Format, ...]
    bare: tuple[str, ...]  # for each type, the short spelling that it was guessed from, if any

    @classmethod
    def of(cls, name: str) -> Self:
        text = snake_case(name)
        spellings = [spelling.replace("_", "") for spelling in TYPE.findall(text)]
        types = tuple(FORMATS[SPELLINGS[spelling]] for spelling in spellings)
        words = TYPE.sub("_", text)
        kind = next((kind for kind, pattern in KINDS.items() if re.search(_whole_words(pattern), words)), None)
        if len(types) == 2 and FORMATS["F32"] in types and (way := re.search("_(to|from)_", words)):
            words += "_takes_f32" if (types[0].name == "F32") == (way[1] == "to") else "_gives_f32"
        return cls(text, words, kind, types, tuple(spelling if spelling in BARE else "" for spelling in spellings))

    def resemblances(self, prefix: str = "") -> list[Resemblance]:
        """The closest first. `prefix` is the library's own."""
        found = []
        for op, spelling in OP_SPELLINGS:
            if re.search(_whole_words(spelling.pattern), self.words):
                patterns = (_whole_words(known.pattern) for known in (spelling, *names_of(op).spellings))
                rest = re.sub("|".join(patterns), "", self.words.removeprefix(f"{prefix}_")).split("_")
                strange = (
                    word for word in rest if word and word not in _own_words(op) and not PLAIN_WORDS.fullmatch(word)
                )
                found.append(Resemblance(op, spelling, tuple(strange)))
        return sorted(found, key=lambda resemblance: (len(resemblance.strange), resemblance.spelling.precedence))

    def has(self, pattern: str) -> bool:
        return bool(re.search(_whole_words(pattern), self.text))

    def likeness(self, other: Self) -> int:
        """The words that the other has too, less those that it lacks. Types and a helper's own words do not count."""
        words = {word for word in self.words.split("_") if word and not HELPER_WORDS.fullmatch(word)}
        return 2 * len(words & set(other.words.split("_"))) - len(words)
