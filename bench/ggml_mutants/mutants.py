"""Draws the sets of mutants from a seed."""

import random
from collections import defaultdict
from dataclasses import dataclass, field

from bench.ggml_mutants.code_paths import CodePath
from bench.ggml_mutants.rules import Place, places_in

SETS = ("A", "B")
SET_SIZE = 85


@dataclass(frozen=True)
class Mutant:
    name: str = field(compare=False)  # its set and its number, such as A17
    op: str = field(compare=False)  # the op that it was drawn for
    code_path: str = field(compare=False)
    ops: tuple[str, ...]  # every op that calls its function
    file: str
    function: str
    line: int
    column: int
    old: str
    new: str

    def __str__(self) -> str:
        return f"{self.name} {self.op} {self.file}:{self.line}:{self.column} {self.old} => {self.new}"


def draw(paths: list[CodePath], seed: int, rejected: set[Mutant]) -> dict[Mutant, Place]:
    """Each set has one mutant in each of SET_SIZE random code paths, and no two mutants change the same token.

    A token in a function that n paths share has 1/n of the chance, or the helpers would get most mutants.
    Each mutant has its own generator, so a rejection leaves the others as they were.
    """
    users = defaultdict(list)
    for path in paths:
        for function in path.functions:
            users[function].append(path.op)
    places_of = {function: places_in(function) for function in users}
    drawn: dict[Mutant, Place] = {}
    for letter in SETS:
        for number, path in enumerate(random.Random(f"{seed} {letter}").sample(paths, SET_SIZE), 1):
            name = f"{letter}{number:02}"
            generator = random.Random(f"{seed} {name}")
            places = [place for function in path.functions for place in places_of[function]]
            # Sorting by exponential waiting times is a weighted shuffle.
            for place in sorted(places, key=lambda place: generator.expovariate(1 / len(users[place.function]))):
                function, new = place.function, generator.choice(place.replacements)
                where = (function.file, function.name, place.row + 1, place.column + 1)
                mutant = Mutant(name, path.op, path.name, tuple(sorted(set(users[function]))), *where, place.old, new)
                if mutant not in rejected and place not in drawn.values():
                    drawn[mutant] = place
                    break
    return drawn
