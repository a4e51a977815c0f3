"""Stage 4: each tensor against its original. Whether a transformation is a fault is left to the graph's stage."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np
from gguf import MODEL_ARCH_NAMES, MODEL_TENSORS, TENSOR_NAMES

from parity.arrays import Array, Floats
from parity.formats import F32
from parity.inputs.gguf_reader import GgufFile, Tensor
from parity.jobs.audit.engine_tokens import EMBEDDINGS
from parity.jobs.audit.tokens import finite
from parity.jobs.verify.checkpoint import Checkpoint
from parity.jobs.verify.keys import head_size
from parity.jobs.verify.names import gguf_names, layer_of
from parity.jobs.verify.origins import Origin, OriginSearch
from parity.jobs.verify.quantization import Quantization, relative_error, row_slices
from parity.jobs.verify.restored import RestoredModel, restored_format
from parity.jobs.verify.results import Finding, StageReport, TensorError
from parity.words import counted, ranges, some_of

ARCHITECTURE = "general.architecture"
POSITIONS = "position_embd.weight"
MIN_SHARE_FOUND = 0.25  # of the matrices; with fewer, the checkpoint is of another model
MAX_ROUNDED_ERROR, MAX_QUANTIZED_ERROR = 0.003, 0.3  # bfloat16 leaves 0.0017, and Q2_K about 0.3


@dataclass
class Weights:
    """What the comparison of the tensors found. The dictionaries are by the GGUF's names."""

    errors: list[TensorError] = field(default_factory=list)
    made: dict[str, str] = field(default_factory=dict)  # what each one is, in words
    suspects: list[str] = field(default_factory=list)  # those that were made in an unusual way
    unknown: dict[str, float] = field(default_factory=dict)  # those with no original, with their type's usual error
    dropped: dict[str, str] = field(default_factory=dict)  # the originals that the GGUF has nothing of
    is_another_model: bool = False
    search: OriginSearch | None = None


def check_weights(
    report: StageReport,
    model: GgufFile,
    checkpoint: Checkpoint,
    restored: RestoredModel,
    after_each: Callable[[str], object],
) -> Weights:
    """Also writes `restored`, in which each tensor that has an original has that one's values."""
    search = OriginSearch(checkpoint.tensors, head_size(model))
    weights = Weights(search=search)
    has_importance_matrix = any(key.startswith("quantize.imatrix.") for key in model.metadata)
    used, agreeing = set[str](), set[str]()

    def restore(tensor: Tensor) -> Array:
        after_each(tensor.name)
        if restored_format(tensor) is not F32:
            return tensor.data
        got, quantization = _values_of(tensor), Quantization(tensor.format, has_importance_matrix)
        origin = search.find(tensor, got, quantization)
        _note(report, weights, tensor, got, origin, quantization)
        if origin is None:
            return got
        used.update(origin.names)
        if origin.agrees:
            agreeing.add(tensor.name)
        return origin.values

    with np.errstate(all="ignore"):
        restored.write(map(restore, model.tensors.values()))
    weights.dropped = dict(_dropped(model, [name for name in checkpoint.tensors if name not in used]))
    report.gaps += [f"{tensor.name} was not checked: {tensor.reason}." for tensor in model.left_out[:1]]
    report.summary = _summary(weights)
    matrices = [tensor.name for tensor in model.tensors.values() if tensor.rows > 1]
    found = len(agreeing.intersection(matrices))
    if found < MIN_SHARE_FOUND * max(len(matrices), 1) and not _is_lossy_copy(weights, matrices, agreeing):
        weights.is_another_model, report.findings = True, []
        report.gaps.append(
            f"Only {found} of the GGUF's {len(matrices)} matrices are in {checkpoint.folder}, so that is another "
            "model, another fine-tune, or a quantized checkpoint. Name the one that the file was converted from."
        )
    return weights


