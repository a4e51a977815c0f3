"""The kinds of fault that an audit puts into a span, and the cause that each makes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from parity.faults.rewrite import Rewrite
from parity.jobs.audit.results import Cause
from parity.jobs.audit.spans import Span, weights_of
from parity.trace.graph import Node
from parity.words import some_of

THE_WEIGHTS = "{}"  # in a WeightFault's detail, where their names go
Candidate = tuple[Rewrite, tuple[Node, ...]]  # a fault, and the nodes to put it into


@dataclass(frozen=True)
class WeightFault(Rewrite):
    """The engine has other values for the weight that a node reads."""


@dataclass(frozen=True)
class TokenFault(Rewrite):
    """The engine ran other tokens."""


@dataclass(frozen=True)
class SavedFault(Rewrite):
    """The engine changes a tensor after it has saved it. `apply` takes the saved values, and gives the used ones."""


@dataclass(frozen=True)
class AmountFault:
    """A fault that has a number to fit."""

    with_amount: Callable[[float], Rewrite]
    guess: float
    nodes: tuple[Node, ...]


def cause_in(nodes: Sequence[Node], fault: Rewrite, residual: float, alike: Iterable[str] = ()) -> Cause:
    """The report's record of a fault in these nodes. `alike` describes other faults that fit as well."""
    labels = tuple(dict.fromkeys(node.label for node in nodes))
    first = nodes[0]
    cause = Cause(fault.cause, fault.detail, first.op, labels, residual, tuple(dict.fromkeys(alike)), first.layer)
    if isinstance(fault, WeightFault):
        names = [weights_of(node)[0].storage.name for node in nodes]
        detail = "the engine " + fault.detail.replace(THE_WEIGHTS, some_of(names))
        return replace(cause, stage="weights", weight=names[0], detail=detail)
    return replace(cause, stage="tokens") if isinstance(fault, TokenFault) else replace(cause, setting=fault.setting)


def places_for(fault: Rewrite, span: Span) -> tuple[Node, ...]:
    """The nodes of a span that a fault of this kind can be put into."""
    return span.given if isinstance(fault, SavedFault) else span.nodes


def groups_of(nodes: Sequence[Node]) -> list[tuple[Node, ...]]:
    """The sets of nodes to put a fault into: one set for each label, and last the set of all the nodes.

    Nodes share a label if they are the same tensor in different steps. For the ropes of Q and K, this gives Q's in
    every step, then K's in every step, then both.
    """
    by_label: dict[str, tuple[Node, ...]] = {}
    for node in nodes:
        by_label[node.label] = (*by_label.get(node.label, ()), node)
    return list(dict.fromkeys([*by_label.values(), tuple(nodes)]))
