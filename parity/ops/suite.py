"""The cases of a run: the fixed list, then the tensors of a model."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parity.arrays import Array
from parity.errors import ParityError
from parity.inputs.gguf_reader import GgufFile, Tensor
from parity.inputs.noise import Noise
from parity.inputs.real import fixture
from parity.ops.base import Case, CaseMaker, Op

SAMPLED_ROWS = 16
MOST_SHAPES = 16
LONGEST_ROW = 1 << 19  # a case holds several rows and tokens of this length, in float64
CHUNK_WEIGHTS = 1 << 20


def tensor_case(op: Op, name: str, tensor: Tensor, rows: Array, tokens: int) -> Case:
    return replace(CaseMaker.of(op).tensor_case(name, tensor.data[rows], tokens), row_numbers=rows)


def tensors_for(op: Op, model: GgufFile) -> list[Tensor]:
    tensors = [tensor for tensor in model.tensors.values() if tensor.elements and CaseMaker.of(op).takes_tensor(tensor)]
    if long := next((tensor for tensor in tensors if tensor.k > LONGEST_ROW), None):
        raise ParityError(
            f"{model.path}: tensor {long.name!r} has rows of {long.k:,} values, and the limit is {LONGEST_ROW:,}."
        )
    return tensors


@dataclass(frozen=True)
class Suite:
    model: GgufFile | None = None  # None: the fixture model
    seed: int = 0
    all_rows: bool = False

    def cases(self, op: Op) -> Iterator[Case]:
        yield from CaseMaker.of(op).cases(Noise(str(op)))
        if self.model is None:
            for tensor in tensors_for(op, fixture("model")):
                yield tensor_case(op, tensor.name, tensor, np.arange(tensor.rows), tokens=2)
            return
        for tensor in tensors_for(op, self.model):
            for name, rows in self.row_groups(tensor):
                yield replace(tensor_case(op, name, tensor, rows, tokens=2 if self.all_rows else 9), fixed=False)

    def case_names(self, ops: Sequence[Op]) -> Iterator[str]:
        """The names of all the cases of these ops. Those of tensors come first, since they cost least to find."""
        for op in ops:
            for tensor in tensors_for(op, self.model or fixture("model")):
                yield from (name for name, _ in self.row_groups(tensor)) if self.model else [tensor.name]
        for op in ops:
            yield from (case.name for case in CaseMaker.of(op).cases(Noise(str(op))))

    def shapes(self, op: Op) -> list[tuple[int, ...]]:
        """Those of the model's tensors, whole, in the order of the op's `largest`: at one token, and in a batch."""
        found = dict.fromkeys((tensor.rows, tensor.k) for tensor in tensors_for(op, self.model)) if self.model else {}
        return [
            (tokens, *shape)[-len(CaseMaker.of(op).largest) :]
            for shape in list(found)[:MOST_SHAPES]
            for tokens in (1, 9)
        ]

    @cached_property
    def tensor_names(self) -> str:
        """The only names of cases that have an underscore, which lets -k rule out most ops unseen."""
        return " ".join((self.model or fixture("model")).tensors)

    def row_groups(self, tensor: Tensor) -> Iterator[tuple[str, Array]]:
        if self.all_rows:
            step = max(8, CHUNK_WEIGHTS // tensor.k // 8 * 8)
            for begin in range(0, tensor.rows, step):
                end = min(begin + step, tensor.rows)
                yield f"{tensor.name}[{begin}:{end}]", np.arange(begin, end)
        else:
            yield tensor.name + (f"[seed={self.seed}]" if self.seed else ""), sample_rows(tensor, self.seed)

    @cached_property
    def model_digest(self) -> str:
        """Identifies the model by what a dump records of it; empty for the fixture model."""
        if self.model is None:
            return ""
        digest = hashlib.sha256()
        for tensor in self.model.tensors.values():
            digest.update(f"{tensor.name!r} {tensor.format} {tensor.shape}".encode())
            for row in sample_rows(tensor, 0):
                digest.update(tensor.data[row])
        return digest.hexdigest()


def sample_rows(tensor: Tensor, seed: int) -> Array:
    """The first row, the last, and one at random from each equal stretch between them."""
    if tensor.rows <= SAMPLED_ROWS:
        return np.arange(tensor.rows)
    borders = 1 + np.arange(SAMPLED_ROWS - 1) * (tensor.rows - 2) // (SAMPLED_ROWS - 2)
    offsets = Noise(f"{tensor.name!r} {seed}").integers(0, 65535, SAMPLED_ROWS - 2) * np.diff(borders) >> 16
    return np.concatenate([[0], borders[:-1] + offsets, [tensor.rows - 1]])
