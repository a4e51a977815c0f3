"""DeepSeek's sparse attention: an indexer scores the keys, and a mask hides all but the best of them."""

from collections.abc import Iterator

import numpy as np

from parity.formats import BF16, F16, F32, FORMATS, I32, Q8_0, Format
from parity.nodes.op import NodeOp
from parity.nodes.sample import ORDINARY, Sample, Shape, Source, at_most, constant, integers, mixed, whole_blocks
from parity.numeric.bounded import Bounded, maximum, product, repeated, where

MASKED = mixed(ORDINARY, ORDINARY, constant(-np.inf))


def lightning_indexer(q: Bounded, k: Bounded, weights: Bounded, mask: Bounded) -> Bounded:
    """For each token and key, the weighted sum over the heads of relu(q . k), plus the mask."""
    scores = maximum(product(q, k.swapaxes(1, 2).swapaxes()), 0)
    summed = (weights.swapaxes(1, 2) @ scores).swapaxes(1, 2)
    return summed + repeated(mask, summed.shape)


def _indexer(queries: Shape, keys: int, format: Format, masks: int, is_dense: bool = True) -> Sample:
    streams, tokens, heads, size = queries
    size = whole_blocks(size, format)
    return Sample(
        Source((streams, tokens, heads, size), is_dense=is_dense),
        Source((streams, keys, 1, size), format, is_dense=is_dense),
        Source((streams, 1, tokens, heads), is_dense=is_dense),
        Source((masks, 1, tokens, keys), F16, MASKED, is_dense),
    )


def _indexers(shape: Shape) -> Iterator[Sample]:
    """A mask for each stream, and then masks that the streams share. The last has the sizes that GPUs take."""
    streams, heads, tokens, size = at_most(shape, (3, 3, 9, 160))
    keys = tokens + 6
    yield _indexer((streams, tokens, heads, size), keys, F16, streams, is_dense=False)
    for format in (F32, BF16, Q8_0, FORMATS["Q4_0"]):
        yield _indexer((2 * streams, tokens, heads, size), keys, format, streams)
    yield _indexer((streams, tokens, 32, 128), keys, F16, masks=1)


LIGHTNING_INDEXER = NodeOp(
    "LIGHTNING_INDEXER",
    lightning_indexer,
    samples=_indexers,
    real_sizes=(_indexer((1, 16, 64, 128), 512, F16, masks=1), _indexer((2, 1, 64, 128), 2304, Q8_0, masks=2)),
)


def top_k_mask(
    mask: Bounded,
    top_k: Bounded,
    score: Bounded | None = None,
    blocks: Bounded | None = None,
    extra: Bounded | None = None,
) -> Bounded:
    """The mask at the keys that `top_k` picks and at the `extra` ones, and -inf at the others.

    With `blocks`, a pick stands for a row of keys. One that is out of range, or whose score is -inf, is ignored.
    """
    keys, rows, picks = mask.shape[3], top_k.shape[:3], top_k.value.astype(int)
    cells = blocks.value[0, 0] if blocks else np.arange(score.shape[3] if score else keys)[:, None]
    inside = picks.clip(0, len(cells) - 1)
    counts = picks == inside
    if score:
        counts &= np.take_along_axis(score.value, inside, axis=3) > -np.inf
    kept = np.where(counts[..., None], cells[inside], -1).reshape(*rows, -1)
    if extra:
        kept = np.concatenate([kept, extra.value], axis=3)
    is_kept = np.zeros((*rows, keys + 1), bool)  # the last column takes all that is out of range
    np.put_along_axis(is_kept, kept.clip(-1, keys).astype(int), True, axis=3)
    return where(is_kept[..., :keys], repeated(mask, (*rows, keys)), -np.inf)


def _picks(shape: Shape, below: int, is_dense: bool = True) -> Source:
    """Some are just out of range."""
    return Source(shape, I32, mixed(*[integers(0, below - 1)] * 3, constant(-1, 0, below - 1, below)), is_dense)


def _top_k_masks(shape: Shape) -> Iterator[Sample]:
    """Picks of keys, without and with scores, and then of blocks. Masks repeat along each axis."""
    *rows, keys = shape
    twice, picks, blocks = [2 * size for size in rows], keys // 4 + 2, keys // 3 + 2
    yield Sample(Source(shape, F16, MASKED, is_dense=True), _picks((*rows, picks), keys), None, None, None)
    scored = Source((*twice, keys // 2 + 1), values=MASKED, is_dense=True)
    yield Sample(Source(shape, values=MASKED, is_dense=True), _picks((*twice, picks), keys), scored, None, None)
    mask, extra = Source((1, 1, *shape[2:]), values=MASKED, is_dense=True), _picks((*rows, 3), keys)
    yield Sample(mask, _picks((*rows, 4), blocks), None, _picks((1, 1, blocks, 2), keys), extra)
    yield Sample(
        Source(shape, F16, MASKED),
        _picks((*rows, 4), blocks, is_dense=False),
        Source((*rows, blocks), values=MASKED),
        _picks((1, 1, blocks, 3), keys, is_dense=False),
        _picks((*rows, 2), keys, is_dense=False),
    )


TOP_K_MASK = NodeOp(
    "TOP_K_MASK",
    top_k_mask,
    samples=_top_k_masks,
    real_sizes=(Sample(Source((1, 1, 32, 8192), F16, MASKED), _picks((1, 1, 32, 2048), 8192), None, None, None),),
)
