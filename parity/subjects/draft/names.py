"""What a function's name says of it."""

import re
from dataclasses import dataclass
from typing import Self

from parity.formats import FORMATS, Format
from parity.ops import OPS

# Short for a type, and so only a guess.
BARE = {"q2": "Q2_K", "q3": "Q3_K", "q4": "Q4_0", "q5": "Q5_0", "q6": "Q6_K", "q8": "Q8_0"}
SPELLINGS = {
    **{name.lower().replace("_", ""): name for name, fmt in FORMATS.items() if fmt.dot_type or name[0] == "Q"},
    **{"fp32": "F32", "float32": "F32", "float": "F32", "floats": "F32"},
    **{"fp16": "F16", "float16": "F16", "half": "F16", "bfloat16": "BF16"},
    **BARE,
}
_ANY_SPELLING = "|".join("_?".join(spelling) for spelling in sorted(SPELLINGS, key=len, reverse=True))
# A type ends at the end of a word, after the M of Q4_K_M, or where another begins, as in q4kxq8k.
TYPE = re.compile(rf"({_ANY_SPELLING})(?:(?<=k)_?[sml])?(?:$|_|x?(?=[qf][0-9]|_))")
WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[^A-Za-z0-9]+")

OP_KINDS = {it.kind: (op, it) for op in OPS.values() for it in op.spellings}
# The first that fits decides, so `dot_size` is no kernel.
KINDS = {
    "packed_size": r"(pre|re)?pack(ed)?_(.*_)?(size|bytes)|(size|bytes)_(.*_)?(pre|re)?pack(ed)?",
    "scratch_size": r"(scratch|work|workspace|tmp|temp|buf|buffer)_(.*_)?(size|bytes)|wsize",
    "init": r"init|initiali[sz]e|setup",
    "other": r"size|bytes|name|version|test|bench|print|free|new|create|destroy|supported|available|is|has|back",
    **{it.kind: it.pattern for _, it in sorted(OP_KINDS.values(), key=lambda pair: pair[1].precedence)},
}


def _kind_of(words: str) -> str | None:
    return next((kind for kind, pattern in KINDS.items() if re.search(f"(^|_)({pattern})(_|$)", words)), None)


def snake_case(name: str) -> str:
    return "_".join(filter(None, WORD_BREAK.split(name))).lower()


@dataclass(frozen=True)
class Name:
    text: str  # in snake case
    kind: str | None  # a key of KINDS
    types: tuple[Format, ...]
    bare: tuple[str, ...]  # for each type, the short spelling that it was guessed from, if any

    @classmethod
    def of(cls, name: str) -> Self:
        text = snake_case(name)
        spellings = [spelling.replace("_", "") for spelling in TYPE.findall(text)]
        types = tuple(FORMATS[SPELLINGS[spelling]] for spelling in spellings)
        words = TYPE.sub("_", text)
        kind = _kind_of(words)
        if not kind and len(types) == 2 and FORMATS["F32"] in types and (way := re.search("_(to|from)_", words)):
            kind = _kind_of("takes_f32" if (types[0].name == "F32") == (way[1] == "to") else "gives_f32")
        return cls(text, kind, types, tuple(spelling if spelling in BARE else "" for spelling in spellings))

    def has(self, pattern: str) -> bool:
        return bool(re.search(f"(^|_)({pattern})(_|$)", self.text))

    def likeness(self, other: Self) -> int:
        return len(set(self.text.split("_")) & set(other.text.split("_")))
