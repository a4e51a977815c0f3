"""Computes a span in one arithmetic, and beside it a perturbed run, with each rounding error that this one allows.

How far the perturbed run ends from the plain one is how far a sound engine may end from it, whatever the ops in between
make of an error. No op needs a rule of its own for that.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from parity.arrays import Array, Bytes, Floats, as_bytes
from parity.faults.rewrite import Rewrite
from parity.formats import F16, F32, Format
from parity.jobs.audit.by_formula import expected_result, tolerances
from parity.jobs.audit.ideal import ideal, ideal_values
from parity.jobs.audit.precision import FLOAT32, rounded
from parity.jobs.audit.products import FLOATS, Weights, is_product
from parity.jobs.audit.spans import PRODUCT_NODES, Span, reads_cache, reads_f16_weight, weights_of
from parity.numeric.bounded import ULP, Bounded
from parity.numeric.precision import ROUNDOFF, Precision, in_8_bits, narrowest_type
from parity.ops.base import Arithmetic, Case, NoKernel
from parity.trace.formulas import encoded, is_move, moved
from parity.trace.graph import Node, Storage, decode
from parity.trace.lowering import cases_of, node_data
from parity.trace.memory import Memory
from parity.trace.node_faults import NodeCall
from parity.trace.walk import walk

MARGIN = 4  # a sound engine may be so many times as far off as the perturbed run
MIN_GAIN_ON_KNOWN_VALUES = 10  # how many times smaller the error must get where a rewritten node has values
CACHE_SUM_ERROR = 2.0**-10  # llama.cpp's flash attention adds V up in F16, and is off by up to 4e-3
RMS_ROUNDING_SHARE = 0.4  # the root mean square of rounding errors, over the largest
JITTER_SHARE = 1 / 8  # of a rounding: too small to add to its error, but enough to change how later roundings fall


def _random_signs(random: np.random.Generator, shape: tuple[int, ...]) -> Floats:
    return np.asarray(random.integers(0, 2, shape, np.int8) * np.float32(2) - np.float32(1))


def _laid_out(node: Node, cases: Sequence[Case], outputs: Sequence[Array]) -> Bytes:
    """The bytes of a node's result, from the outputs of the cases that it was split into."""
    typed = [
        output.astype(case.op.out_dtype, copy=False).reshape(case.out_shape)
        for case, output in zip(cases, outputs, strict=True)
    ]
    return node_data(node, cases, typed)


@dataclass
class Recomputer:
    """Runs spans. Each run starts from a new memory, and from the recorded values of the span's given nodes."""

    new_memory: Callable[[], Memory]
    recorded: Callable[[Node], Floats]
    results: Format = F32  # the type that the engine rounds every result to
    weights: Weights = field(default_factory=Weights)
    has_finer_weights: bool = False  # the engine may have the float32 values that the model's F16 weights round

    def changed(
        self, span: Span, precision: Precision, changes: Mapping[Node, Rewrite], unchanged: dict[Node, Bytes]
    ) -> Floats:
        """The span's target, with a fault put into each node of `changes`.

        `unchanged` keeps, from call to call, the results that no change reaches.
        """
        try:
            return _Run(self, span, precision, changes, None, unchanged).outputs()[0]
        except IndexError:  # the fault spoils indices that a later node reads, such as the chosen experts
            return np.full(span.target.written_shape, np.nan, np.float32)

    def changed_node(
        self,
        span: Span,
        precision: Precision,
        changes: Mapping[Node, Rewrite],
        unchanged: dict[Node, Bytes],
        node: Node,
    ) -> Floats:
        """As `changed`, but the values of another node of the span."""
        _, (values,) = next(_targets_of([_Run(self, span, precision, changes, None, unchanged)], span, {node}))
        return values

    def plain_and_perturbed(self, span: Span, precision: Precision, seed: int = 0) -> list[Floats]:
        """The span's target from the plain run, and from a perturbed run whose errors `seed` chooses."""
        return _Run(self, span, precision, {}, np.random.default_rng(seed), seed=seed).outputs()

    def in_float32(self, span: Span, targets: Collection[Node]) -> dict[Node, Floats]:
        """The values of these nodes of the span, from one plain run in float32."""
        return {node: values for node, (values,) in _targets_of([_Run(self, span, FLOAT32, {}, None)], span, targets)}

    def result_of(self, call: NodeCall) -> Floats:
        """One node's values in float32, for a fault that changes them afterwards."""
        (data,) = _Run(self, Span((call.node,)), FLOAT32, {}, None)._results(call.node, None, [call.memory])
        return decode(data, call.node.output.format)

    def as_sound_engines(
        self, span: Span, precisions: Sequence[Precision], targets: Collection[Node], seed: int
    ) -> Iterator[tuple[Node, list[Floats]]]:
        """Each target in turn, with its values in each arithmetic, which has its real roundings."""
        return _targets_of([_RoundedRun(self, span, each, {}, None, seed=seed) for each in precisions], span, targets)


