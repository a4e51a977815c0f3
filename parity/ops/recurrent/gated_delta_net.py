"""The gated delta rule, on the values x. Each token decays a head's state by exp(gate), moves state . key a share beta
of the way to x, and gives state . query / sqrt(k). A row of the state belongs to one element of x."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import ClassVar, Self

import numpy as np

from parity.arrays import Array, Doubles, Floats
from parity.formats import Format
from parity.inputs.noise import Noise
from parity.numeric.bounded import ULP, UNDERFLOW
from parity.ops.base import (
    Case,
    CaseMaker,
    Diagnosis,
    Estimate,
    Graph,
    KnownFaults,
    Lab,
    Number,
    Rewrite,
    Sizes,
    TracedNode,
)
from parity.ops.base.floats import sum_in_order
from parity.ops.base.roles import Operand, Setting, Size
from parity.ops.base.witnesses import runs_of
from parity.ops.recurrent import causes
from parity.ops.recurrent.decay import carried, decay_error, rates, sprinkled
from parity.ops.recurrent.op import (
    IDS,
    LONG_PROMPT,
    Recurrent,
    RecurrentCases,
    RecurrentDiagnostics,
    RecurrentInLlama,
    RecurrentSignature,
    new_state_of,
    state_operand,
    with_snapshots,
    with_whole_groups,
)
from parity.ops.recurrent.ssm_scan import DECAYS

GROUPINGS = {"tiled": 0, "consecutive": 1}
GROUPING_MEANINGS: dict[Number, str] = {
    0: "gives head h the key head h % key_heads (grouping tiled)",
    1: "gives head h the key head h / (heads / key_heads) (grouping consecutive)",
}
STATE = state_operand("heads", "values", "k")
GATE_EDGES = np.array([0, 0, -1e-8, -20, -90, -110], np.float32)
BETA_EDGES = np.array([0, 1, 1e-6, 1.5], np.float32)
STRONGEST_DAMPED = 1.75  # of beta * |key|^2; at 2, an error along the key no longer shrinks


def _lengths(vectors: Doubles) -> Doubles:
    return np.asarray(np.sqrt(np.einsum("...k,...k", vectors, vectors)))


def _unit(vectors: Floats) -> Floats:
    """Summed in order, so that every NumPy gives the same bits."""
    return np.asarray(vectors / np.sqrt(sum_in_order(vectors * vectors, np.float32) + np.float32(1e-6)))


@dataclass(frozen=True)
class DeltaRule:
    """In float64. All but the state are [tokens, sequences, heads, k or 1]."""

    case: Case
    state: Doubles
    x: Doubles
    query: Doubles  # scaled
    key: Doubles
    gate: Doubles
    beta: Doubles
    recalls: str = "decayed"  # the state whose product with the key is taken from x: or "old", or "none"
    reads_old_state: bool = False

    @classmethod
    def of(cls, case: Case) -> Self:
        x, query, key, gate, beta = (
            case.doubles(role).swapaxes(0, 1) for role in ("x", "query", "key", "gate", "beta")
        )
        heads, key_heads = np.arange(case.sizes["heads"]), case.sizes["key_heads"]
        own = heads // (len(heads) // key_heads) if case.settings["grouping"] else heads % key_heads
        return cls(
            case, case.doubles("state"), x, query[:, :, own] / case.k**0.5, key[:, :, own], gate, beta[..., None]
        )

    def _run(self) -> tuple[Doubles, Doubles, Doubles]:
        """The outputs, the last state, and the length of each of the state's rows after each token."""
        state, (out, squares) = self.state, np.empty((2, *self.x.shape))
        steps = np.exp(self.gate)[..., None, :], self.x[..., None], self.key[..., None], self.query[..., None]
        written = (self.beta * self.key)[..., None, :]
        for token, (decay, x, key, query) in enumerate(zip(*steps, strict=True)):
            decayed = state * decay
            if self.recalls != "none":
                x = x - (state if self.recalls == "old" else decayed) @ key
            state = decayed + x * written[token]
            out[token] = ((decayed if self.reads_old_state else state) @ query)[..., 0]
            squares[token] = np.einsum("...k,...k", state, state)
        return out, state, np.sqrt(squares)

    def estimate(self) -> Estimate:
        """Bounds the length of each row's error. A step does not lengthen that, though it may enlarge its elements."""
        out, state, lengths = self._run()
        decays, key, k = np.exp(self.gate), _lengths(self.key)[..., None], self.case.k
        slowest, strength = decays.max(axis=-1, keepdims=True), self.beta * key**2
        growth = slowest * np.maximum(1, np.abs(1 - strength))
        # A chunked kernel computes with the state at its chunk's start, even where later tokens have overwritten that.
        size = carried(_lengths(self.state), slowest, lengths, np.maximum)
        of_decay = (decays * decay_error(self.gate)).max(axis=-1, keepdims=True) * size[:-1]
        anywhere = of_decay * np.maximum(1, np.abs(1 - strength)) + 2 * ULP * size[1:]
        # The rounding of beta * (x - state . key) lies along the key, where the same step shrinks the old error by
        # 1 - strength. Together they add at most along^2 / (strength * (2 - strength)) to the error's square.
        along = np.abs(self.beta) * key * ((k + 16) * slowest * size[:-1] * key + 16 * np.abs(self.x)) * ULP
        is_damped = (strength > 0) & (strength <= STRONGEST_DAMPED)
        squared = along**2 / np.where(is_damped, strength * (2 - strength), np.inf)
        start = np.zeros(1)
        error = carried(start, growth, anywhere + along * ~is_damped) + np.sqrt(carried(start, growth**2, squared))
        out_error = (error[1:] + (k + 16) * ULP * size[1:]) * _lengths(self.query)[..., None]
        state_error = np.broadcast_to((error[-1] + 16 * ULP * size[-1])[..., None], state.shape)
        rounding = self.case.joined([out_error.swapaxes(0, 1), state_error]) + UNDERFLOW
        return Estimate(self.case.joined([out.swapaxes(0, 1), state]), rounding)


