"""The trace file: a GGUF whose tensors are byte strings named by their hash. docs/reference/json.md has the layout."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from parity.arrays import Array, Bytes, as_bytes
from parity.errors import ParityError
from parity.inputs.gguf_reader import GgufFile, read_gguf
from parity.inputs.gguf_reader import Tensor as ModelTensor
from parity.inputs.gguf_writer import GgufOutput, gguf_kind
from parity.trace.graph import VIEW_OPS, Fingerprint, Node, OutputKind, Step, Storage, Tensor, Weight

ARCHITECTURE = "parity-trace"
TRACE = gguf_kind("a trace", ARCHITECTURE)
VERSION = 1
VERSION_KEY = "parity.trace.version"
FINGERPRINT_KEY = "parity.trace.fingerprint"
INPUTS_KEY = "parity.trace.inputs"
INDEX_KEY = "parity.trace.index"


@dataclass(frozen=True, eq=False)
class Trace:
    path: Path
    fingerprint: Fingerprint
    inputs_hash: str  # of the prompt's tokens and the weights
    model_name: str
    prompt: tuple[int, ...]
    filtered: bool  # nodes were left out, so results cannot be chained up to the logits
    weights: Mapping[str, Weight] = field(repr=False)
    steps: tuple[Step, ...] = field(repr=False)

    def check_model(self, model: GgufFile) -> None:
        """Refuse a model that lacks a weight of the trace, or has other bytes for it."""
        for name, weight in self.weights.items():
            if name not in model.tensors:
                problem = f"it has no tensor {name!r}"
            elif (found := describe_weight(model.tensors[name])) == weight:
                continue
            elif (found.type, found.shape) == (weight.type, weight.shape):
                problem = f"its {name!r} has other values"
            else:
                problem = f"its {name!r} is {found.type} {found.shape}, not {weight.type} {weight.shape}"
            raise ParityError(
                f"{model.path} is not the model of {self.path}: {problem}; "
                f"name the file that was traced ({self.model_name})"
            )


def describe_weight(tensor: ModelTensor) -> Weight:
    return Weight(tensor.format.name, tensor.shape, hashlib.sha256(tensor.data.data).hexdigest())


def _blob_name(data: Bytes) -> str:
    return hashlib.sha256(data.data).hexdigest()[:32]


class TraceWriter:
    """Takes nodes as they run. Their bytes go to disk at once; only one step's description is kept."""

    def __init__(self, output: GgufOutput, model: GgufFile) -> None:
        self._output, self._model = output, model
        self._blobs: set[str] = set()
        self._weights: dict[str, Weight] = {}
        self._steps: list[str] = []
        self._storages: list[dict[str, Any]] = []
        self._nodes: list[dict[str, Any]] = []
        self.node_count = 0

    def add_storage(self, storage: Storage) -> None:
        if storage.kind == "weight" and storage.name not in self._weights:
            self._weights[storage.name] = describe_weight(self._model.tensors[storage.name])
        self._storages.append(vars(storage) | {"data": self._store(storage.data)})

    def add_node(self, node: Node) -> None:
        def entry(tensor: Tensor) -> dict[str, Any]:
            return vars(tensor) | {"storage": tensor.storage.id}

        self.node_count += 1
        self._nodes.append(
            {
                "op": node.op,
                "params": node.params,
                "layer": node.layer,
                "sources": [source and entry(source) for source in node.sources],
                "output": entry(node.output),
                "data": self._store(node.data),
            }
        )

    def end_step(self, step: Step) -> None:
        entry = {"tokens": step.tokens, "chosen": step.chosen, step.output_kind: self._store(step.output)}
        self._steps.append(self._store_json(entry | {"storages": self._storages, "nodes": self._nodes}))
        self._storages, self._nodes = [], []

    def finish(self, fingerprint: Fingerprint, prompt: Iterable[int], filtered: bool) -> None:
        inputs = {"prompt": list(prompt), "weights": {k: asdict(v) for k, v in self._weights.items()}}
        index = inputs | {"model": self._model.path.name, "filtered": filtered, "steps": self._steps}
        # Settings at their defaults are left out, so that a parity which lacks them can read the trace.
        settings = {
            field.name: value
            for field in fields(fingerprint)
            if (value := vars(fingerprint)[field.name]) != field.default
        }
        self._output.metadata |= {
            VERSION_KEY: VERSION,
            FINGERPRINT_KEY: json.dumps(settings),
            INPUTS_KEY: hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest(),
            INDEX_KEY: self._store_json(index),
        }

    def _store(self, array: Array | None) -> str | None:
        return None if array is None else self._store_bytes(as_bytes(array).reshape(-1))

    def _store_json(self, value: object) -> str:
        return self._store_bytes(np.frombuffer(json.dumps(value, separators=(",", ":")).encode(), np.uint8))

    def _store_bytes(self, data: Bytes) -> str:
        name = _blob_name(data)
        if name not in self._blobs:
            self._blobs.add(name)
            self._output.add(name, data.view(np.int8))
        return name


