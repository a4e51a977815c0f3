"""Which experts the tokens go to: in fixed cases and in generated ones."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.arrays import Array
from parity.formats import I32
from parity.inputs.noise import Noise
from parity.ops.base import HardInput, Operand, Pool, Size, Sizes, TracedNode
from parity.ops.base.pool import Folded

IDS = Operand("ids", ("tokens", "used"), I32, points_into="experts")
EXPERTS = Size(needed=False)
# Expert e of a large case copies expert e % 3 of its pool, so an id that is off by a power of two shows.
POOL_EXPERTS = 3


def ids_of(node: TracedNode) -> Array:
    ids = node.numbers(2, I32)[0, 0]
    node.refuse((ids < 0).any(), "with slots that have no expert")
    return np.asarray(ids)


def even_ids(noise: Noise, tokens: int, used: int, experts: int) -> Array:
    """Random expert ids [tokens, used], as a router gives them: distinct within a token, and in no order."""
    return np.argsort(noise.floats(tokens, experts), axis=1, kind="stable")[:, :used].astype(np.int32)


def uneven_ids(noise: Noise, tokens: int, used: int, experts: int) -> Array:
    """Every token goes to expert 2, and to the later ones ever more seldom. None goes to 0 or 3."""
    liking = noise.integers(0, 4 * experts, tokens, experts) - 3 * np.arange(experts)
    liking[:, 2], liking[:, [0, 3]] = 8 * experts, -8 * experts
    chosen = np.argsort(-liking, axis=1, kind="stable")[:, :used]
    return np.take_along_axis(chosen, even_ids(noise, tokens, used, used), axis=1).astype(np.int32)


def generated_ids(sizes: Sizes, turn: int) -> Array:
    """Distinct within a token, unevenly spread, and with the last expert among them. The one before the last gets
    every token on an even turn, so that a list of its tokens runs over into one that is in use; else it gets none."""
    tokens, used, experts = sizes["tokens"], sizes["used"], sizes["experts"]
    if experts == 1:
        return np.zeros((tokens, used), np.int32)
    rng = np.random.default_rng([tokens, used, experts, turn])
    others = np.append(experts - 1, rng.permutation(experts - 2))
    starts = (rng.random((tokens, 1)) ** 3 * len(others)).astype(int)
    starts[-1] = 0
    ids = others[(starts + np.arange(used)) % len(others)]
    if used == experts or turn % 2 == 0:
        sharing_tokens = tokens - 1 if used == 1 else tokens
        ids[:sharing_tokens, -1] = experts - 2
    return rng.permuted(ids, axis=1).astype(np.int32)


def pool_experts(sizes: Sizes) -> int:
    """A pool has one slot and three experts, unless the kernel has other numbers built in."""
    return sizes.get("experts", max(POOL_EXPERTS, sizes.get("used", 1)))


def pool_ids(lines: int, sizes: Sizes) -> Array:
    """The expert ids [tokens, used] of the pool's small case. In the first slot, token `line * POOL_EXPERTS + expert`
    pairs that line of x with that expert."""
    first = np.arange(lines * POOL_EXPERTS)[:, None] % POOL_EXPERTS
    return np.asarray((first + np.arange(sizes.get("used", 1))) % pool_experts(sizes), np.int32)


def lines_by_slot(lines: int, slots: int) -> Array:
    """[kinds of token, kinds of slot]: the pool's line of x for each, so that neighbouring slots get other values."""
    return np.asarray(np.add(*np.indices((lines, min(slots, 3)))) % lines)


def pool_lines(x_lines: Array, ids: Array) -> dict[str, Array]:
    """The line of a pool's output that each slot of a large case must equal."""
    return {"tokens": (x_lines * POOL_EXPERTS + ids % POOL_EXPERTS).ravel(), "used": np.zeros(1, int)}


def _crowded(pool: Pool) -> Pool:
    """Sends all the slots but the last to one expert, as a router does that picks with replacement or pads its ids."""
    ids = np.full_like(pool.case["ids"], pool.case.sizes["experts"] - 2)
    ids[-1, -1] += 1
    x_lines = pool.lines["tokens"].reshape(ids.shape) // POOL_EXPERTS
    return replace(pool, case=pool.case.having(ids=ids), lines={**pool.lines, **pool_lines(x_lines, ids)})


CROWDED = HardInput(
    "when one expert has more slots than there are tokens",
    lambda sizes: min(sizes["used"], sizes["tokens"]) > 1,
    _crowded,
)


class RoutedPool(Pool):
    """Each slot of the large case copies a token of the small one."""

    def unlike(self, output: Array, small_output: Array | None = None) -> Iterator[Folded]:
        return Pool.of(self.small, self.lines).unlike(output, small_output)
