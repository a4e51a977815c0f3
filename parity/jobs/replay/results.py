"""What a replay found, beside the results that `parity check` has too."""

from collections.abc import Iterator
from dataclasses import dataclass

from parity.jobs.audit.results import Judged
from parity.judge.result import Report
from parity.trace.graph import Fingerprint, OutputKind
from parity.verdicts import Verdict
from parity.words import some_of


@dataclass(frozen=True)
class Place:
    step: int
    label: str
    op: str
    layer: int | None

    def __str__(self) -> str:
        return f"{self.label} (step {self.step}" + (")" if self.layer is None else f", layer {self.layer})")


@dataclass(frozen=True)
class GuiltyNode:
    """A kernel was given llama.cpp's own inputs, and did not give its output."""

    place: Place
    kernel: str
    build: str
    verdict: Verdict
    differing: int


@dataclass(frozen=True)
class LayerError:
    """The chained output of a layer's last node, against llama.cpp's."""

    step: int
    layer: int | None  # none for the logits
    label: str
    values: int
    differing: int
    max_error: float | None  # none where an error is not finite
    relative_error: float | None  # the error's Euclidean length over that of llama.cpp's values


@dataclass(frozen=True)
class NonFiniteNode:
    """The first node in which the traced llama.cpp made a NaN or overflowed. Equal NaNs prove nothing of a kernel."""

    place: Place | None  # none if a filter left the node out, and only a step's output shows it
    detail: str


@dataclass(frozen=True)
class ChangedToken:
    step: int
    got: int
    want: int


@dataclass(frozen=True)
class Gap:
    """Nodes that no kernel ran. The chain went on from llama.cpp's own outputs."""

    op: str
    nodes: int
    first: Place
    unsupported: bool = False  # parity has no such op or setting; otherwise only a kernel is missing


@dataclass(frozen=True)
class NodeCounts:
    """A node is checked if it was computed again and compared with llama.cpp's bits. Views are no nodes."""

    total: int
    checked: int
    # The checked ones, by who computed them.
    by_build: int
    by_ours: int  # standing in for the library under test
    by_numpy: int
    moves: int  # they only move or fill in data

    @property
    def computed(self) -> int:
        """The checked nodes that a kernel or a NumPy order ran."""
        return self.checked - self.moves


@dataclass(frozen=True)
class Chain:
    """One build's way through the trace."""

    build: str
    logits_exact: bool
    guilty: tuple[GuiltyNode, ...]  # in the order in which they ran
    layers: tuple[LayerError, ...]
    first_changed_token: ChangedToken | None
    unsupplied: tuple[Gap, ...]
    broken: str | None  # why the logits did not come from the chain alone
    node_counts: NodeCounts
    first_tie: Place | None = None  # a sort that was right, and put equal values in another order than llama.cpp

    @property
    def logits(self) -> list[LayerError]:
        return [error for error in self.layers if error.layer is None]


@dataclass(frozen=True, kw_only=True)
class Replay(Report):
    trace: str
    model: str
    traced: Fingerprint
    steps: int
    unused: tuple[str, ...]  # the kernels of a user's manifest that no node needs
    chains: tuple[Chain, ...]
    logits_exact: bool  # in every build that ran
    wrong_in_trace: tuple[Judged, ...] = ()  # nodes whose recorded output is outside its op's bound
    nonfinite: NonFiniteNode | None = None
    output_kind: OutputKind = "logits"  # of the last step. What is said of logits then holds for embeddings
    idle_kernels: tuple[str, ...] = ()  # those that were asked about, and that some build ran on no node
    filtered: bool = False  # the user narrowed the trace, so the logits were not asked about

    @property
    def unproved(self) -> list[str]:
        """What was asked about and could not be checked, each with the way to supply it."""
        reasons = super().unproved
        if self.checked and not any(result.build == chain.build for result in self.checked for chain in self.chains):
            reasons.append("Nothing was checked: no node of the trace needs one of these kernels.")
        for chain in self.chains:
            reasons += _unproved_in(self, chain)
        if self.idle_kernels and "skipped" not in self.accept:
            reasons.append(
                f"Some kernels ran on no node: {some_of(self.idle_kernels)}. "
                "Trace a model that needs them, leave them out with -k, or give --accept skipped."
            )
        return list(dict.fromkeys(reasons))

    @property
    def exit_status(self) -> int:
        # Exact kernels must chain to exact logits; if they do not, one of them is not repeatable.
        is_explained = all(
            chain.logits_exact or chain.guilty or chain.broken or chain.first_tie for chain in self.chains
        )
        if self.wrong_in_trace or self.nonfinite or not is_explained:
            return 1
        return super().exit_status


def _unproved_in(replay: Replay, chain: Chain) -> Iterator[str]:
    if chain.unsupplied and not (replay.filtered and "skipped" in replay.accept):
        yield (
            f"No kernel runs {', '.join(gap.op for gap in chain.unsupplied)}. Supply the op, "
            "or trace only other nodes with --layers or --name."
        )
    elif chain.broken and not replay.filtered:
        yield f"The {replay.output_kind} are not proved: {chain.broken}."
    elif chain.first_tie and not (chain.logits_exact or chain.guilty or replay.filtered):
        yield (
            f"The {replay.output_kind} are not proved: {chain.first_tie} puts equal values in another order than "
            "llama.cpp. Leave that sort out with -k, or trace another prompt."
        )
