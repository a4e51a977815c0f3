"""Goes through the ways to give each argument of a function a role, the likeliest first."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Generic, TypeVar

from parity.ops.base import CSignature, Op

# What a choice costs, by what speaks for it.
NAMED, HINTED, OPEN, UNLIKELY, AGAINST = 0, 1, 2, 4, 6
MOST_STEPS = 20_000
About = TypeVar("About")


@dataclass(frozen=True)
class Choice:
    word: str  # a role or a literal
    cost: float
    is_leap: bool = False  # nothing in the prototype suggests it, and the op could do without it
    repeats: bool = False  # another argument may have the same word
    beside: tuple[int, str] | None = None  # it holds only if the argument at that place has that role
    is_held_size: bool = False  # a literal, for what may be a size

    @property
    def is_literal(self) -> bool:
        return self.word == "null" or self.word[0].isdigit()


@dataclass(frozen=True)
class Options(Generic[About]):
    """The roles that each argument of one function may have, as one op on one set of types."""

    about: About
    cost: float
    choices: tuple[tuple[Choice, ...], ...]  # for each argument
    needs: tuple[frozenset[str], ...] = ()  # one role of each must be given

    @cached_property
    def order(self) -> list[int]:
        """The places of the arguments, in the order in which they get roles. Those that depend on others come last, and
        those with few choices first, which ends hopeless starts soon."""
        keys = [(any(choice.beside for choice in choices), len(choices)) for choices in self.choices]
        return sorted(range(len(keys)), key=keys.__getitem__)

    @cached_property
    def outlook(self) -> list[tuple[float, frozenset[str]]]:
        """After each step, the least that the rest can cost, and the words that they can still give."""
        outlook = [(0.0, frozenset[str]())]
        for choices in (self.choices[at] for at in reversed(self.order)):
            least, words = outlook[0]
            outlook.insert(
                0, (least + min(choice.cost for choice in choices), words.union(choice.word for choice in choices))
            )
        return outlook

    def steps_from(self, chosen: Mapping[int, Choice]) -> Iterator[tuple[int, Choice]]:
        """The choices that the next argument may still take after those `chosen`, each with the argument's place."""
        place, given = self.order[len(chosen)], {choice.word for choice in chosen.values()}
        taken = {choice.word for choice in chosen.values() if not choice.repeats}
        urgent = [need for need in self.needs if not (need & given or need & self.outlook[len(chosen) + 1][1])]
        for choice in self.choices[place]:
            is_free = choice.repeats or choice.word not in taken
            is_in_place = not choice.beside or chosen[choice.beside[0]].word == choice.beside[1]
            if is_free and is_in_place and all(choice.word in need for need in urgent):
                yield place, choice


def needs_of(op: type[Op]) -> tuple[frozenset[str], ...]:
    """For each thing that a kernel of the op must be passed, the roles that can pass it."""
    needed = [
        (operand.role, operand.by_value) for operand in op.operands if operand.passed and not operand.optional
    ] + [("k", "blocks")]
    needed += [(axis, None) for axis, size in op.sizes.items() if size.needed and not size.otherwise]
    needed += [(operand.role, None) for operand in op.pieces if not operand.overwrites]
    c_signature = CSignature.of(op)
    if not (c_signature.without_out or op.pieces):
        needed.append(("out", None))
    return tuple(
        frozenset({role, other or role, *(form for form, meant in c_signature.forms.items() if role in meant)})
        for role, other in needed
    )


def cheapest(all_options: Iterable[Options[About]]) -> Iterator[tuple[float, About, list[Choice]]]:
    """Yields each way to give every argument a role, the cheapest first: its cost, its options' `about`, and its
    choices. The search is A*, and ends after `MOST_STEPS` steps."""
    serial = count()
    heap: list[tuple[float, int, int, float, Options[About], dict[int, Choice]]] = [
        (options.cost + options.outlook[0][0], 0, next(serial), options.cost, options, {})
        for options in all_options
        if all(options.choices) and all(need & options.outlook[0][1] for need in options.needs)
    ]
    heapq.heapify(heap)
    for _ in range(MOST_STEPS):
        if not heap:
            return
        *_, cost, options, chosen = heapq.heappop(heap)
        if len(chosen) == len(options.choices):
            yield cost, options.about, [chosen[at] for at in range(len(chosen))]
            continue
        depth = len(chosen) + 1
        for place, choice in options.steps_from(chosen):
            least = round(cost + choice.cost + options.outlook[depth][0], 6)
            heapq.heappush(heap, (least, -depth, next(serial), cost + choice.cost, options, chosen | {place: choice}))
