"""What a trace holds: steps of nodes, whose tensors are windows onto storages.

Shapes and strides always have four entries, in NumPy order: ggml's `ne` and `nb` reversed.
"""

import struct
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from parity.arrays import Bytes, Floats
from parity.errors import ParityError
from parity.formats import F32, FORMATS, Format
from parity.reference.pin import short_commit
from parity.words import counted

Shape = tuple[int, ...]
StorageKind = Literal["weight", "input", "state", "node", "omitted"]
OutputKind = Literal["logits", "embeddings"]
VIEW_OPS = frozenset({"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"})


@dataclass(frozen=True, eq=False)
class Storage:
    """A run of bytes.

    weight   the model's tensor of this name
    input    set by llama.cpp before the step: tokens, positions, masks, row indices
    state    outlives the step, like the KV cache
    node     the result of a recorded node
    omitted  the result of a node that a filter left out
    """

    id: int
    kind: StorageKind
    name: str
    size: int
    data: Bytes | None = field(default=None, repr=False)  # contents when first used; none for zeros


@dataclass(frozen=True)
class Tensor:
    name: str
    type: str
    shape: Shape
    strides: Shape  # in bytes; the last is from one block to the next
    storage: Storage
    offset: int

    @property
    def format(self) -> Format:
        if self.type not in FORMATS:
            raise ParityError(f"the type {self.type} of {self.name!r} is unsupported; upgrade parity")
        return FORMATS[self.type]


@dataclass(frozen=True, eq=False)
class Node:
    label: str  # the name, with #1, #2, ... where several nodes of the step compute under one name
    op: str  # ggml's name; for UNARY and GLU that of the function, such as SILU or SWIGLU
    params: tuple[int, ...]  # ggml's op_params, as int32
    layer: int | None
    sources: tuple[Tensor | None, ...]  # by ggml's position, so an unused one in the middle is None
    output: Tensor
    data: Bytes | None = field(repr=False)  # what it wrote, as [*written_shape[:3], row bytes]

    @property
    def name(self) -> str:
        return self.output.name

    @property
    def is_view(self) -> bool:
        """A view computes nothing and has no `data`: its `output` says where its bytes are."""
        return self.op in VIEW_OPS

    @property
    def written_shape(self) -> Shape:
        """The output's shape, except that SET_ROWS writes only as many rows as it is given."""
        return (self.source(0) if self.op == "SET_ROWS" else self.output).shape

    def source(self, index: int) -> Tensor:
        tensor = self.sources[index]
        assert tensor is not None, f"{self.label} has no source {index}"
        return tensor

    def float_param(self, index: int) -> float:
        return float(struct.unpack("<f", struct.pack("<i", self.params[index]))[0])

    def values(self) -> Floats:
        """`data` as float32 of `written_shape`."""
        assert self.data is not None, f"{self.label} is a view; read its output from a Memory"
        return decode(self.data, self.output.format)