def open_trace(path: Path) -> Trace:
    """Read a trace and check every byte against its hash. Node data stays in a memory map."""
    file = read_gguf(path)
    if VERSION_KEY not in file.metadata:
        raise ParityError(f"{path} is a GGUF file but not a trace; record one with `parity trace`")
    if (version := file.metadata[VERSION_KEY]) != VERSION:
        raise ParityError(
            f"{path} is a trace of format {version}, and this parity reads format {VERSION}; "
            "upgrade parity, or record the trace again"
        )
    try:
        return _Reader(file).trace()
    except (LookupError, TypeError, ValueError) as error:
        raise ParityError(f"{path} is damaged ({error}); record it again") from error


class _Reader:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._storages: dict[int, Storage] = {}
        self._blobs = {name: tensor.data.reshape(-1) for name, tensor in file.tensors.items()}
        for name, data in self._blobs.items():
            if _blob_name(data) != name:
                raise ValueError(f"the bytes of {name} do not have that hash")

    def trace(self) -> Trace:
        metadata = self._file.metadata
        index = self._json(metadata[INDEX_KEY])
        return Trace(
            path=self._file.path,
            fingerprint=Fingerprint(**json.loads(metadata[FINGERPRINT_KEY])),
            inputs_hash=metadata[INPUTS_KEY],
            model_name=index["model"],
            prompt=tuple(index["prompt"]),
            filtered=index["filtered"],
            weights={k: Weight(v["type"], tuple(v["shape"]), v["sha256"]) for k, v in index["weights"].items()},
            steps=tuple(self._step(self._json(name)) for name in index["steps"]),
        )

    def _json(self, name: str) -> Any:
        return json.loads(self._blobs[name].tobytes())

    def _step(self, entry: dict[str, Any]) -> Step:
        for storage in entry["storages"]:
            data = storage["data"] and self._blobs[storage["data"]]
            self._storages[storage["id"]] = Storage(**storage | {"data": data})
        nodes = map(
            self._node, entry["nodes"], labels_of([(node["output"]["name"], node["op"]) for node in entry["nodes"]])
        )
        kind: OutputKind = "embeddings" if "embeddings" in entry else "logits"
        output = self._blobs[entry[kind]].view(np.float32)
        return Step(tuple(entry["tokens"]), tuple(nodes), output, entry["chosen"], kind)

    def _node(self, entry: dict[str, Any], label: str) -> Node:
        sources = tuple(source and self._tensor(source) for source in entry["sources"])
        output, data = self._tensor(entry["output"]), None
        if entry["data"] is not None:
            rows = (sources[0] if entry["op"] == "SET_ROWS" else output).shape[:3]
            data = self._blobs[entry["data"]].reshape(*rows, output.format.row_bytes(output.shape[3]))
        return Node(label, entry["op"], tuple(entry["params"]), entry["layer"], sources, output, data)

    def _tensor(self, entry: dict[str, Any]) -> Tensor:
        shape, strides = tuple(entry["shape"]), tuple(entry["strides"])
        storage = self._storages[entry["storage"]]
        return Tensor(entry["name"], entry["type"], shape, strides, storage, entry["offset"])


def labels_of(nodes: Sequence[tuple[str, str]]) -> Iterable[str]:
    """The labels of a step's nodes, from the name and op of each."""
    totals = Counter(name for name, op in nodes if op not in VIEW_OPS)
    seen: Counter[str] = Counter()
    for name, op in nodes:
        if op in VIEW_OPS or totals[name] == 1:
            yield name
        else:
            seen[name] += 1
            yield f"{name}#{seen[name]}"