def _values_of(tensor: Tensor) -> Floats:
    values = np.empty((tensor.rows, tensor.k), np.float32)
    for rows in row_slices(values.shape):
        values[rows] = tensor.format.dequantize(tensor.data[rows])
    return values


def _is_lossy_copy(weights: Weights, matrices: Sequence[str], agreeing: set[str]) -> bool:
    """Whether the matrices went through a narrower type on their way. Training moves the vectors too."""
    errors = [np.inf if each.error is None else each.error for each in weights.errors if each.name in matrices]
    vectors = [each.name in agreeing for each in weights.errors if each.name not in matrices]
    limit = MAX_QUANTIZED_ERROR if vectors and all(vectors) else MAX_ROUNDED_ERROR
    return bool(errors) and median(errors) < limit


def _note(
    report: StageReport,
    weights: Weights,
    tensor: Tensor,
    got: Floats,
    origin: Origin | None,
    quantization: Quantization,
) -> None:
    name, layer = tensor.name, layer_of(tensor.name)
    if origin is None:
        weights.errors.append(TensorError(name, tensor.format.name, layer, None, None, None))
        weights.unknown[name] = quantization.usual_error
        weights.suspects.append(name)
        weights.made[name] = "has values that are not the checkpoint's" if got.any() else "is all zeros"
        if not np.isfinite(got).all():
            report.findings.append(Finding("weights", f"{name} has NaN or infinite values", None, name, layer))
        return
    error, originals = finite(relative_error(got, origin.values)), some_of(origin.names, 2)
    weights.errors.append(TensorError(name, tensor.format.name, layer, origin.names[0], origin.transformation, error))
    made = weights.made[name] = f"is {originals}" + (f" ({origin.transformation})" if origin.transformation else "")
    if not origin.agrees:
        rows = np.flatnonzero(~quantization.agreeing(got, origin.values).all(axis=1))
        where = f", in {ranges('row', rows)}" if 0 < len(rows) < len(got) else ""
        size = "is not finite" if error is None else f"is {error:.2g}"
        detail = f"{name} {made} with more error than {tensor.format} explains{where}; the tensor's error {size}"
        report.findings.append(Finding("weights", detail, None, name, layer, size=error))
    # The graph's tokens reach only some rows of a table, and only some experts.
    elif origin.moves_rows and (name == EMBEDDINGS or (name == POSITIONS and not origin.is_usual)):
        report.findings.append(Finding("weights", f"{name} {made}, so the wrong rows are looked up", None, name))
    elif origin.moves_experts:
        report.findings.append(Finding("weights", f"{name} has its experts in another order", None, name, layer))
    if not origin.is_usual:
        weights.suspects.append(name)


def _dropped(model: GgufFile, unused: list[str]) -> Iterator[tuple[str, str]]:
    """Each unused original that would have a name in this architecture, and has no tensor of that name."""
    kinds = (MODEL_TENSORS[kind] for kind, name in MODEL_ARCH_NAMES.items() if name == model.metadata.get(ARCHITECTURE))
    known = [TENSOR_NAMES[kind] for kind in next(kinds, ())]
    for original in unused:
        stems = {name.replace("{bid}", str(layer_of(original))) for name in known}
        names = [name for name in gguf_names(original) if not known or stems & {name, name.rpartition(".")[0]}]
        if names and not any(name in model.tensors for name in names):
            yield names[0], original


def _summary(weights: Weights) -> str:
    text = counted(len(weights.errors), "tensor")
    if transformed := sum(each.transformation is not None for each in weights.errors):
        text += f", {transformed:,} transformed"
    if weights.unknown:
        text += f", {len(weights.unknown):,} with no original ({some_of(weights.unknown, 2)})"
    if errors := {each.name: each.error for each in weights.errors if each.error}:
        worst = max(errors, key=errors.__getitem__)
        text += f"; the median error is {median(errors.values()):.2g}, and the largest {errors[worst]:.2g}, in {worst}"
    return text
