"""Reads arrays of any shape as rows, one for each token of one sequence."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from parity.arrays import Array
from parity.errors import ParityError
from parity.jobs.audit.flat_arrays import Sizes, shape_of, token_count
from parity.jobs.audit.joined_rows import first_call_length, last_call_length, rows_by_layer
from parity.trace.array_runs import written_at
from parity.trace.user_arrays import UserArrays

NUMBER = re.compile(r"\d+")
IN_STEP = re.compile(r"(\d+)/(.+)")
TOKENS_NAME = re.compile(
    r"(?:.*[./])?(?:(?:input_|prompt_)?(?:tokens?|toks?)(?:_?ids?)?|(?:input_|prompt_)?ids)", re.IGNORECASE
)
MASK_NAME = "attention_mask"
CACHED_ARRAYS = 3


@dataclass(frozen=True, eq=False)
class Saved:
    """An array that is loaded on use."""

    name: str
    file: Path
    shape: tuple[int, ...]
    is_float: bool
    load: Callable[[], Array]

    def changed(self, change: Callable[[Array], Array]) -> "Saved":
        """The array after a change of its axes. Nothing is loaded to learn the new shape."""
        shape = change(np.broadcast_to(np.False_, self.shape)).shape
        return replace(self, shape=shape, load=lambda: change(self.load()))


@dataclass(frozen=True)
class SavedSequence:
    """What an engine saved for one sequence."""

    number: int | None  # its place in the batch, if there is one
    arrays: list[Saved]  # of floats, in the likeliest order of computing
    tokens: tuple[int, ...] | None  # if the engine saved them

    def row_count(self, width: int) -> int | None:
        """How many rows most of the arrays with rows of this width have. None if there are no such arrays."""
        counts = Counter((1, *array.shape)[-2] for array in self.arrays if array.shape[-1:] == (width,))
        return max(counts, key=lambda count: (count > 1, counts[count], count), default=None)


def saved_sequences(arrays: UserArrays, sizes: Sizes, chosen: int | None, expected: int = 0) -> list[SavedSequence]:
    """The sequences of the batch, or the chosen one. `expected` is the length of the prompt, if that is known."""
    everything = _in_order(_with_steps_joined(arrays))
    floats = [array for array in everything if array.is_float and array.name != MASK_NAME]
    named = [array for array in everything if TOKENS_NAME.fullmatch(array.name) and len(array.shape) <= 2]
    tokens = _token_ids(named[0]) if named else None
    mask = next((array.load() for array in everything if array.name == MASK_NAME), None)
    floats = [array for array in floats if array not in named]
    count = _batch_size(floats, sizes) if tokens is None else len(tokens)
    if chosen is not None and not 0 <= chosen < count:
        raise ParityError(f"--sequence is {chosen}, but the arrays have only sequences 0 to {count - 1}")
    sequences = []
    for number in range(count) if chosen is None else [chosen]:
        own = (
            floats if count == 1 else [part for array in floats for part in _of_sequence(array, number, count, tokens)]
        )
        ids = None if tokens is None else tokens[number]
        if ids is not None and mask is not None and mask.size == count * len(ids):
            ids = np.where(mask.reshape(count, -1)[number] != 0, ids, -1)
        if ids is not None and (ids < 0).any():
            own, ids = [_without_padding(array, ids >= 0) for array in own], ids[ids >= 0]
        own = [array.changed(_without_unit_axes) for array in own]
        own = _with_token_axes(own, sizes, expected if ids is None else len(ids))
        sequence = SavedSequence(number if count > 1 else None, own, None if ids is None else tuple(ids.tolist()))
        sequences.append(_last_call(sequence, sizes))
    return sequences


def _last_call(sequence: SavedSequence, sizes: Sizes) -> SavedSequence:
    """Without the rows of earlier calls, if each call ran the sequence from its start."""
    count = max(sequence.row_count(sizes.width) or 0, sequence.row_count(sizes.vocabulary) or 0)
    whole = [array for array in sequence.arrays if len(array.shape) == 2 and array.shape[0] == count]
    deepest = [array for array in whole if array.shape[1] == sizes.vocabulary] or whole
    if not deepest or not (last := last_call_length(deepest[-1].load())):
        return sequence
    arrays = [
        array.changed(lambda values: values[-last:]) if array.shape[:1] == (count,) else array
        for array in sequence.arrays
    ]
    tokens = sequence.tokens
    return replace(sequence, arrays=arrays, tokens=tokens[-last:] if tokens and len(tokens) == count else tokens)


def _with_token_axes(arrays: list[Saved], sizes: Sizes, known_tokens: int) -> list[Saved]:
    """Cuts flat arrays into rows, and puts the layers of a stack first. The last known token may not have run."""
    lengths = [math.prod(array.shape) for array in arrays]
    tokens = token_count(lengths, sizes, (known_tokens, known_tokens - 1))

    def shaped(values: Array) -> Array:
        if values.ndim == 1:
            return values.reshape(shape_of(values.size, tokens, sizes))
        if values.ndim == 3 and values.shape[2] == sizes.width and sizes.is_stack(values.shape[1]):
            has_layers_first = sizes.is_stack(len(values)) and values.shape[1] == tokens
            return values if has_layers_first else values.swapaxes(0, 1)
        return values

    return _with_layers_apart([array.changed(shaped) for array in arrays], sizes, tokens)


def _with_layers_apart(arrays: list[Saved], sizes: Sizes, tokens: int) -> list[Saved]:
    """An array that has the rows of all the layers becomes one for each."""

    def is_stack(array: Saved) -> bool:
        if len(array.shape) != 2 or array.shape[1] == sizes.vocabulary or not tokens:
            return False
        layers, rest = divmod(array.shape[0], tokens)
        return not rest and sizes.is_stack(layers)

    if not (stacks := list(filter(is_stack, arrays))):
        return arrays
    first_call = first_call_length([stack.load() for stack in stacks if stack.shape[1] == sizes.width], tokens)
    apart = [array for array in arrays if array not in stacks]
    for stack in stacks:
        for layer, rows in enumerate(rows_by_layer(stack.shape[0] // tokens, tokens, first_call)):
            apart.append(replace(stack.changed(partial(_item, rows)), name=f"{stack.name}[{layer}]"))
    return _in_order(apart)


def _with_steps_joined(arrays: UserArrays) -> list[Saved]:
    """`0/x`, `1/x` and so on become one array, `x`, with the rows of them all."""
    load = lru_cache(CACHED_ARRAYS)(lambda key: arrays[key]())
    parts: dict[str, dict[int, Saved]] = defaultdict(dict)
    for key in arrays:
        found = IN_STEP.fullmatch(key)
        step, name = (int(found[1]), found[2]) if found and f"0/{found[2]}" in arrays else (0, key)
        array = load(key)
        saved = Saved(name, arrays.files[key], array.shape, array.dtype.kind == "f", partial(load, key))
        if step in parts[name]:
            raise ParityError(f"{name!r} is saved both for a step and for the whole sequence; delete the older one")
        parts[name][step] = saved
    return [_joined([steps[step] for step in sorted(steps)]) for steps in parts.values()]


def _joined(steps: list[Saved]) -> Saved:
    if len(steps) == 1:
        return steps[0]
    dimensions = max(2, *(len(step.shape) for step in steps))
    steps = [step.changed(partial(_with_dimensions, dimensions)) for step in steps]
    differing = (axis for axis in range(dimensions) if len({step.shape[axis] for step in steps}) > 1)
    axis = next(differing, -2 if steps[0].is_float else -1)
    try:
        shape = np.concatenate([np.broadcast_to(np.False_, step.shape) for step in steps], axis).shape
    except ValueError:  # such as attention's scores, whose rows grow
        return steps[0]
    return replace(steps[-1], shape=shape, load=lambda: np.concatenate([step.load() for step in steps], axis))


def _with_dimensions(count: int, values: Array) -> Array:
    return values.reshape((1,) * (count - values.ndim) + values.shape)


def _in_order(arrays: list[Saved]) -> list[Saved]:
    """By the numbers in their names, if those seem to count layers, and otherwise in the order of saving."""
    arrays = sorted(arrays, key=lambda array: written_at(array.file))
    numbered = [array for array in arrays if NUMBER.search(array.name)]
    numbers: dict[str, list[list[str]]] = defaultdict(list)  # by the rest of the name
    for array in numbered:
        numbers[NUMBER.sub("#", array.name)].append(NUMBER.findall(array.name))
    if 2 * len(numbers) > len(numbered):
        return arrays

    def layer(array: Saved) -> int:
        """Of several numbers, as in `ln2_7`, the one that has the most values in such names."""
        counts = [len(set(values)) for values in zip(*numbers[NUMBER.sub("#", array.name)], strict=True)]
        return int(NUMBER.findall(array.name)[counts.index(max(counts))])

    by_number = iter(sorted(numbered, key=layer))
    return [next(by_number) if array in numbered else array for array in arrays]


def _token_ids(array: Saved) -> Array:
    """[sequences, tokens]. Floats are taken too, since some engines can save nothing else."""
    values = np.asarray(array.load())
    if not values.size or (values % 1 != 0).any():
        raise ParityError(f"{array.name!r} does not hold token ids; save them as integers, or rename the array")
    is_column = values.ndim < 2 or values.shape[1] == 1
    return (values.reshape(1, -1) if is_column else values).astype(np.int64)


def _batch_size(arrays: list[Saved], sizes: Sizes) -> int:
    """Without token ids, the logits tell. The first axis of another array may count layers."""
    for wanted in (sizes.vocabulary, sizes.width):
        counts = [array.shape[0] if len(array.shape) > 2 else 1 for array in arrays if array.shape[-1:] == (wanted,)]
        if counts:
            return min(counts) if wanted == sizes.vocabulary or len(counts) > 1 else 1
    return 1


def _of_sequence(array: Saved, number: int, count: int, tokens: Array | None) -> Iterator[Saved]:
    """The sequence's part of an array of the batch. Nothing if all sequences share the array."""
    if tokens is not None and len(array.shape) == 2 and array.shape[0] == tokens.size:
        yield array.changed(lambda values: values.reshape(count, -1, values.shape[-1])[number])
    elif len(array.shape) > 1 and array.shape[0] == count:
        yield array.changed(lambda values: values[number])
    elif len(array.shape) > 3 and array.shape[1] == count:
        yield array.changed(lambda values: values[:, number])