@dataclass(frozen=True, eq=False)
class Step:
    """One call of llama_decode or llama_encode, and what llama.cpp returned for it."""

    tokens: tuple[int, ...]
    nodes: tuple[Node, ...] = field(repr=False)  # in the order in which they ran
    output: Floats = field(repr=False)  # flat: the last token's logits, or the embeddings with the model's pooling
    chosen: int | None  # the first token with the largest logit
    output_kind: OutputKind = "logits"
    output_label: str | None = None  # of the output node, in a step whose nodes have no values to find it by

    @property
    def logits(self) -> Floats:
        """The logits after the last of `tokens`. They are empty in a step that returns embeddings."""
        return self.output if self.output_kind == "logits" else self.output[:0]

    @property
    def output_node(self) -> Node | None:
        """The node that computed `output`. None if a filter left it out, or if no node did."""
        if self.output_label:
            return next(node for node in reversed(self.nodes) if node.label == self.output_label and not node.is_view)
        return self._output_place[0] if self._output_place else None

    def output_in(self, data: Bytes) -> Floats:
        """The values that llama.cpp would return if the output node had computed `data`."""
        assert self._output_place is not None
        return data.ravel()[self._output_place[1]].view(np.float32)

    @cached_property
    def _output_place(self) -> tuple[Node, slice] | None:
        """The output node, and the bytes of its data that llama.cpp returned."""
        # Where a node has more rows than were asked for, llama.cpp returns the last or, as for CogVLM, the first.
        ends = slice(-self.output.nbytes, None), slice(self.output.nbytes)
        read_later: set[Storage] = set()  # an inner node, such as a mask of zeros, may have the same values by chance
        for node in reversed(self.nodes):
            if node.data is None or node.output.storage.kind == "state":
                continue
            if node.output.type == F32.name and node.output.storage not in read_later:
                for end in ends:
                    if node.data.ravel()[end].tobytes() == self.output.tobytes():
                        return node, end
            read_later.update(source.storage for source in node.sources if source)
        return None


@dataclass(frozen=True)
class Weight:
    type: str
    shape: Shape  # as in the model file
    sha256: str


@dataclass(frozen=True)
class Fingerprint:
    """Everything but the model and the tokens that decides a run's bits."""

    version: str
    commit: str
    build: str
    compiler: str | None
    threads: int
    batch: int
    blas: bool
    repack: bool
    flash_attention: bool
    environment: dict[str, str]
    libm: dict[str, str]
    cache_type_k: str = "F16"
    cache_type_v: str = "F16"
    full_swa_cache: bool = True

    def __str__(self) -> str:
        switches = {"BLAS": self.blas, "repack": self.repack, "flash attention": self.flash_attention}
        parts = [f"llama.cpp {short_commit(self.commit)} {self.build}", counted(self.threads, "thread")]
        parts += [name for name, on in switches.items() if on]
        caches = {"K": self.cache_type_k, "V": self.cache_type_v}
        parts += [f"{kind} {name} cache" for name, kind in caches.items() if kind != "F16"]
        parts += [] if self.full_swa_cache else ["short SWA cache"]
        return ", ".join(parts + [f"{name}={value}" for name, value in self.environment.items()])


def decode(data: Bytes, format: Format) -> Floats:
    """[..., row bytes] -> [..., k]"""
    shape = (*data.shape[:-1], format.row_length(data))
    if not data.size:
        return np.zeros(shape, np.float32)
    return format.dequantize(data.reshape(-1, data.shape[-1])).reshape(shape)


def byte_shape(shape: Shape, format: Format) -> Shape:
    return (*shape[:-1], format.row_bytes(shape[-1]))


def shape_only(shape: Shape, format: Format) -> Bytes:
    """Stands for the `data` of a node whose values are not known, and takes no memory."""
    return np.broadcast_to(np.uint8(0), byte_shape(shape, format))


def window(memory: Bytes, tensor: Tensor) -> Bytes:
    """The tensor's blocks within its storage, as a view [n3, n2, n1, blocks in a row, block bytes]."""
    format = tensor.format
    shape = (*tensor.shape[:3], tensor.shape[3] // format.block_size, format.block_bytes)
    if 0 in shape:
        return np.zeros(shape, np.uint8)
    return np.ndarray(shape, np.uint8, memory.data, tensor.offset, (*tensor.strides, 1))


def row_positions(indices: Bytes, node: Node) -> tuple[np.ndarray, ...]:
    """The rows of its output that a SET_ROWS node writes, as a NumPy index, given source 1's bytes."""
    rows = indices.view(node.source(1).format.dtype)["value"][0]  # [n3, n2, n1]; n3 and n2 repeat
    i3, i2, i1 = np.ix_(*map(range, node.written_shape[:3]))
    return i3, i2, rows[i3 % rows.shape[0], i2 % rows.shape[1], i1]
