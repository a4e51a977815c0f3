"""Gives a shape to arrays that have none, as where an engine appends each token's values to a raw file."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Sizes(NamedTuple):
    """A model's sizes. The first two are 0 if it has no table of embeddings."""

    vocabulary: int
    width: int
    layers: int
    other_widths: frozenset[int] = frozenset()  # of the results of its layers' products

    def is_stack(self, count: int) -> bool:
        """Whether so many hidden states are one for each layer, perhaps with the embedding and the final norm."""
        return self.layers <= count <= self.layers + 2 and count > 1


def token_count(lengths: Sequence[int], sizes: Sizes, likely: Collection[int]) -> int:
    """The number of tokens that makes whole hidden states or logits of the most arrays of these lengths."""
    stacks = [sizes.width * (sizes.layers + more) for more in range(3)]
    counts = [
        length // width
        for length in lengths
        # An engine that has an array for each layer has no stack of layers in each of them.
        for width in {sizes.vocabulary, sizes.width, *(stacks if lengths.count(length) < sizes.layers else ())}
        if width and length % width == 0
    ]
    return max(counts, key=lambda count: (count in likely, counts.count(count), count), default=1)


def shape_of(length: int, tokens: int, sizes: Sizes) -> Shape:
    """[tokens, values], or the rows of all layers, or the logits of fewer tokens. Otherwise it stays flat."""
    if not length or not tokens or not sizes.width:
        return (length,)
    values, rest = divmod(length, tokens)
    if not rest and values in (sizes.width, sizes.vocabulary):
        return tokens, values
    if not rest and values % sizes.width == 0 and sizes.is_stack(values // sizes.width):
        return length // sizes.width, sizes.width
    if length == sizes.vocabulary or (rest and length % sizes.vocabulary == 0):
        return length // sizes.vocabulary, sizes.vocabulary
    if rest or length == sizes.width:
        return (length,)
    if values in sizes.other_widths:
        return tokens, values
    if any(values == sizes.layers * width for width in sizes.other_widths):
        return tokens * sizes.layers, values // sizes.layers
    return (tokens, values) if length % sizes.vocabulary else (length // sizes.vocabulary, sizes.vocabulary)
