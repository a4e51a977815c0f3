"""The gated ops: an activation of the gate `x`, times the up values `y`."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from parity.arrays import Array, Doubles, Floats
from parity.inputs.noise import Noise
from parity.nodes import unary
from parity.nodes.glu import clamped_swish, gated, times_clamped
from parity.nodes.unary import QUICK
from parity.numeric.bounded import Bounded, where
from parity.ops.activation import (
    BY_A_COARSE_EXP,
    FUNCTION_PARAMETER,
    Activation,
    ActivationCases,
    ActivationFaults,
    ActivationInLlama,
    ActivationSignature,
    CurveDomain,
    CurveMistakes,
    Numbers,
    factor_of,
)
from parity.ops.base import (
    Case,
    Graph,
    Number,
    Operand,
    Rewrite,
    Setting,
    Sizes,
    misreadings,
    sound_formulas,
    wrong_formulas,
)
from parity.ops.base.floats import libm
from parity.ops.base.ggml import TracedNode
from parity.ops.gelu import Gelu, GeluErf
from parity.ops.silu import GeluQuick, Silu
from parity.ops.unary import Relu

# The roles of one buffer that holds both, each with the operands in its order and whether they alternate.
JOINED = {
    "gate_up": ("xy", False),
    "up_gate": ("yx", False),
    "gate_up_pairs": ("xy", True),
    "up_gate_pairs": ("yx", True),
}
IS_SWAPPED, PARAMS = 1, {"alpha": 2, "limit": 3}  # places in a node's op_params


def _joined(case: Case, order: str, alternate: bool) -> Array:
    return np.stack([case[role] for role in order], axis=2 if alternate else 1).reshape(len(case.x), -1)


def _read_as(given: str, read: str, case: Case) -> Case:
    """The case that a kernel sees if it gets the buffer `given`, and takes it for the buffer `read`."""
    joined, (order, alternate) = _joined(case, *JOINED[given]), JOINED[read]
    parts = (joined[:, 0::2], joined[:, 1::2]) if alternate else np.split(joined, 2, axis=1)
    return case.having(**dict(zip(order, parts, strict=True)))


def _split_whole(given: str, case: Case) -> Case:
    order, alternate = JOINED[given]
    halves = _joined(case, order, alternate).reshape(2, *case.x.shape)
    return case.having(**dict(zip(order, halves, strict=True)))


class Glu(Activation):
    """It goes first among the bases of an op, before the activation."""

    operands = (
        Operand("x"),
        Operand("y"),
        *(Operand(role, ("rows", "width"), optional=True, null=True) for role in JOINED),
    )

    def applied(self, case: Case, curve: Bounded) -> Bounded:
        return gated(curve, Bounded.exact(case["y"]))


class GluSignature(ActivationSignature, of=Glu):
    forms: ClassVar = {**dict.fromkeys(JOINED, ("x", "y")), "width": ("k",)}

    def conflict(self, said: Collection[str]) -> str | None:
        joined, *others = [role for role in JOINED if role in said] or [""]
        if not joined:
            return None
        if others := others + sorted(role for role in said if role.partition("_")[0] in ("x", "y")):
            return f"{joined!r} holds both gate and up, so args cannot have {others[0]!r} too."
        return None if "out" in said else f"args has {joined!r}, so it must have 'out' too."

    def in_forms(self, case: Case, roles: Collection[str]) -> Mapping[str, Array | Number]:
        return {"width": 2 * case.k} | {role: _joined(case, *form) for role, form in JOINED.items() if role in roles}


class GluCases(ActivationCases, of=Glu):
    up_spread: ClassVar[float] = 3

    def beside(self, x: Floats, noise: Noise) -> dict[str, Floats]:
        return {"y": noise.floats(*x.shape) * self.up_spread}

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        case = super().pool(noise, sizes, optional, given)
        return case.having(y=case["y"] * self.up_spread)


class GluInLlama(ActivationInLlama, of=Glu):
    def ggml_graph(self, case: Case) -> Graph:
        builder = f"ggml_{self.op.name}" if self.op.settings else f"ggml_{self.op.name}_split"
        return Graph(builder, "x", "y", *case.settings.values())

    def of_node(self, node: TracedNode) -> list[Case]:
        given = {name: node.float_param(PARAMS[name]) for name in self.op.settings}
        node.ignore(params=[FUNCTION_PARAMETER])
        if node.format(1):
            node.ignore(params=[IS_SWAPPED])
            return [node.by_rows(self.op, given, x=node.numbers(0), y=node.numbers(1))]
        halves = np.split(node.numbers(0), 2, axis=-1)
        gate, up = reversed(halves) if node.int_param(IS_SWAPPED) else halves
        return [node.by_rows(self.op, given, x=gate, y=up)]


class GluFaults(ActivationFaults, of=Glu):
    op: Glu

    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        def activated(case: Case) -> Array:
            return self.op.curve(Bounded.exact(case.x), {**self.op.constants, **case.settings}).value

        yield from misreadings(
            {
                "has x and y swapped: it takes gate and up the other way round": lambda case: case.having(
                    x=case["y"], y=case.x
                ),
            }
        )
        for given, (_, alternates) in JOINED.items():
            others = (read for read, (_, other_alternates) in JOINED.items() if other_alternates != alternates)
            yield from misreadings(
                {f"reads {given} as if it were {read}": partial(_read_as, given, read) for read in others}
            )
            if not alternates:
                yield from misreadings(
                    {f"splits the whole of {given} in two, and not each row": partial(_split_whole, given)}
                )
        yield from super().own_faults(case)
        yield from wrong_formulas(
            {
                "leaves out the factor y": activated,
                "adds y, and does not multiply by it": lambda case: activated(case) + case["y"],
            }
        )


class Swiglu(Glu, Silu):
    name = "swiglu"


class SwigluInLlama(GluInLlama, of=Swiglu):
    nodes = ("SWIGLU",)
    libm = ("expf",)


class Geglu(Glu, Gelu):
    name = "geglu"


class GegluInLlama(GluInLlama, of=Geglu):
    nodes = ("GEGLU",)
    libm = ("tanhf",)


class GegluErf(Glu, GeluErf):
    name = "geglu_erf"


class GegluErfInLlama(GluInLlama, of=GegluErf):
    nodes = ("GEGLU_ERF",)
    libm = ("erff",)


class GegluQuick(Glu, GeluQuick):
    name = "geglu_quick"


class GegluQuickInLlama(GluInLlama, of=GegluQuick):
    nodes = ("GEGLU_QUICK",)
    libm = ("expf",)


class Reglu(Glu, Relu):
    name = "reglu"
    domain = replace(Relu.domain, extremes=Relu.domain.extremes[:-2])

    def applied(self, case: Case, curve: Bounded) -> Bounded:
        return where(curve.value == 0, 0, super().applied(case, curve))  # never -0


class RegluInLlama(GluInLlama, of=Reglu):
    nodes = ("REGLU",)


def _limit(default: float) -> Setting:
    return Setting(default, (np.inf, 7, 10), (0.5, 3.0), meanings={np.inf: "leaves out the clamps"})


class ClampedSwiglu(Glu):
    """The gate is clamped above, and the up values on both sides."""

    added: ClassVar[int]  # to the clamped up values
    cheap_method = BY_A_COARSE_EXP
    domain = CurveDomain(spread=12, extremes=Silu.domain.extremes)
    mistakes = CurveMistakes(tame=30, against_overflow=Silu.mistakes.against_overflow)

    def curve(self, x: Bounded, numbers: Numbers) -> Bounded:
        return clamped_swish(x, numbers["limit"], numbers.get("alpha", 1))

    def applied(self, case: Case, curve: Bounded) -> Bounded:
        return times_clamped(curve, Bounded.exact(case["y"]), case.settings["limit"], self.added)


class ClampedSwigluCases(GluCases, of=ClampedSwiglu):
    up_spread = 12


class ClampedSwigluInLlama(GluInLlama, of=ClampedSwiglu):
    libm = ("expf",)
    has_vector_exp = False


class ClampedSwigluFaults(GluFaults, of=ClampedSwiglu):
    op: ClampedSwiglu

    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        yield from super().own_faults(case)

        def with_swish(formula: Callable[..., Array], case: Case) -> Array:
            def swish(x: Doubles) -> Array:
                return unary.gelu_quick(Bounded.exact(x), slope=case.settings.get("alpha", 1)).value

            return formula(swish, case.doubles("x"), case.doubles("y"), case.settings["limit"])

        one, other = self.op.added, 1 - self.op.added
        by_swish: dict[str, Callable[..., Array]] = {
            "does not clamp the gate": lambda f, x, y, top: f(x) * (y.clip(-top, top) + one),
            "clamps the gate below too": lambda f, x, y, top: f(x.clip(-top, top)) * (y.clip(-top, top) + one),
            "clamps the gate after its activation": lambda f, x, y, top: f(x).clip(max=top) * (y.clip(-top, top) + one),
            "does not clamp y": lambda f, x, y, top: f(x.clip(max=top)) * (y + one),
            "clamps y only above": lambda f, x, y, top: f(x.clip(max=top)) * (y.clip(max=top) + one),
            "computes plain SwiGLU": lambda f, x, y, top: unary.silu(Bounded.exact(x)).value * y,
            ("does not add 1 to y" if one else "adds 1 to y"): lambda f, x, y, top: (
                f(x.clip(max=top)) * (y.clip(-top, top) + other)
            ),
            "adds 1 to y before it clamps": lambda f, x, y, top: f(x.clip(max=top)) * (y + 1).clip(-top, top),
        }
        yield from wrong_formulas({detail: partial(with_swish, formula) for detail, formula in by_swish.items()})

        def by_reciprocal(case: Case) -> Array:
            gate = np.minimum(case.x, case.settings["limit"])
            sigmoid = 1 / (1 + libm("expf", -case.settings.get("alpha", 1) * gate))
            return np.asarray(gate * sigmoid * factor_of(case).astype(np.float32))

        yield from sound_formulas(
            {"multiplies the gate by its sigmoid, where llama.cpp divides it by 1 + exp": by_reciprocal}
        )


class SwigluOai(ClampedSwiglu):
    """gpt-oss's: gate * sigmoid(alpha * gate) * (up + 1)"""

    name = "swiglu_oai"
    settings: ClassVar = {"alpha": Setting(QUICK, usual=(1, QUICK), tried=(1.0, 2.5)), "limit": _limit(7.0)}
    added = 1
    domain = replace(ClampedSwiglu.domain, fixed_settings=({}, {"alpha": 1.25, "limit": 3.0}))


class SwigluOaiInLlama(ClampedSwigluInLlama, of=SwigluOai):
    nodes = ("SWIGLU_OAI",)


class SwigluClamp(ClampedSwiglu):
    """silu(gate) * up"""

    name = "swiglu_clamp"
    settings: ClassVar = {"limit": _limit(10.0)}
    added = 0
    domain = replace(ClampedSwiglu.domain, fixed_settings=({}, {"limit": 7.0}, {"limit": 3.0}))


class SwigluClampInLlama(ClampedSwigluInLlama, of=SwigluClamp):
    nodes = ("SWIGLU_CLAMP",)