def _without_padding(array: Saved, is_token: Array) -> Saved:
    if len(is_token) not in array.shape[:-1]:
        return array
    return array.changed(partial(np.compress, is_token, axis=array.shape.index(len(is_token))))


def _without_unit_axes(values: Array) -> Array:
    return values.reshape([size for size in values.shape[:-1] if size != 1] + list(values.shape[-1:]))


def as_rows(array: Saved, tokens: int, widths: Collection[int]) -> Iterator[Saved]:
    """Each way to read the array as [rows, one of `widths`]. A stack of layers gives one array for each.

    Only the values can tell which way is right where there are as many heads as tokens.
    """
    shape = array.shape
    if len(shape) == 1:
        if shape[0] in widths:
            yield array.changed(np.atleast_2d)
        elif shape[0] % tokens == 0 and shape[0] // tokens in widths:
            yield array.changed(lambda values: values.reshape(tokens, -1))
        return
    if tokens == 1 and math.prod(shape) in widths:
        yield array.changed(lambda values: values.reshape(1, -1))
        return
    axes = [axis for axis, size in enumerate(shape) if size == tokens] or [0]
    ways = [axis for axis in axes if math.prod(shape) // max(shape[axis], 1) in widths]
    for axis in ways:
        yield array.changed(partial(_with_rows_along, axis))
    if not ways and len(shape) == 3 and shape[2] in widths:
        for index in range(shape[0]):
            yield replace(array.changed(partial(_item, index)), name=f"{array.name}[{index}]")


def fused_parts(array: Saved, tokens: int, fusions: Collection[Sequence[int]]) -> Iterator[Saved]:
    """The parts of an array that has several results side by side. Each of `fusions` has such results' widths."""
    by_total = {sum(widths): widths for widths in fusions}
    for rows in as_rows(array, tokens, by_total):
        for start, end in pairwise([0, *accumulate(by_total[rows.shape[1]])]):
            yield replace(rows.changed(partial(_columns, start, end)), name=f"{rows.name}[:, {start}:{end}]")


def _columns(start: int, end: int, values: Array) -> Array:
    return values[:, start:end]


def _with_rows_along(axis: int, values: Array) -> Array:
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def _item(index: int | Array, values: Array) -> Array:
    return np.asarray(values[index])
