"""Every one-token change to a kernel's source, in a seeded order that nobody picks.

The kernels put spaces round binary operators and nowhere else, which tells `a * b` from `float *a`. Comments,
preprocessor lines and the lengths of declared arrays are left alone: another length changes nothing, or is undefined.
"""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

KERNELS = Path(__file__).parent / "kernels"
SEED = 0

TOKEN = re.compile(
    r"""(?P<skip> /\*.*?\*/ | ^\#[^\n]* )
      | (?P<float> \d+\.\d+f? )
      | (?P<integer> \d+ )
      | (?P<name> \w+ )
      | (?P<operator> -> | \+\+ | -- | && | \|\| | << | >> | [-+*/%&|<>=!]=? )""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
ARRAY_DECLARATION = re.compile(r"\b(?:float|double|u?int\d+_t) \w+\[[^;]*;")
BINARY = {
    "+": ["-"], "-": ["+"], "*": ["+"], "/": ["*"], "%": ["/"],
    "<<": [">>"], ">>": ["<<"], "&": ["|"], "|": ["&"], "&&": ["||"], "||": ["&&"],
    "<": ["<="], "<=": ["<"], ">": [">="], ">=": [">"], "==": ["!="], "!=": ["=="],
    "+=": ["=", "-="], "-=": ["=", "+="], "*=": ["=", "+="], "/=": ["=", "-="], "|=": ["=", "&="],
}  # fmt: skip
LOOP_BOUNDS = {"<": ["+ 1 <"], "<=": ["- 1 <="]}
NAMES = {"MIN": ["MAX"], "MAX": ["MIN"]}


@dataclass(frozen=True)
class Mutant:
    key: str  # stays the same while the text of its line does
    kernel: str
    line: int
    old: str
    new: str
    changed_line: str  # with the change marked, as [[old => new]]
    source: str = field(repr=False)


def kernel_names():
    return sorted(path.stem for path in KERNELS.glob("*.c"))


def source_of(kernel):
    return (KERNELS / f"{kernel}.c").read_text()


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def replacements(token, before, after, constants):
    """What may stand for a token, given the text before and after it on its line."""
    text = token.group()
    match token.lastgroup:
        case "integer":
            return [str(int(text) + 1), str(int(text) - 1) if int(text) else "(-1)"]
        case "float":
            return [f"{float(text.rstrip('f')) * 2 or 1.0}{'f' * text.endswith('f')}"]
        case "name" if text in constants and not before.startswith("enum"):
            return [f"({text} + 1)", f"({text} - 1)"]
        case "name":
            return NAMES.get(text, [])
        case "operator" if before.endswith(" ") and after.startswith(" "):
            in_loop_test = re.search(r"\bfor \([^;]*;[^;]*$|\bwhile \([^)]*$", before)
            return BINARY.get(text, []) + (LOOP_BOUNDS.get(text, []) if in_loop_test else [])
    return []


def array_lengths(source):
    """The offsets of the characters between the brackets of array declarations."""
    return {
        declaration.start() + offset
        for declaration in ARRAY_DECLARATION.finditer(source)
        for brackets in re.finditer(r"\[.*?\]", declaration.group())
        for offset in range(*brackets.span())
    }


def mutate(kernel, source):
    constants = {"QK", "QK_K", *re.findall(r"\b([A-Z_]+) = \d", source)}
    lengths = array_lengths(source)
    seen = Counter()
    for token in TOKEN.finditer(source):
        if token.start() in lengths:
            continue
        head, tail = source[: token.start()], source[token.end() :]
        before, after = head.rpartition("\n")[2], tail.partition("\n")[0]
        for new in replacements(token, before, after, constants):
            changed_line = f"{before}[[{token.group()} => {new}]]{after}".strip()
            seen[changed_line] += 1
            key = f"{kernel}-{digest(changed_line, seen[changed_line])[:8]}"
            yield Mutant(key, kernel, head.count("\n") + 1, token.group(), new, changed_line, head + new + tail)


def shuffled_mutants(seed=SEED):
    """All of them. Each has a place of its own, so an edit to one line leaves the rest of a sample as it was."""
    mutants = [mutant for kernel in kernel_names() for mutant in mutate(kernel, source_of(kernel))]
    return sorted(mutants, key=lambda mutant: digest(seed, mutant.key))
