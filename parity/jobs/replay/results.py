"""What a replay found, beside the results that `parity check` has too."""

from dataclasses import dataclass

from parity.jobs.audit.results import Judged
from parity.judge.result import Report
from parity.ops.base import Verdict
from parity.trace.graph import Fingerprint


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

    total: int = 0
    checked: int = 0
    # The checked ones, by who computed them.
    by_build: int = 0
    by_ours: int = 0  # standing in for the library under test
    by_numpy: int = 0
    moves: int = 0  # they only move or fill in data


@dataclass(frozen=True)
class Chain:
    """One build's way through the trace."""

    build: str
    logits_exact: bool
    nodes: int  # that kernels or NumPy orders ran
    guilty: tuple[GuiltyNode, ...]  # in the order in which they ran
    layers: tuple[LayerError, ...]
    first_changed_token: ChangedToken | None
    unsupplied: tuple[Gap, ...]
    broken: str | None  # why the logits did not come from the chain alone
    node_counts: NodeCounts = NodeCounts()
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
    nodes_total: int = 0
    nodes_checked: int = 0  # in the build that checked the fewest
    wrong_in_trace: tuple[Judged, ...] = ()  # nodes whose recorded output is outside its op's bound

    @property
    def exit_status(self) -> int:
        if self.wrong_in_trace:
            return 1
        has_gaps = any(chain.unsupplied for chain in self.chains) and "skipped" not in self.accept
        if not any(result.build == chain.build for result in self.checked for chain in self.chains):
            return 1 if self.missing_builds else 2
        # Exact kernels must chain to exact logits; if they do not, one of them is not repeatable.
        unexplained = not all(it.logits_exact or it.guilty or it.broken or it.first_tie for it in self.chains)
        return 1 if has_gaps or unexplained else super().exit_status
