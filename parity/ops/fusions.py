"""Sequences of ops that backends match and run as one kernel, and what such a kernel may give."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from parity.arrays import Array, unwritten
from parity.formats import F16, F32
from parity.inputs.noise import Noise
from parity.numeric.bounded import ULP
from parity.ops.add import Add, Mul
from parity.ops.base import Bound, Case, CaseMaker, CSignature, Estimate, Op
from parity.ops.matmul import Matmul
from parity.ops.rms_norm import RmsNorm
from parity.ops.rope import Rope
from parity.ops.set_rows import SetRows
from parity.ops.silu import Silu

FUSED = "fused"  # the name of every such case, for -k
SIGN_PATTERNS = 8


def fed(follower: Case, x: Array) -> Case:
    return follower.having(x=x.astype(np.float32).reshape(follower.x.shape))


def _bounds(case: Case, on_device: bool = False) -> Iterator[Bound]:
    arithmetic = case.op.arithmetic(case, F32 if CSignature.of(case.op).x_formats else None)
    if on_device:
        arithmetic = arithmetic.on_a_device()
    if isinstance(arithmetic, Estimate) and arithmetic.rounding is None:
        exact = arithmetic.exact.astype(np.float64).reshape(case.out_shape)
        yield Bound(exact, np.zeros(exact.shape), np.ones(exact.shape, bool))
    yield from arithmetic.every_bound


def _after(before: Bound, follower: Case) -> Bound:
    """A follower's output rests on one or two of its inputs, so some pattern of signs moves it as far as any can."""
    *_, own = _bounds(fed(follower, before.exact))
    # A fused kernel may skip the rounding between the two, and moving a float32 takes a whole step.
    doubt, moved = before.allowed + 4 * ULP * np.abs(before.exact), np.zeros(own.exact.shape)
    signs = np.random.default_rng(0).choice((-1, 1), (SIGN_PATTERNS, *doubt.shape))
    for sign in chain(signs, -signs):
        moved = np.maximum(moved, np.abs(next(_bounds(fed(follower, before.exact + sign * doubt))).exact - own.exact))
    allowed = own.allowed + 2 * moved + 2 * np.finfo(follower.op.out_dtype).eps * np.abs(own.exact)
    return Bound(own.exact, allowed, np.isfinite(allowed) & before.applies.all())


@dataclass(frozen=True, eq=False)
class Fusion:
    """Each follower's x is the output of the case before it."""

    head: Case
    followers: tuple[Case, ...]
    lines: tuple[int, ...] = ()  # the shape that rows take, where a reshape between two nodes would break the match

    def __str__(self) -> str:
        return " then ".join(follower.op.name for follower in self.followers)

    def missed(self, got: Array, on_device: bool = False) -> Bound | None:
        """The first bound that the output misses, or None if any sound way to compute the head explains it."""
        first = None
        with np.errstate(all="ignore"):
            for bound in _bounds(self.head, on_device):
                for follower in self.followers:
                    bound = _after(bound, follower)
                if bound.applies.any() and not (bound.outside(got) | unwritten(got)).any():
                    return None
                first = first or bound
        return first


def fusions_of(op: Op) -> Iterator[Fusion]:
    """Those that begin with the op. A norm's weight and bias, and ssm_conv's bias and SiLU, are in its own graph."""
    noise = Noise(f"{op} fusions")

    def case(of: Op, **sizes: int) -> Case:
        return replace(CaseMaker.of(of).random(noise, sizes), name=FUSED, fixed=False, generated=True)

    def norm(rows: int, k: int) -> Case:
        """One row is so small that eps decides it."""
        plain = case(RmsNorm(), rows=rows, k=k)
        return plain.having(
            x=plain.x * np.array([[2.0**-9]] + [[1]] * (rows - 1), np.float32), weight=1 + noise.floats(k)
        )

    for tokens in (1, 5):
        add, mul = (case(kind, rows=tokens, k=256) for kind in (Add(), Mul()))
        other_add = case(Add(), rows=tokens, k=256)
        rope = case(Rope(), tokens=tokens, heads=4, k=64)
        cache = noise.floats(8, 256).astype(np.float16)
        store = SetRows(F16).case(FUSED, x=add.x, indices=np.arange(tokens, 0, -1), cache=cache)
        if isinstance(op, Matmul):
            product = case(op, tokens=tokens, rows=256, k=256)
            yield from (Fusion(product, followers) for followers in ((add,), (add, other_add)))
        elif op == RmsNorm():
            yield Fusion(norm(tokens, 256), (add,))
            yield from (Fusion(norm(4 * tokens, 64), rest, (tokens, 4)) for rest in ((rope,), (rope, store)))
        elif op == Rope():
            yield Fusion(rope, (store,))
        elif op == Add():
            yield Fusion(add, (other_add, case(Add(), rows=tokens, k=256)))
        elif op == Silu():
            yield Fusion(case(op, rows=tokens, k=256), (mul,))
