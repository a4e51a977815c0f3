"""Holds a trace's own outputs to their ops' bounds. Every source is there to the bit, so each node is judged alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from parity.arrays import POISON, Array, Doubles, Floats, as_bytes
from parity.formats import BF16, F16, F32, Q8_0, Activation, Format, Rounding, activations_of, encode_activations
from parity.jobs.audit.by_formula import expected_result, tolerances
from parity.jobs.audit.causes import CauseSearch, Search
from parity.jobs.audit.ideal import ideal
from parity.jobs.audit.precision import COARSE, FLOAT32, USUAL
from parity.jobs.audit.products import FLOATS, Weights, is_product, joined, plain_products
from parity.jobs.audit.recompute import MARGIN, Recomputer
from parity.jobs.audit.results import Cause, Judged
from parity.jobs.audit.spans import Span
from parity.jobs.audit.tokens import Comparison, by_token, differences, lengths
from parity.judge.case_judge import SPOT_LINES
from parity.judge.devices import judge_on_device
from parity.numeric.bounded import ULP, Bounded
from parity.numeric.precision import Precision
from parity.ops.base import Case, NoKernel, Soundness
from parity.trace.formulas import FLOAT_TYPES, is_move, moved
from parity.trace.graph import Node, decode
from parity.trace.lowering import cases_of, node_data, recorded_outputs
from parity.trace.memory import Memory
from parity.verdicts import VERDICTS, Verdict, node_verdict

MOVED = "moved or stored exactly"
WHOLE_RESULT = 0  # as a count of tokens, it has the result measured as one line
Encoding = tuple[Format, Rounding | None]


@dataclass(frozen=True)
class _Part:
    """One case's share of a node."""

    arithmetic: str
    want: Array
    allowed: Array
    verdict: Verdict = "rounding"


def _soundness(case: Case, got: Array, on_device: bool, x_format: Format | None = None) -> Soundness:
    arithmetic = case.op.arithmetic(case, x_format)
    return judge_on_device(case, x_format, arithmetic, got) if on_device else arithmetic.judge(got)


def _by_its_op(case: Case, got: Array, on_device: bool) -> _Part:
    sound = _soundness(case, case.canonical(got), on_device)
    if sound.bound:
        want, allowed = np.where(sound.bound.applies, sound.bound.exact, got), sound.bound.allowed
    elif sound.ideal is not None:
        want, allowed = sound.ideal, np.zeros(got.shape)
    elif sound.verdict == "approximate" and got.dtype == np.float32:
        want, coarse = ideal(case, is_coarse=True)
        allowed = np.zeros(got.shape) if coarse is None else coarse
    else:
        want, allowed = got, np.zeros(got.shape)
    name = sound.method or (FLOAT32.name if got.dtype == np.float32 else MOVED)
    return _Part(name, want, allowed, sound.verdict)


def _encodings(case: Case, on_device: bool) -> list[Encoding]:
    usual = activations_of(case.op.format)
    own: list[Encoding] = [(usual, None)]
    if isinstance(usual, Activation):
        own = [(usual, rounding) for rounding in usual.roundings]
    if on_device and case.op.format.block_size > 1:  # GPUs give every 32 activations a scale, whatever the weights
        own.append((Q8_0, Q8_0.roundings[0]))
    return list(dict.fromkeys([*own, (F32, None), (F16, None), (BF16, None)]))


