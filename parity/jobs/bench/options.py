"""What to time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from parity.errors import ParityError
from parity.jobs.bench.stopwatch import MOST_THREADS
from parity.jobs.bench.workload import Shape, check_size, parse_shape
from parity.selection import EVERYTHING, Selection

SHAPES = "1536x1536,8960x1536,4096x4096"
TOKENS = "1,32,256"
MOST_ROUNDS = 1000


def parse_shapes(text: str) -> tuple[Shape, ...]:
    return tuple(dict.fromkeys(parse_shape(word) for word in text.split(",")))


def parse_tokens(text: str) -> tuple[int, ...]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 10 and int(word) for word in words):
        raise ParityError(f"--tokens {text!r} is not a list of counts. Write it like {TOKENS}.")
    return tuple(dict.fromkeys(map(int, words)))


@dataclass(frozen=True)
class Options:
    manifest: Path | None = None  # ours by default
    libraries: Sequence[str | Path] = ()
    llama: Path | None = None
    against: str | None = None  # the build of llama.cpp
    isas: Sequence[str] = ()  # labels, or "all"
    selection: Selection = EVERYTHING
    shapes: tuple[Shape, ...] = parse_shapes(SHAPES)
    tokens: tuple[int, ...] = parse_tokens(TOKENS)
    rounds: int = 5
    threads: int = 2

    def __post_init__(self) -> None:
        for name, value, most in (("rounds", self.rounds, MOST_ROUNDS), ("threads", self.threads, MOST_THREADS)):
            if not 1 <= value <= most:
                raise ParityError(f"--{name} must be from 1 to {most}, not {value}.")
        if self.against and not self.llama:
            raise ParityError("--against names a build of llama.cpp, so it needs --llama DIR.")
        for shape in self.shapes:
            check_size(shape, max(self.tokens))