def _transposed_state(lab: Lab) -> Diagnosis | None:
    for case, got in runs_of(lab):
        out, state = case.split(got)
        if not lab.explains(case.having(state=case["state"].swapaxes(2, 3)), case.joined([out, state.swapaxes(2, 3)])):
            return None
    fix = 'if that is meant, give state and any new_state the axes "sequences, heads, k, values" in the manifest'
    return Diagnosis("operand", "keeps the state transposed: in llama.cpp its rows run along the key", fix)


class GatedDeltaNet(Recurrent):
    name = "gated_delta_net"
    operands = (
        Operand("x", ("sequences", "tokens", "heads", "values")),
        Operand("query", ("sequences", "tokens", "key_heads", "k")),
        Operand("key", ("sequences", "tokens", "key_heads", "k")),
        Operand("gate", ("sequences", "tokens", "heads", "decays")),
        Operand("beta", ("sequences", "tokens", "heads")),
        STATE,
        IDS,
    )
    pieces = (Operand("out", operands[0].axes, overwrites="x"), new_state_of(STATE))
    sizes: ClassVar = {
        "heads": Size(1),
        "key_heads": Size("heads", shared_by="heads"),
    }
    settings: ClassVar = {
        "decay": Setting(0, usual=(0, 1), tried=(1,), names=DECAYS),
        "grouping": Setting(0, usual=(0, 1), tried=(1,), names=GROUPINGS, meanings=GROUPING_MEANINGS),
    }

    def is_valid(self, case: Case) -> bool:
        sizes = case.sizes
        return not sizes["heads"] % sizes["key_heads"] and sizes["decays"] == (case.k if case.settings["decay"] else 1)

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Estimate:
        return DeltaRule.of(case).estimate()


