"""Finds what a GGUF's tensor was made from: first by its name, and then by its values."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parity.arrays import Array, Floats
from parity.faults.fit_value import roundest_first
from parity.formats import F32
from parity.inputs.gguf_reader import Tensor
from parity.jobs.verify.names import gguf_names, layer_of, stack_names
from parity.jobs.verify.quantization import Quantization, fitted_factor, relative_error

PROBE = 256  # values of a row that are enough to find it
ROWS_AT_ONCE = 32
ROWS_BEFORE_GIVING_UP = 256  # if most of so many have no original, the rest are not looked for
RELATED_ERROR = 0.7  # unrelated tensors are 1.4 apart


@dataclass(frozen=True)
class Origin:
    names: tuple[str, ...]  # in the checkpoint
    values: Floats  # the originals', as the GGUF's [rows, k]
    transformation: str | None = None
    is_usual: bool = True  # sound converters often do this, so it does not make the tensor a suspect
    agrees: bool = True  # within the error of the GGUF's type
    moves_rows: bool = False
    moves_experts: bool = False


def _floats(tensor: Any) -> Floats:
    return np.asarray(tensor.float().contiguous().numpy())


def _in_natural_order(name: str) -> list[str]:
    return [part.zfill(9) for part in re.split(r"(\d+)", name)]


class OriginSearch:
    def __init__(self, tensors: Mapping[str, Any], head_size: int) -> None:
        self._tensors, self._head_size = tensors, head_size
        self._named: dict[str, list[str]] = defaultdict(list)
        self._stacked: dict[str, list[str]] = defaultdict(list)
        self._by_layer: dict[int | None, list[str]] = defaultdict(list)
        for original in sorted(tensors, key=_in_natural_order):
            self._by_layer[layer_of(original)].append(original)
            for name in gguf_names(original):
                self._named[name].append(original)
            for name in stack_names(original):
                self._stacked[name].append(original)

    def usual_forms(self, tensor: Tensor) -> Iterator[tuple[str, Floats]]:
        """What sound converters make of the originals that have this tensor's name: descriptions, and values."""
        for origin in self._by_name(tensor):
            yield (
                "the original" + (f" ({origin.transformation})" if origin.transformation else " as it is"),
                origin.values,
            )
            if origin.transformation is None and "norm" in tensor.name:
                yield "the original plus 1", origin.values + np.float32(1)
            if origin.transformation is None and tensor.name.endswith("ssm_a"):
                yield "-exp of the original", -np.exp(origin.values)

    def _names_of(self, tensor: Tensor) -> list[str]:
        return self._named[tensor.name] or self._named[tensor.name.rpartition(".")[0]]

    def _by_name(self, tensor: Tensor) -> Iterator[Origin]:
        for name in self._names_of(tensor):
            yield from self._layouts(name, tensor)
        experts = self._stacked[tensor.name]
        if experts and sum(self._tensors[name].numel() for name in experts) == tensor.elements:
            values = np.concatenate([_floats(self._tensors[name]).ravel() for name in experts])
            yield Origin(tuple(experts), values.reshape(tensor.rows, tensor.k))

    def find(self, tensor: Tensor, got: Floats, quantization: Quantization) -> Origin | None:
        """The origin that explains the values. Failing that, one that they are a damaged copy of."""
        damaged, best = None, (0.0, 0.0)
        for origin in self._candidates(tensor, got, quantization):
            if quantization.explains(got, origin.values):
                return origin
            is_telling = origin.values.any(axis=1)  # rows of zeros agree with those of any tensor
            share = float(quantization.agreeing(got, origin.values)[is_telling].mean()) if is_telling.any() else 0.0
            nearness = 1 - float(np.nan_to_num(relative_error(got, origin.values), nan=np.inf))
            score = share if share >= 0.5 else 0.0, nearness
            # Of a later and more far-fetched origin, more than a chance gain is asked.
            if (score[0] or nearness > 1 - RELATED_ERROR) and (not damaged or score > (best[0] + 0.25, 0)):
                damaged, best = replace(origin, agrees=False), score
        return damaged

    def _candidates(self, tensor: Tensor, got: Floats, quantization: Quantization) -> Iterator[Origin]:
        """From the likeliest on."""
        named, neighbours = self._names_of(tensor), self._by_layer[layer_of(tensor.name)]
        laid_out = []
        for origin in self._by_name(tensor):
            laid_out.append(origin)
            yield origin
        for origin in laid_out:
            yield from _with_other_values(origin, got)
        for name in dict.fromkeys([*neighbours, *self._tensors]):
            if name not in named and self._tensors[name].numel() == got.size:
                yield from self._under_another_name(name, got, quantization, name in neighbours, bool(named))
        if len(tensor.shape) > 1:
            for origin in self._by_rows(tensor, got, quantization, neighbours):
                is_foreign = bool(laid_out) and not any(set(origin.names) & set(each.names) for each in laid_out)
                yield replace(origin, is_usual=False) if is_foreign else origin
        elif tensor.format is F32:
            yield from self._among_values(got, named or neighbours)

    def _layouts(self, name: str, tensor: Tensor) -> Iterator[Origin]:
        source, shape = self._tensors[name], (tensor.rows, tensor.k)
        if source.numel() == tensor.elements:
            values = _floats(source)
            is_transposed = source.ndim > 1 and tensor.shape[-2:] == source.shape[:-3:-1]
            if not is_transposed or source.shape[-1] == tensor.k:
                yield Origin((name,), values.reshape(shape))
            if is_transposed:
                is_needed = source.shape[-1] != tensor.k
                yield Origin((name,), values.swapaxes(-1, -2).reshape(shape), "transposed", is_needed)
            if source.ndim <= 2 and self._head_size and not self._head_size % 2 and not len(values) % self._head_size:
                halves = values.reshape(-1, 2, self._head_size // 2, *values.shape[1:])
                interleaved = halves.swapaxes(1, 2).reshape(shape)
                yield Origin((name,), interleaved, "each head's halves interleaved", moves_rows=True)
        elif source.ndim == len(tensor.shape) == 2 and source.shape[1] == tensor.k:
            values, rows = np.zeros(shape, np.float32), min(len(source), tensor.rows)
            values[:rows] = _floats(source[:rows])
            yield Origin((name,), values, f"{len(source):,} rows cut or padded to {tensor.rows:,}")

    def _under_another_name(
        self, name: str, got: Floats, quantization: Quantization, is_in_layer: bool, has_name: bool
    ) -> Iterator[Origin]:
        """`has_name` says that the tables of names know of another original."""
        is_usual = is_in_layer and not has_name
        source = self._tensors[name].reshape(got.shape)
        origin = Origin((name,), _floats(source[:1]), None if is_usual else "another tensor's values", is_usual)
        if quantization.explains(got[:1], origin.values):
            yield replace(origin, values=_floats(source))
        elif is_in_layer and len(got) == 1:
            yield from (other for other in _with_other_values(origin, got) if quantization.explains(got, other.values))

    def _among_values(self, got: Floats, names: Sequence[str]) -> Iterator[Origin]:
        """A vector that is a part of another, or has its values in another order."""
        for name in names:
            source = self._tensors[name]
            if source.ndim == 1 and len(source) >= got.size and np.isin(got, values := _floats(source)).all():
                is_part = len(source) > got.size
                if is_part or np.array_equal(np.sort(got.ravel()), np.sort(values)):
                    yield Origin((name,), got, "a part of it" if is_part else "its values reordered", is_part)

    def _by_rows(
        self, tensor: Tensor, got: Floats, quantization: Quantization, names: Sequence[str]
    ) -> Iterator[Origin]:
        """Tensors that were split, joined, stacked or reordered, by their rows or else by their columns."""
        matrices = {name: self._tensors[name] for name in names if self._tensors[name].ndim > 1}
        whole = got.reshape(tensor.shape)
        for noun, lines in (("rows", whole), ("columns", whole.swapaxes(-1, -2))):
            width = lines.shape[-1]
            pool = [(name, matrix) for name, matrix in matrices.items() if matrix.shape[-1] == width]
            pool += [(name, matrix.mT) for name, matrix in matrices.items() if matrix.shape[-2] == width]
            if not pool or width == 1:
                continue
            probes = [_floats(matrix[..., :PROBE]).reshape(-1, min(width, PROBE)) for _, matrix in pool]
            reach = min(3 * quantization.usual_error, RELATED_ERROR)
            places = _find_rows(lines.reshape(-1, width)[:, :PROBE], np.concatenate(probes), reach)
            if places is None:
                continue
            values: Floats = np.empty((len(places), width), np.float32)
            used, start = [], 0
            for (name, matrix), probe in zip(pool, probes, strict=True):
                if (is_from_it := (start <= places) & (places < start + len(probe))).any():
                    values[is_from_it] = _floats(matrix).reshape(-1, width)[places[is_from_it] - start]
                    used.append(name)
                start += len(probe)
            values = values.reshape(lines.shape)
            values = (values if noun == "rows" else values.swapaxes(-1, -2)).reshape(got.shape)
            is_in_order = bool((np.diff(places) > 0).all())
            how = f"{noun} taken in order" if is_in_order else f"{noun} reordered"
            firsts = places.reshape(len(lines), -1).min(axis=1)
            moves_experts = "_exps" in tensor.name and lines.ndim == 3 and bool((np.diff(firsts) < 0).any())
            yield Origin(tuple(dict.fromkeys(used)), values, how, is_in_order, True, True, moves_experts)


def _with_other_values(origin: Origin, got: Floats) -> Iterator[Origin]:
    """The origin after each function that converters apply to every value."""

    def changed(values: Array, how: str, is_usual: bool = False) -> Origin:
        both = ", ".join(filter(None, (origin.transformation, how)))
        return replace(origin, values=values, transformation=both, is_usual=is_usual and origin.is_usual)

    want = origin.values
    offset, factor = float(np.mean(got - want, dtype=np.float64)), fitted_factor(got, want)
    error = relative_error(got, want)
    if relative_error(got, want + np.float32(offset)) < error / 2:
        for near in dict.fromkeys(roundest_first(offset)):
            yield changed(want + np.float32(near), f"{near:g} added")
    if factor and relative_error(got, want, factor) < min(error, RELATED_ERROR):
        for near in dict.fromkeys(roundest_first(factor, 8)):
            if near != 1:
                yield changed(want * np.float32(near), f"multiplied by {near:g}")
    if (got < 0).all():
        yield changed(-np.exp(want), "-exp of each value", is_usual=True)


def _find_rows(rows: Floats, pool: Floats, reach: float) -> Array | None:
    """For each row, the place in the pool of its original. None if most have none within `reach` of their length.

    Rows mostly go on at the stride of those before them, so the pool is searched only where they do not.
    """
    places, found, last, stride = np.zeros(len(rows), np.int64), 0, -1, 1
    squares = np.einsum("rk,rk->r", pool, pool)

    def are_near(lines: Floats, at: Array) -> Array:
        return np.asarray(np.linalg.norm(lines - pool[at], axis=1) <= reach * np.sqrt(squares[at]))

    for start in range(0, len(rows), ROWS_AT_ONCE):
        lines = rows[start : start + ROWS_AT_ONCE]
        guesses = (last + stride * np.arange(1, len(lines) + 1)) % len(pool)
        if (is_lost := ~are_near(lines, guesses)).any():
            nearest = (squares - 2 * lines[is_lost] @ pool.T).argmin(axis=1)
            guesses[is_lost] = np.where(are_near(lines[is_lost], nearest), nearest, guesses[is_lost])
        places[start : start + len(lines)] = guesses
        last, stride = guesses[-1], guesses[-1] - guesses[-2:][0]
        found += int(are_near(lines, guesses).sum())
        if start >= ROWS_BEFORE_GIVING_UP and 2 * found < start:
            return None
    return places if 2 * found >= len(rows) else None