def _targets_of(runs: Sequence["_Run"], span: Span, targets: Collection[Node]) -> Iterator[tuple[Node, list[Floats]]]:
    """Each run's values of the targets. The runs keep in step, so that they share the decoded weights."""
    for node, *results in zip(span.nodes, *(run.results() for run in runs), strict=True):
        if node in targets:
            yield node, [decode(data, node.output.format) for (data,) in results]


@dataclass
class _Run:
    """One pass over a span. Its lists have the plain run's memory or result first, and then any perturbed run's."""

    owner: Recomputer
    span: Span
    precision: Precision
    changes: Mapping[Node, Rewrite]
    random: np.random.Generator | None  # for the perturbed run's errors; none if there is only the plain run
    unchanged: dict[Node, Bytes] | None = None
    seed: int = 0

    def outputs(self) -> list[Floats]:
        """The span's target: of the plain run, and then of the perturbed run if there is one."""
        (results,) = deque(self.results(), maxlen=1)
        return [decode(data, self.span.target.output.format) for data in results]

    def results(self) -> Iterator[Sequence[Bytes]]:
        """The results of each node of the span in turn, as bytes: the plain run's, and then any perturbed run's."""
        memories = [self.owner.new_memory()]
        if self.random:
            memories.append(self.owner.new_memory())
        unwritten = list(self.span.given)  # each is written just before its first use
        affected: set[Storage] = set()  # by a change

        def results_of(node: Node) -> list[Bytes]:
            read = {source.storage for source in node.sources if source}
            for given in [earlier for earlier in unwritten if earlier.output.storage in read]:
                self._write_given(given, memories)
                unwritten.remove(given)
                if given in self.changes:
                    affected.add(given.output.storage)
            if node in self.changes or read & affected:
                affected.add(node.output.storage)
            if self.unchanged is None or node.output.storage in affected:
                results = self._computed(node, memories)
            else:
                if node not in self.unchanged:
                    (self.unchanged[node],) = self._computed(node, memories)
                results = [self.unchanged[node]]
            if node.output.storage.kind == "state" and not is_move(node) and node is not self.span.target:
                results[0] = as_bytes(rounded(self.precision.cache, results[0].view(np.float32)))
            return results

        for node, results in walk(self.span.nodes, memories, results_of):
            yield results
            if node is self.span.target:  # its result is not written, since the memory may be the caller's own
                break

    def _write_given(self, node: Node, memories: Sequence[Memory]) -> None:
        values = self.owner.recorded(node)
        if change := self.changes.get(node):
            values = np.asarray(change.apply(values), np.float32)
        memories[0].write(node, as_bytes(values))
        for memory in memories[1:]:
            memory.write(node, as_bytes(self._with_noise(values, self._saving_error(node, values))))

    def _saving_error(self, node: Node, values: Floats) -> float:
        """The engine may have used more bits than it saved. But rows of a narrow table have no more."""
        is_lookup = node.op == "GET_ROWS" and bool(weights_of(node)) and self.owner.results is F32
        return 0 if is_lookup else ROUNDOFF[narrowest_type(values)]

    def _weights_error(self, node: Node) -> float:
        """How far the engine's values of the node's weights may be from the model's, as a share of them."""
        return ROUNDOFF[F16] if self.owner.has_finer_weights and reads_f16_weight(node) else 0

    def _signs(self, shape: tuple[int, ...]) -> Floats:
        assert self.random
        return _random_signs(self.random, shape)

    def _with_noise(self, values: Array, share: float) -> Array:
        """Moves each value up or down, at random, by this share of itself."""
        return values * (1 + np.float32(share) * self._signs(values.shape)) if share else values

    def _computed(self, node: Node, memories: Sequence[Memory]) -> list[Bytes]:
        change = self.changes.get(node)
        if change and change.kind == "node":
            return [self._rewritten(node, change, memories[0])]
        plain, *perturbed = self._results(node, change, memories)
        if (share := self._weights_error(node)) and node.op not in PRODUCT_NODES and node.output.format is F32:
            perturbed = [as_bytes(self._with_noise(data.view(np.float32), share)) for data in perturbed]
        return [plain, *perturbed]

    def _rewritten(self, node: Node, rewrite: Rewrite, memory: Memory) -> Bytes:
        """The result of a rewritten node, in the original's shape. NaN if it fails or fills under half of that.

        Another parameter may give another shape, and a kernel fills the shape that it has as far as it can.
        """
        try:
            answer = rewrite.apply(NodeCall(node, memory))
            if not isinstance(answer, NodeCall):
                return encoded(node, answer)
            rewritten = answer.node
            (data,) = self._results(rewritten, None, [memory])
        except (NoKernel, ValueError, IndexError, TypeError, ZeroDivisionError):  # the rewritten node makes no sense
            return encoded(node, np.full(node.output.shape, np.nan))
        # Values that the rewritten node does not have are taken as they came, so they are no evidence either way.
        values = self.owner.recorded(node).copy() if node is self.span.target else np.zeros(node.output.shape, "f")
        made = {source.storage for source in rewritten.sources if source}
        memory.forget(made - {source.storage for source in node.sources if source})
        result = decode(data, node.output.format)
        shared = tuple(slice(min(sizes)) for sizes in zip(result.shape, values.shape, strict=True))
        is_known = ~np.isnan(result[shared])  # NaN stands for what lies outside a source
        is_evidence = 2 * is_known.sum() >= values.size
        if is_evidence and is_known.sum() < values.size and node is self.span.target:
            # The NaNs could hide all the wrong values, so the rewrite must also reduce the error among the others.
            (plain,) = self._results(node, None, [memory])
            recorded = values[shared][is_known].astype(np.float64)
            error = np.linalg.norm(decode(plain, node.output.format)[shared][is_known] - recorded)
            is_evidence = MIN_GAIN_ON_KNOWN_VALUES * np.linalg.norm(result[shared][is_known] - recorded) < error
        values[shared] = np.where(is_known, result[shared], values[shared])
        return encoded(node, values if is_evidence else values * np.nan)

    def _results(self, node: Node, change: Rewrite | None, memories: Sequence[Memory]) -> list[Bytes]:
        """One node's result in each memory, by its op's cases or else by its formula, rounded or perturbed."""
        if is_move(node):
            return [moved(node, memory) for memory in memories]
        try:
            cases, *perturbed_cases = (cases_of(node, memory, node.label) for memory in memories)
        except NoKernel as why:
            plain, *others = (expected_result(node, memory, why) for memory in memories)
            data = [
                encoded(node, plain.value),
                *(encoded(node, self._perturbed_formula(node, other)) for other in others),
            ]
        else:
            data = self._by_cases(node, change, cases, perturbed_cases)
        if node.output.format is not F32:
            return data
        sums = CACHE_SUM_ERROR if self.precision.cache is not F32 and node in self.span.cache_sums else 0
        result, *perturbed = (each.view(np.float32) for each in data)
        shaken = (self._with_noise(values, ULP + ROUNDOFF[self.owner.results] + sums) for values in perturbed)
        return [as_bytes(values) for values in (rounded(self.precision.results, result), *shaken)]

    def _perturbed_formula(self, node: Node, expected: Bounded) -> Array:
        nearest, rounding, coarse = tolerances(node, expected)
        return self._moved_within(nearest, coarse if self.precision.is_coarse else rounding)

    def _moved_within(self, exact: Array, allowed: Array) -> Array:
        """Moves each value up or down, at random, by a share of its op's bound."""
        # With the margin, that is twice the op's bound, which no rounding exceeds.
        return np.asarray(exact + np.nan_to_num(allowed, posinf=0) * self._signs(exact.shape) * (2 / MARGIN))

    def _by_cases(
        self, node: Node, change: Rewrite | None, cases: list[Case], perturbed_cases: list[list[Case]]
    ) -> list[Bytes]:
        """The node's plain result, and its perturbed one if there are cases for that. A change may supply outputs."""
        answers = [change.apply(case) for case in cases] if change else cases
        answers = [answer.value if isinstance(answer, Arithmetic) else answer for answer in answers]
        outputs = [self._output(node, answer) if isinstance(answer, Case) else answer for answer in answers]
        results = [_laid_out(node, cases, outputs)]
        for other_cases in perturbed_cases:
            together = zip(cases, other_cases, outputs, strict=True)
            perturbed = [self._perturbed_output(node, *parts) for parts in together]
            results.append(_laid_out(node, other_cases, perturbed))
        return results

    def _output(self, node: Node, case: Case) -> Array:
        """A case's output in the plain run. A product's operands are first rounded as the arithmetic has them."""
        if not is_product(case):
            return ideal_values(case)
        operands = F32 if reads_cache(node) else self.precision.operands_for(case.op.format, case.k)
        if isinstance(operands, int):
            return self.owner.weights.times(case.having(x_float=in_8_bits(case[FLOATS], operands)))
        return self.owner.weights.times(case.having(x_float=rounded(operands, case[FLOATS])), operands)

    def _perturbed_output(self, node: Node, plain: Case, case: Case, plain_output: Array) -> Array:
        """The output of the perturbed run's `case`. `plain` is the same case in the plain run."""
        if is_product(case):
            return self.owner.weights.times(case.having(x_float=self._perturbed_activations(node, plain, case)))
        if case.op.out.is_index:
            return self._other_choices(plain, case, plain_output)
        if reads_cache(node) and case.x.dtype == np.float32:
            case = case.having(x=self._as_queries(case.x))
        exact, allowed = ideal(case, self.precision.is_coarse)
        if allowed is None or node.output.format is not F32:
            return exact
        return self._moved_within(exact, allowed)

    def _as_queries(self, x: Floats) -> Array:
        """Queries with the error of a conversion to the cache's type, which an engine may make before a product."""
        cache = self.precision.cache
        if cache.block_size > 1 and x.shape[-1] % cache.block_size == 0:
            return in_8_bits(x, cache.block_size)
        return self._with_noise(x, ROUNDOFF.get(cache, ROUNDOFF[F16]))

    def _perturbed_activations(self, node: Node, plain: Case, case: Case) -> Array:
        """A product's activations, with errors that stand for those of its quantizer and of its sums."""
        # K roundings of a running sum add up like a random walk, as do changes of that size to the terms.
        x, of_sums = case[FLOATS], (np.sqrt(case.k) + 8) * ULP
        if reads_cache(node):
            return self._with_noise(self._as_queries(x), of_sums)
        if share := self._weights_error(node):  # every token meets the same weights, so it does not average out
            x = x * (1 + np.float32(share) * self._signs(x.shape[-1:]))
        operands = self.precision.operands_for(case.op.format, case.k)
        if not isinstance(operands, int):
            return self._with_noise(x, of_sums + ROUNDOFF[operands] / 2)
        shift = x - plain[FLOATS]
        # A block's scale and sum may or may not be kept in F16.
        return self._with_noise(in_8_bits(plain[FLOATS], operands, np.abs(shift)) + shift, 2 * ROUNDOFF[F16])

    def _other_choices(self, plain: Case, case: Case, chosen: Array) -> Array:
        """The indices, as of experts, that are chosen if scores within the margin of each other change places."""
        # An earlier choice, as of a group of experts, masks values with minus infinity.
        is_unmasked = np.isfinite(plain.x) & np.isfinite(case.x)
        scores = np.where(is_unmasked, plain.x, case.x)
        reach = MARGIN * np.where(is_unmasked, np.abs(case.x - plain.x), 0).max(axis=-1, keepdims=True) / 2
        taken = np.take_along_axis(scores, chosen.reshape(len(scores), -1), -1)
        rank = (scores[:, :, None] < taken[:, None, :]).sum(axis=-1)
        # Neighbours in rank move toward each other: the even pairs in one run, and the odd ones in another.
        directions = 1 - 2 * ((rank + self.seed) % 2)
        if self.random and self.seed >= 2:  # later runs mix the ways, for tokens with several near ties
            directions = self.random.uniform(-1, 1, rank.shape)
        return ideal(plain.having(x=(scores + reach * directions).astype(np.float32)))[0]


@dataclass
class _RoundedRun(_Run):
    """A run as a sound engine would make it. Each seed gives other rounding errors of the same size."""

    def __post_init__(self) -> None:
        self._signs_from = np.random.default_rng(self.seed)

    def _signs(self, shape: tuple[int, ...]) -> Floats:
        return _random_signs(self._signs_from, shape)

    def _write_given(self, node: Node, memories: Sequence[Memory]) -> None:
        """Writes a recorded tensor with noise, since the engine may have used more bits than it saved."""
        values = self.owner.recorded(node)
        share = RMS_ROUNDING_SHARE * self._saving_error(node, values)
        memories[0].write(node, as_bytes(self._with_noise(values, share)))

    def _computed(self, node: Node, memories: Sequence[Memory]) -> list[Bytes]:
        (data,) = super()._computed(node, memories)
        if node.output.format is not F32 or is_move(node):
            return [data]
        share = JITTER_SHARE * self.precision.roundoff if self.seed else 0.0
        if self.precision.cache is not F32 and node in self.span.cache_sums:
            share += CACHE_SUM_ERROR
        return [as_bytes(self._with_noise(data.view(np.float32), share))]
