"""Cuts an engine's tokens into the steps that llama.cpp's graph is taken for."""

from collections.abc import Sequence
from itertools import pairwise

from parity.jobs.audit.array_rows import SavedSequence

# The first step is matched, fitted and searched, at the cost of many runs, so it is short. Later ones are judged in
# one or two runs, and their size bounds the memory.
FIRST_STEP, LATER_STEPS = 32, 128
SHORTEST_STEP = 16  # a shorter rest joins the step before it


def tokens_that_ran(sequence: SavedSequence, tokens: Sequence[int], width: int, vocabulary: int) -> Sequence[int]:
    """The tokens for which the engine saved rows. A generated text often ends with a token that was only sampled."""
    hidden, logits = sequence.row_count(width), sequence.row_count(vocabulary)
    if hidden and hidden > 1:
        return tokens[:hidden]
    if logits is None or logits >= len(tokens):
        return tokens
    rows = next(array for array in sequence.arrays if array.shape[-1:] == (vocabulary,)).load().reshape(-1, vocabulary)
    is_last_sampled = rows.argmax(axis=1).tolist() == list(tokens[-logits:])
    return tokens[:-1] if is_last_sampled or 1 < logits == len(tokens) - 1 else tokens


def cut_into_steps(tokens: Sequence[int], logit_rows: int | None) -> list[Sequence[int]]:
    """If only the last tokens have logits, a step ends at the first of those, so that each has all or only its last."""
    count = len(tokens)
    ends = {count, *range(FIRST_STEP, count - SHORTEST_STEP, LATER_STEPS)}
    if logit_rows and logit_rows < count:
        ends.add(count - logit_rows + 1)
    return [tokens[start:end] for start, end in pairwise([0, *sorted(ends)])]