class GatedDeltaNetSignature(RecurrentSignature, of=GatedDeltaNet):
    forms: ClassVar = {**RecurrentSignature.forms, "scale": ()}

    def in_forms(self, case: Case, roles: Collection[str]) -> dict[str, Array | Number]:
        return super().in_forms(case, roles) | {"scale": float(1 / np.sqrt(np.float32(case.k)))}


class GatedDeltaNetCases(RecurrentCases, of=GatedDeltaNet):
    largest: ClassVar = {"sequences": 32, "tokens": 8192, "heads": 128, "key_heads": 32, "k": 256}
    pool_axes = tuple(largest)
    # Qwen3.5 and Kimi Linear; then a few of such heads over a prompt.
    model_shapes = (
        *((1, 1, 32, 16, 128), (2, 2, 48, 16, 128), (1, 3, 32, 32, 128)),
        *((1, 133, 2, 1, 128), (1, 1029, 1, 1, 64), (2, 2051, 4, 2, 8)),
    )
    device_shapes = ((2, 1, 4, 2, 128), (1, 5, 2, 2, 64), (1, 133, 2, 1, 128))

    def drawn(self, noise: Noise, sizes: Sizes, given: Mapping[str, Number]) -> Case:
        sequences, tokens, heads, key_heads, k = (sizes[axis] for axis in self.largest)
        query, key = (_unit(noise.floats(sequences, tokens, key_heads, k)) for _ in range(2))
        rate = rates(noise, heads, k if given.get("decay") else 1)
        gate = -rate * np.abs(noise.floats(sequences, tokens, *rate.shape))
        x, beta = noise.floats(sequences, tokens, heads, k), np.abs(noise.floats(sequences, tokens, heads))
        state = noise.floats(sequences, heads, k, k) / 2
        return self.op.case("random", given, x=x, query=query, key=key, gate=gate, beta=beta, state=state)

    def random(self, noise: Noise, sizes: Sizes) -> Case:
        return self.drawn(noise, sizes, {"decay": int(sizes.get("decays", 1) > 1)})

    def with_hazards(self, case: Case, noise: Noise) -> Case:
        """Keys that repeat make a chunk's triangular system far from diagonal."""
        middle = case.tokens // 2
        case["key"][:, middle : middle + 40] = case["key"][:, middle : middle + 1]
        case["gate"][:, :, -1] = sprinkled(case["gate"][:, :, -1], noise, GATE_EDGES)
        case["gate"][:, middle // 2, -1] = GATE_EDGES[-1]
        return case.having(beta=sprinkled(case["beta"], noise, BETA_EDGES))

    def cases(self, noise: Noise) -> Iterator[Case]:
        for (word, decay), (grouped, grouping) in product(DECAYS.items(), GROUPINGS.items()):
            case, start = partial(self.named, noise, decay=decay, grouping=grouping), f"{word}-{grouped}"
            yield case(f"{start}-decode", (2, 1, 4, 2, 8))
            yield replace(case(f"{start}-groups", (2, 3, 6, 2, 5)), probed=True)
            yield case(f"{start}-heads", (2, 2, 3, 3, 3))
            yield case(f"{start}-prompt", (1, 70, 1, 1, 4))
            yield case(f"{start}-long-prompt", (1, LONG_PROMPT, 1, 1, 2))
            yield self.with_hazards(case(f"{start}-edges", (1, 40, 2, 2, 4)), noise)
            yield case(f"{start}-qwen", (1, 3, 4, 2, 128))
            for k in (64, 67, 128):
                yield case(f"{start}-length-{k}", (1, 2, 1, 1, k))

    def fitted(self, sizes: Sizes) -> Sizes:
        return with_whole_groups(sizes, "key_heads")

    @property
    def cut_axes(self) -> tuple[str, ...]:
        return *self.op.axes, *self.op.sizes


class GatedDeltaNetInLlama(RecurrentInLlama, of=GatedDeltaNet):
    nodes = ("GATED_DELTA_NET",)
    libm = ("expf",)

    def ggml_graph(self, case: Case) -> Graph:
        sequences, tokens, heads, key_heads, k = (case.sizes[axis] for axis in CaseMaker.of(self.op).largest)

        def for_each_head(role: str) -> Graph | str:
            """The node tiles its key heads, so llama.cpp repeats them first for a model that does not."""
            if not case.settings["grouping"]:
                return role
            apart = Graph("ggml_reshape_4d", role, k, 1, key_heads, tokens * sequences)
            repeated = Graph("ggml_repeat_4d", apart, k, heads // key_heads, key_heads, tokens * sequences)
            return Graph("ggml_reshape_4d", repeated, k, heads, tokens, sequences)

        beta, snapshots = Graph("ggml_reshape_4d", "beta", 1, heads, tokens, sequences), 1
        query, key = for_each_head("query"), for_each_head("key")
        return Graph("ggml_gated_delta_net", query, key, "x", "gate", beta, "state", snapshots)

    def of_node(self, node: TracedNode) -> list[Case]:
        query, key, x, gate, beta, state = map(node.numbers, range(6))
        sequences, _, heads, k = x.shape
        node.refuse(state.size != sequences * heads * k * k, "with snapshots of earlier states")
        node.refuse(query.shape[-1] != k or key.shape[-1] != k, "with keys and values of unequal size")
        if query.shape[2] != key.shape[2] or heads % key.shape[2]:
            query, key = (array[:, :, np.arange(heads) % array.shape[2]] for array in (query, key))
        query, key = (np.repeat(array, sequences // len(array), axis=0) for array in (query, key))
        state, given = state.reshape(sequences, heads, k, k), {"decay": int(gate.shape[-1] > 1)}
        case = self.op.case("", given, x=x, query=query, key=key, gate=gate, beta=beta[..., 0], state=state)
        return with_snapshots(case, node)

    def unusual_size(self, case: Case) -> str | None:
        return None if case.k in (16, 32, 64, 128) else "a head size other than 16, 32, 64 and 128"


class GatedDeltaNetFaults(KnownFaults, of=GatedDeltaNet):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        def changed(change: Callable[[DeltaRule], DeltaRule]) -> Callable[[Case], Estimate]:
            return lambda case: change(DeltaRule.of(case)).estimate()

        yield from causes.wrong_steps(
            {
                "does not divide by sqrt(k)": changed(lambda rule: replace(rule, query=rule.query * rule.case.k**0.5)),
                "divides by k, not by sqrt(k)": changed(
                    lambda rule: replace(rule, query=rule.query / rule.case.k**0.5)
                ),
                "takes state . key before the decay": changed(lambda rule: replace(rule, recalls="old")),
                "does not take state . key from x": changed(lambda rule: replace(rule, recalls="none")),
                "takes its output from the state before the token": changed(
                    lambda rule: replace(rule, reads_old_state=True)
                ),
            }
        )
        yield from causes.stale_states()


class GatedDeltaNetDiagnostics(RecurrentDiagnostics, of=GatedDeltaNet):
    experiments: ClassVar = {**causes.OF_INPUTS, "a transposed state": _transposed_state, **causes.OF_CARRYING}

    def simpler_cases(self, case: Case) -> dict[str, Case]:
        return {
            "without decay": case.having(gate=np.zeros_like(case["gate"])),
            "when beta is 1": case.having(beta=np.ones_like(case["beta"])),
        }

    def only_decaying(self, case: Case) -> Case:
        return case.having(beta=np.zeros_like(case["beta"]))

    def slowly_decaying(self, case: Case) -> Case:
        return case.having(gate=case["gate"] / np.float32(128 * case.tokens))
