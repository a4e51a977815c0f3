"""Judges what backends compute from one set of inputs. Layouts mostly give the same bytes, so each is judged once."""

import hashlib
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property, lru_cache

from parity.arrays import POISON
from parity.inputs.noise import Noise
from parity.jobs.audit.recorded import RecordedJudge
from parity.jobs.audit.results import Judged
from parity.samples.make import make_node, narrowed
from parity.samples.trials import Inputs
from parity.subjects.ggml_graph import Declined
from parity.trace.graph import Node
from parity.verdicts import Verdict

DIGEST_LENGTH = 12


@dataclass(frozen=True)
class Failure:
    verdict: Verdict
    cause: str
    detail: str


class NodeJudge:
    model_rows: Counter[str] = Counter()  # samples take no rows of a model  # noqa: RUF012

    def __init__(self, inputs: Inputs, seed: int, known_right: Container[str] = ()) -> None:
        """`known_right` has the digests of results that were judged before."""
        self.inputs, self._seed, self._known_right = inputs, seed, known_right
        self._name = f"{inputs.op.name} {inputs} {inputs.number} {seed}".encode()
        self._failures: dict[tuple[str, bool], Failure | None] = {}

    @cached_property
    def node(self) -> Node:
        """The dense node, with no result yet."""
        inputs = self.inputs
        node = _node_of(Inputs(inputs.op, inputs.shape, inputs.number), self._seed)
        return narrowed(node, inputs.sample) if inputs.narrowed else node

    def digest(self, computed: Node) -> str:
        """A hash of the result, and of what it was computed from."""
        assert computed.data is not None
        digest = hashlib.sha256(self._name)
        digest.update(computed.data.data)
        return digest.hexdigest()[:DIGEST_LENGTH]

    def failure(self, computed: Node, digest: str, by_bound: RecordedJudge) -> Failure | None:
        """None if the result is right. Raises Declined if parity cannot judge it."""
        if digest in self._known_right:
            return None
        key = digest, by_bound.on_device
        if key not in self._failures:
            judged = by_bound.judge_alone(computed)
            if judged.verdict == "unchecked":
                raise Declined(judged.facts[0])
            self._failures[key] = _failure(computed, judged) if judged.verdict == "wrong" else None
        return self._failures[key]


@lru_cache(1)  # a sample's narrower forms follow it
def _node_of(inputs: Inputs, seed: int) -> Node:
    return make_node(inputs.op, inputs.sample, Noise(f"{inputs.op.name} {inputs.number} {seed}"))


def _failure(node: Node, judged: Judged) -> Failure:
    assert node.data is not None
    if judged.cause:
        return Failure("wrong", judged.cause.cause, judged.cause.detail)
    is_unwritten = (node.data.reshape(-1, node.output.format.block_bytes) == POISON).all(axis=1)
    if is_unwritten.any():
        return Failure(
            "wrong", "not-written", f"leaves {is_unwritten.sum():,} of {len(is_unwritten):,} values unwritten"
        )
    if judged.error is None or judged.allowed is None:
        return Failure("wrong", "unexplained", "gives NaN or infinite values")
    sizes = f"has a relative error of {judged.error:.2g}, where rounding explains {judged.allowed:.2g}"
    return Failure("wrong", "unexplained", sizes)