class RecordedJudge:
    def __init__(self, memory: Memory, on_device: bool = False, searches: int = 12) -> None:
        """`searches` is how many wrong nodes get a full search for their cause."""
        self._memory, self.on_device, self._weights = memory, on_device, Weights()
        self._recomputer = Recomputer(lambda: memory, Node.values, weights=self._weights)
        self._causes = CauseSearch(self._recomputer, searches)
        self._last_fit: dict[Format, Encoding] = {}
        self._cleared: dict[tuple[str, str], float] = {}  # the largest loose error for which no fault was found

    def judge(self, step: int, tokens: int, node: Node) -> Judged:
        """The memory must hold what came before the node."""
        assert node.data is not None
        judged = partial(Judged, step, node.layer, node.label, node.op)
        try:
            with np.errstate(all="ignore"):
                if not is_move(node):
                    return self._computed(judged("right"), tokens, node)
                if np.array_equal(data := moved(node, self._memory), node.data):
                    return judged("right", MOVED, 0.0, 0.0)
                got, want = (by_token(decode(raw, node.output.format), tokens) for raw in (node.data, data))
                found = Comparison(got, want, np.zeros(len(got)))
                if found.fits:  # only a zero's sign or a NaN's bits
                    return judged("right", MOVED, 0.0, 0.0)
                cause = self._cause(node, tokens)
                return judged("wrong", MOVED, *found.worst(), facts=tuple(found.facts()), cause=cause)
        except NoKernel as why:
            return judged("unchecked", facts=(f"{node.op} {why}".strip() + " is unsupported",))

    def judge_alone(self, node: Node) -> Judged:
        """Judges a node whose sources are all inputs, and forgets them."""
        judged = self.judge(0, WHOLE_RESULT, node)
        self._memory.end_step()
        return judged

    def _computed(self, judged: Judged, tokens: int, node: Node) -> Judged:
        try:
            cases = cases_of(node, self._memory, node.label)
        except NoKernel as why:
            return self._by_formula(judged, tokens, node, expected_result(node, self._memory, why))
        parts = [
            self._product(case, got) if is_product(case) else _by_its_op(case, got, self.on_device)
            for case, got in zip(cases, recorded_outputs(node, cases), strict=True)
        ]
        worst = max(parts, key=lambda part: VERDICTS.index(part.verdict))
        found = _comparison(node, tokens, cases, parts)
        judged = replace(judged, arithmetic=worst.arithmetic, error=found.worst()[0], allowed=found.worst()[1])
        judged = replace(judged, verdict=node_verdict(worst.verdict))
        if judged.verdict == "wrong":
            if found.fits:  # a few values are outside their bounds, which a token's length does not show
                found = _comparison(node, tokens, cases, parts, only_outside=True)
                judged = replace(judged, error=found.worst()[0], allowed=found.worst()[1])
            facts = tuple(found.facts()) if not found.fits else ()
            return replace(judged, facts=facts, cause=self._cause(node, tokens))
        # A coarse method's bound also has room for small faults, such as another eps. Those fit far better.
        kind = node.op, worst.arithmetic
        is_loose = worst.verdict == "approximate"
        if is_loose and not is_product(cases[0]) and found.mean_error > 2 * self._cleared.get(kind, 0):
            if cause := self._cause(node, tokens, "always"):
                tight = self._tightly(node, tokens)[0][1]
                error, allowed = tight.worst()
                return replace(
                    judged, verdict="wrong", arithmetic=FLOAT32.name, error=error, allowed=allowed, cause=cause
                )
            self._cleared[kind] = found.mean_error
        return judged

    def _by_formula(self, judged: Judged, tokens: int, node: Node, expected: Bounded) -> Judged:
        got, (want, rounding, coarse) = node.values(), tolerances(node, expected)
        errors = np.abs(differences(got.astype(np.float64), want))
        is_wrong, is_loose = bool((errors > coarse).any()), bool((errors > rounding).any())
        # The values that are outside their bounds, which a token's length may not show.
        shown = errors > rounding if is_loose else np.ones(got.shape, bool)
        lines = (by_token(values, tokens) for values in (got, np.where(shown, want, got), rounding * shown))
        found = Comparison(next(lines), next(lines), lengths(next(lines)))
        error, allowed = found.worst()
        # A cheap method's bound also has room for small faults, such as another eps. Those fit far better.
        cause = self._cause(node, tokens, "a few times" if is_wrong else "always") if is_loose else None
        if is_wrong or cause:
            facts = () if found.fits else tuple(found.facts())
            return replace(
                judged, verdict="wrong", arithmetic=FLOAT32.name, error=error, allowed=allowed, facts=facts, cause=cause
            )
        return replace(judged, arithmetic=COARSE.name if is_loose else FLOAT32.name, error=error, allowed=allowed)

    def _tightly(self, node: Node, tokens: int) -> list[tuple[Precision, Comparison]]:
        """The node against its recomputation in float32, and then in llama.cpp's usual arithmetic."""
        found = []
        for precision in (FLOAT32, replace(USUAL, cache=F16)):
            want, perturbed = (
                by_token(run, tokens) for run in self._recomputer.plain_and_perturbed(Span((node,)), precision)
            )
            limits = MARGIN * lengths(differences(perturbed, want))
            found.append((precision, Comparison(by_token(node.values(), tokens), want, limits)))
        return found

    def _cause(self, node: Node, tokens: int, search: Search = "a few times") -> Cause | None:
        assert node.data is not None
        if node.output.format not in FLOAT_TYPES or (node.data == POISON).all():  # no fault gives an unwritten result
            return None
        for precision, comparison in reversed(self._tightly(node, tokens)):
            if comparison.fits:
                continue
            if cause := self._causes.cause(Span((node,)), precision, comparison, tokens, search):
                return cause
        return None

    def _product(self, case: Case, got: Floats) -> _Part:
        products = plain_products(case)
        # Joining each product's line numbers shows where its lines lie in the output.
        firsts = np.cumsum([0, *(product.tokens for product in products)])
        numbers = [
            np.arange(first, first + product.tokens)[:, None] for first, product in zip(firsts, products, strict=False)
        ]
        lines = np.split(got[joined(case, numbers).ravel().argsort()], firsts[1:-1])
        each = [list(self._stretches(product, output)) for product, output in zip(products, lines, strict=True)]
        worst = max((part for parts in each for part in parts), key=lambda part: VERDICTS.index(part.verdict))
        want = joined(case, [np.hstack([part.want for part in parts]) for parts in each])
        return replace(
            worst, want=want, allowed=joined(case, [np.hstack([part.allowed for part in parts]) for parts in each])
        )

    def _stretches(self, case: Case, got: Floats) -> Iterator[_Part]:
        """Every output is held to the bound of the usual methods. The op judges the furthest of what is outside."""

        @cache
        def activations(encoding: Encoding) -> Floats:
            return encoding[0].dequantize(encode_activations(encoding[0], case[FLOATS], encoding[1]))

        fmt, sizes = case.op.format, np.abs(case[FLOATS])
        for rows, weights in self._weights.stretches(case):
            allowed, misses = sizes @ np.abs(weights).T * np.float32((case.k + 8) * ULP), []
            for encoding in sorted(
                _encodings(case, self.on_device), key=lambda other: other != self._last_fit.get(fmt)
            ):
                want = activations(encoding) @ weights.T
                name = FLOAT32.name if encoding[0] is F32 else f"{encoding[0]} activations"
                # The bound is for the worst case. A fit that is far inside it leaves no doubt about the method.
                shares = np.nan_to_num(np.abs(got[:, rows] - want) / np.maximum(allowed, 1e-37), nan=np.inf)
                misses.append((float(np.minimum(shares, 1e9).mean()), shares, encoding, _Part(name, want, allowed)))
                if shares.max() <= 1 and shares.mean() * (case.k + 8) <= 2:
                    break
            _, shares, self._last_fit[fmt], part = min(misses, key=lambda miss: miss[0])
            if shares.max() > 1:
                sound = _furthest_judged(case.take(rows=rows), got[:, rows], shares, self.on_device)
                part = _with_verdict(part, sound, got[:, rows])
            yield part


