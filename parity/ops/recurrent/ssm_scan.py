"""Mamba's scan. With step = softplus(dt), a token makes state * exp(step * a) + step * x * b, and gives state . c.

Models add dt_bias to dt first, and skip * x to the output. llama.cpp does so in nodes of their own.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np

from parity.arrays import Array, Doubles
from parity.formats import I32, Format
from parity.inputs.noise import Noise
from parity.numeric.bounded import ULP, UNDERFLOW
from parity.numeric.precision import F16_LEAST_NORMAL, F16_ULP
from parity.ops.base import (
    Case,
    Diagnosis,
    Estimate,
    Graph,
    KnownFaults,
    Lab,
    Number,
    Rewrite,
    Sizes,
    TracedNode,
    misreadings,
)
from parity.ops.base.floats import both_signs
from parity.ops.base.roles import Operand, Setting, Size
from parity.ops.base.soundness import Coarse
from parity.ops.recurrent import causes
from parity.ops.recurrent.decay import carried, decay_error, rates, sprinkled
from parity.ops.recurrent.op import (
    IDS,
    LONG_PROMPT,
    Recurrent,
    RecurrentCases,
    RecurrentDiagnostics,
    RecurrentInLlama,
    new_state_of,
    state_operand,
    with_snapshots,
    with_whole_groups,
)

DECAYS = {"head": 0, "element": 1}
STATE = state_operand("heads", "head_dim", "k")
# Around where softplus is cut off by llama.cpp and by others, where 1 + exp(dt) is 1, and where exp overflows.
DT_EDGES = both_signs(0.0, 4.1, 5.1, 6.1, 8.1, 10.1, 15.1, 17, 19.9, 20, 20.1, 30, 88, 89, 104)
AS_PRODUCTS = "scans a chunk of tokens by matrix products, with operands in F16 or TF32"
STATE_VALUES_AT_ONCE = 1 << 15  # elements of the states of a run of tokens


@dataclass(frozen=True)
class Scan:
    """In float64. All but the state are [tokens, sequences, heads, head_dim or 1, k or 1]."""

    case: Case
    state: Doubles
    x: Doubles
    dt: Doubles
    a: Doubles
    b: Doubles
    c: Doubles
    step: Doubles
    reads_old_state: bool = False

    @classmethod
    def of(cls, case: Case) -> Self:
        x, dt, b, c = (case.doubles(role).swapaxes(0, 1) for role in ("x", "dt", "b", "c"))
        b, c = (np.repeat(array, case.sizes["heads"] // case.sizes["groups"], axis=2)[..., None, :] for array in (b, c))
        dt = (dt + case.doubles("dt_bias", 0))[..., None, None]
        return cls(case, case.doubles("state"), x[..., None], dt, case.doubles("a")[:, None], b, c, np.logaddexp(0, dt))

    def estimate(self) -> Estimate:
        """Beside the state run the sum of its terms' sizes and its error, and both decay as it does."""
        # log(1 + exp(dt)) rounds the sum, which is an absolute error however small the step is.
        step_error = (3 + 6 * np.abs(self.step) + (6 + 3 * np.abs(self.dt)) / (1 + np.exp(-self.dt))) * ULP
        logs = self.step * self.a
        # An error in a decay scales the state as it is, and so does the rounding of each new state.
        decays, of_state = np.exp(logs), decay_error(logs) + step_error * np.abs(self.a) + ULP
        # A chunked kernel rounds each term's own exponent, so this part does not shrink when terms cancel.
        of_terms = 4 * ULP * np.abs(logs)
        out, out_error, out_size = np.empty((3, *self.x.shape[:-1]))
        state, size, error = self.state[None], np.abs(self.state)[None], np.zeros(1)
        count, read = (
            max(1, STATE_VALUES_AT_ONCE // self.state.size),
            slice(-1) if self.reads_old_state else slice(1, None),
        )
        for run in (slice(first, first + count) for first in range(0, len(out), count)):
            product, decay = self.x[run] * self.b[run], decays[run]
            state = carried(state[-1], decay, product * self.step[run])
            size = carried(size[-1], decay, np.abs(product * self.step[run]))
            added = (decay * of_state[run]) * np.abs(state[:-1]) + (decay * of_terms[run]) * size[:-1]
            error = carried(error[-1], decay, added + np.abs(product) * step_error[run])
            out[run] = np.einsum("...k,...k", state[read], self.c[run])
            out_size[run] = np.einsum("...k,...k", size[read], np.abs(self.c[run]))
            with_sum = error[read] + size[read] * ((self.case.k + 16) * ULP)
            out_error[run] = np.einsum("...k,...k", with_sum, np.abs(self.c[run]))
        skipped = self.x[..., 0] * self.case.doubles("skip", 0)[..., None]
        out, out_error = out + skipped, out_error + np.abs(skipped) * (self.case.k + 16) * ULP  # it may start the sum
        rounding = self.case.joined([out_error.swapaxes(0, 1), error[-1] + size[-1] * 16 * ULP]) + UNDERFLOW
        exact = self.case.joined([out.swapaxes(0, 1), state[-1]])
        return Estimate(exact, rounding, coarse_on_device=self._as_products(out_size, size[-1]))

    def _as_products(self, out_size: Doubles, state_size: Doubles) -> Coarse:
        """Mamba 2's chunked form, which CUDA takes for long prompts. The sizes are sums of the terms' magnitudes."""
        # A term has four narrow factors, and its decay comes from the difference of two running sums of the steps.
        share = 4 * F16_ULP + 8 * ULP * np.abs(self.a).max(axis=-1, keepdims=True) * np.cumsum(self.step, axis=0)
        # A factor that is subnormal in F16 is off by a fixed amount, times the other factor.
        inputs, b = np.cumsum(np.abs(self.x * self.step), axis=0), np.cumsum(np.abs(self.b), axis=0)
        least = F16_ULP * F16_LEAST_NORMAL
        of_out = share[..., 0] * out_size + least * (inputs[..., 0] + (b * np.abs(self.c)).sum(axis=-1))
        of_state = share[-1] * state_size + least * (inputs[-1] + b[-1])
        return Coarse(self.case.joined([of_out.swapaxes(0, 1), of_state]), "half-precision", AS_PRODUCTS)


def _with_late_bias(scan: Scan) -> Scan:
    bias = scan.case.doubles("dt_bias", 0)[..., None, None]
    return replace(scan, step=np.logaddexp(0, scan.dt - bias) + bias)


def _softplus(lab: Lab) -> Diagnosis | None:
    """A diagnosis if the kernel's softplus of dt is wrong. From a state of zeros, with x and b all ones, the new state
    is the step."""
    dt = np.unique(np.concatenate([DT_EDGES, np.arange(-20, 21, 0.5, dtype=np.float32)]))
    case = lab.random(lab.case.k, rows=len(dt), tokens=1)
    ones = {role: np.ones_like(case[role]) for role in ("x", "b")}
    case = case.having(**ones, state=np.zeros_like(case["state"]), dt=np.zeros_like(case["dt"]) + dt[:, None, None])
    got = lab.output(case)
    bad = lab.judge(case, got).bad
    if bad is None:
        return None
    wrong, steps = case.split(bad)[1].reshape(len(dt), -1), case.split(got)[1].reshape(len(dt), -1)[:, 0]
    # A fault in softplus shows in every element, and not for every dt.
    if wrong.all() or not wrong.any() or (wrong != wrong[:, :1]).any():
        return None
    dt, steps = dt[wrong[:, 0]], steps[wrong[:, 0]]
    fix = "compute dt > 20 ? dt : logf(1 + expf(dt))"
    if not np.isfinite(steps).any():
        return Diagnosis("not-stabilized", f"its softplus overflows: it gives {steps[0]} for dt = {dt[0]:g}", fix)
    if np.array_equal(steps, dt):
        return Diagnosis("wrong-formula", f"its softplus gives dt itself too early, as for dt = {dt[0]:g}", fix)
    detail = f"its softplus is wrong for dt from {dt[0]:g} to {dt[-1]:g}: it gives {steps[0]:g} for the first"
    return Diagnosis("wrong-formula", detail, fix)


class SsmScan(Recurrent):
    name = "ssm_scan"
    operands = (
        Operand("x", ("sequences", "tokens", "heads", "head_dim")),
        Operand("dt", ("sequences", "tokens", "heads")),
        Operand("a", ("heads", "decays")),
        Operand("b", ("sequences", "tokens", "groups", "k")),
        Operand("c", ("sequences", "tokens", "groups", "k")),
        STATE,
        IDS,
        Operand("dt_bias", ("heads",), optional=True, neutral=0),
        Operand("skip", ("heads",), optional=True, neutral=0),
    )
    pieces = (Operand("out", operands[0].axes, overwrites="x"), new_state_of(STATE))
    sizes: ClassVar = {
        "heads": Size(1),
        "head_dim": Size(1),
        "groups": Size(1, shared_by="heads"),
    }
    settings: ClassVar = {"decay": Setting(0, usual=(0, 1), tried=(1,), names=DECAYS)}

    def is_valid(self, case: Case) -> bool:
        sizes = case.sizes
        return not sizes["heads"] % sizes["groups"] and sizes["decays"] == (case.k if case.settings["decay"] else 1)

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Estimate:
        return Scan.of(case).estimate()


class SsmScanCases(RecurrentCases, of=SsmScan):
    largest: ClassVar = {"sequences": 32, "tokens": 8192, "heads": 8192, "head_dim": 256, "groups": 16, "k": 256}
    pool_axes = tuple(largest)
    # Mamba 2.8B, Mamba-2 130M, Codestral Mamba and Falcon-H1; then a few of such heads over a prompt.
    model_shapes = (
        *((1, 1, 5120, 1, 1, 16), (1, 17, 5120, 1, 1, 16), (2, 3, 24, 64, 1, 128), (1, 1, 128, 64, 8, 128)),
        *((1, 2, 24, 128, 1, 256), (1, 261, 2, 64, 1, 128), (1, 2051, 32, 1, 1, 16), (2, 1029, 4, 4, 2, 16)),
    )
    device_shapes = ((2, 3, 128, 1, 1, 16), (1, 40, 128, 1, 1, 16), (2, 3, 4, 16, 2, 128), (1, 261, 2, 16, 1, 128))

    def drawn(self, noise: Noise, sizes: Sizes, given: Mapping[str, Number]) -> Case:
        plain = (operand for operand in self.op.operands if not operand.optional and operand.role != "a")
        drawn = {operand.role: noise.floats(*(sizes[axis] for axis in operand.axes)) for operand in plain}
        a = -rates(noise, sizes["heads"], sizes["k"] if given.get("decay") else 1)
        return self.op.case("random", given, **drawn | {"a": a, "dt": drawn["dt"] * 3 - 1})

    def random(self, noise: Noise, sizes: Sizes) -> Case:
        return self.drawn(noise, sizes, {"decay": int(sizes.get("decays", 1) > 1)})

    def with_hazards(self, case: Case, noise: Noise) -> Case:
        return _with_dt(case, sprinkled(case["dt"], noise, DT_EDGES))

    def cases(self, noise: Noise) -> Iterator[Case]:
        for word, decay in DECAYS.items():
            case = partial(self.named, noise, decay=decay)
            yield case(f"{word}-decode", (2, 1, 7, 1, 1, 16))
            yield case(f"{word}-one-head", (1, 3, 1, 5, 1, 7))
            yield case(f"{word}-heads", (1, 4, 3, 2, 1, 16))
            yield replace(case(f"{word}-groups", (3, 3, 6, 2, 2, 5)), probed=True)
            yield case(f"{word}-long-state", (1, 2, 2, 1, 1, 101))
            yield case(f"{word}-prompt", (1, 70, 5, 1, 1, 16))
            yield case(f"{word}-long-prompt", (1, LONG_PROMPT, 1, 1, 1, 16))
            edges = case(f"{word}-dt-edges", (len(DT_EDGES), 1, 1, 1, 1, 4))
            yield _with_dt(edges, DT_EDGES[:, None, None])
            for role in ("dt_bias", "skip"):
                yield case(f"{word}-{role.replace('_', '-')}", (2, 1, 3, 1, 1, 16)).having(**{role: noise.floats(3)})
        yield self.named(noise, "mamba2", (1, 3, 2, 64, 1, 128))
        yield self.named(noise, "mamba2-groups", (1, 1, 4, 64, 2, 128))

    def fitted(self, sizes: Sizes) -> Sizes:
        return with_whole_groups(sizes, "groups")

    @property
    def cut_axes(self) -> tuple[str, ...]:
        return *self.op.axes, *self.op.sizes

    def k_step(self, case: Case, x_format: Format | None) -> int:
        return case.k if case.settings["decay"] else 1


class SsmScanInLlama(RecurrentInLlama, of=SsmScan):
    nodes = ("SSM_SCAN",)
    libm = ("expf", "logf")

    def ggml_graph(self, case: Case) -> Graph:
        ids, snapshots = Graph("ggml_cast", Graph("ggml_arange", 0.0, float(len(case.x)), 1.0), I32.id), 1
        dt = Graph("ggml_add", "dt", "dt_bias") if "dt_bias" in case else "dt"
        both = Graph("ggml_ssm_scan", "state", "x", dt, "a", "b", "c", ids, snapshots)
        if "skip" not in case:
            return both
        skipped = Graph("ggml_mul", "x", Graph("ggml_reshape_2d", "skip", 1, case.sizes["heads"]))
        size = case.x.size
        out = Graph("ggml_add", Graph("ggml_view_1d", both, size, 0), Graph("ggml_reshape_1d", skipped, size))
        return Graph("ggml_concat", out, Graph("ggml_view_1d", both, case["state"].size, 4 * size), 0)

    def of_node(self, node: TracedNode) -> list[Case]:
        states, x, dt, a, b, c = map(node.numbers, range(6))
        state, given = states[node.numbers(6, I32).ravel()], {"decay": int(a.shape[-1] > 1)}
        case = self.op.case("", given, x=x, dt=dt[0], a=a[0, 0], b=b, c=c, state=state)
        return with_snapshots(case, node)


class SsmScanFaults(KnownFaults, of=SsmScan):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        def with_decays(choose: Callable[[Array], Array], case: Case) -> Case:
            return case.having(a=np.broadcast_to(choose(case["a"]), case["a"].shape))

        yield from misreadings(
            {
                "takes a for a logarithm, and decays by -exp(a)": lambda case: case.having(
                    a=-np.exp(case.doubles("a"))
                ),
                "takes one decay for each head from a, which has one for each element": partial(
                    with_decays, lambda a: a.ravel()[: len(a), None]
                ),
            }
        )

        def changed(change: Callable[[Scan], Scan]) -> Callable[[Case], Estimate]:
            return lambda case: change(Scan.of(case)).estimate()

        def weighted(weight: Callable[[Scan], Array]) -> Callable[[Case], Estimate]:
            return changed(lambda scan: replace(scan, b=scan.b * weight(scan) / scan.step))

        yield from causes.wrong_steps(
            {
                "takes dt as the step, without softplus": changed(lambda scan: replace(scan, step=scan.dt)),
                "adds dt_bias after softplus": changed(_with_late_bias),
                "takes its output from the state before the token": changed(
                    lambda scan: replace(scan, reads_old_state=True)
                ),
                "does not multiply x by the step": weighted(lambda scan: np.ones(1)),
                "multiplies x by dt, not by its softplus": weighted(lambda scan: scan.dt),
                "multiplies x by (exp(step * a) - 1) / a, not by the step": (
                    weighted(lambda scan: np.expm1(scan.step * scan.a) / scan.a)
                ),
                "decays the state after adding the token to it": weighted(
                    lambda scan: scan.step * np.exp(scan.step * scan.a)
                ),
            }
        )
        yield from causes.stale_states()


class SsmScanDiagnostics(RecurrentDiagnostics, of=SsmScan):
    experiments: ClassVar = {**causes.OF_INPUTS, "its softplus": _softplus, **causes.OF_CARRYING}

    def simpler_cases(self, case: Case) -> dict[str, Case]:
        unit_steps = np.broadcast_to(np.log(np.e - 1) - case.operands.get("dt_bias", 0), case["dt"].shape)
        return {
            "without decay": case.having(a=np.zeros_like(case["a"])),
            "when each step, softplus(dt), is 1": case.having(dt=unit_steps.astype(np.float32)),
        }

    def only_decaying(self, case: Case) -> Case:
        return case.having(x=np.zeros_like(case.x))

    def slowly_decaying(self, case: Case) -> Case:
        return case.having(a=case["a"] / np.float32(4096 * case.tokens))


def _with_dt(case: Case, dt: Array) -> Case:
    """A long step gets a small x, or its token would drown the errors of all the others."""
    return case.having(dt=dt, x=case.x / np.maximum(dt, 1)[..., None])