def _furthest_judged(case: Case, got: Floats, shares: Array, on_device: bool) -> Soundness:
    """Each token alone, since a backend may choose its method by a token's place in the batch."""
    most_tokens, most_rows = SPOT_LINES
    found = []
    # A device may scale the whole batch by its largest activation.
    beside = [np.abs(case[FLOATS]).max(axis=1).argmax()] if on_device else []
    for token in np.argsort(shares.max(axis=1))[: -most_tokens - 1 : -1]:
        lines = {"tokens": np.unique([token, *beside]), "rows": np.argsort(shares[token])[-most_rows:]}
        part = case.take(**lines)
        usual = encode_activations(activations_of(case.op.format), part[FLOATS])
        part = replace(part.having(x=as_bytes(usual)), floats_only=True)
        found.append(_soundness(part, case.part_of(got, **lines), on_device, F32))
        if found[-1].bad is None and not np.isfinite(got[token]).all() and np.isfinite(shares[token]).any():
            found[-1] = Soundness("wrong")
        if found[-1].verdict == "wrong":
            return found[-1]
    return found[0]


def _with_verdict(part: _Part, sound: Soundness, got: Floats) -> _Part:
    if sound.verdict == "wrong":
        return replace(part, verdict="wrong")
    allowed = np.fmax(part.allowed, np.abs(got - part.want))
    if sound.method:
        return replace(part, arithmetic=sound.method, allowed=allowed, verdict="approximate")
    return replace(part, allowed=allowed)


def _comparison(
    node: Node, tokens: int, cases: Sequence[Case], parts: Sequence[_Part], only_outside: bool = False
) -> Comparison:
    def lines(outputs: Sequence[Array]) -> Doubles:
        typed = [
            output.astype(case.op.out_dtype).reshape(case.out_shape)
            for case, output in zip(cases, outputs, strict=True)
        ]
        return by_token(decode(node_data(node, cases, typed), node.output.format), tokens)

    got, want = by_token(node.values(), tokens), lines([part.want for part in parts])
    allowed = np.nan_to_num(lines([part.allowed for part in parts]), posinf=0)
    if only_outside:
        is_outside = np.abs(differences(got, want)) > allowed
        want, allowed = np.where(is_outside, want, got), allowed * is_outside
    return Comparison(got, want, lengths(allowed))
