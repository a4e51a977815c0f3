"""Experiments on a departure: the keys or tensors whose change makes llama.cpp's graph agree with the original."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parity.arrays import as_bytes
from parity.errors import ParityError
from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.results import Judged
from parity.jobs.verify.comparison import Compared, Paired
from parity.jobs.verify.keys import Mismatch, guesses, mismatches
from parity.jobs.verify.weights import Weights
from parity.ops.base import NoKernel

MAX_ERROR_LEFT = 1e-3  # a repair also divides the error by 10, or brings it within the limit
ROTATED = ("attn_q", "attn_k")


@dataclass(frozen=True)
class WeightRepair:
    tensors: tuple[str, ...]
    form: str  # of their originals, that llama.cpp needs


def _is_repaired(paired: Paired, departure: Judged) -> bool:
    limit = max(departure.allowed or 0, min((departure.error or np.inf) / 10, MAX_ERROR_LEFT))
    try:
        return paired.error_at(departure) <= limit
    except NoKernel:
        return False


def repair_by_keys(
    model: GgufFile, settings: Mapping[str, Any], departure: Judged, paired_with: Callable[[Sequence[Mismatch]], Paired]
) -> Sequence[Mismatch]:
    """The fewest keys to change. `paired_with` has llama.cpp build the graph again, with such changes."""
    suspects = mismatches(model, settings)
    of_rope = tuple(each for each in suspects if each.key.name.startswith("rope.scaling."))
    on_both_sides = tuple(each for each in suspects if each.is_on_both_sides)
    # Each try starts a worker, so the likeliest come first. A key that only the GGUF has is seldom the fault.
    stated = [(each,) for each in suspects if each.want is not None and (each.is_on_both_sides or each.key.is_copied)]
    singles = [(each,) for each in (*suspects, *guesses(model))]
    groups = [*stated, *((each,) for each in of_rope), of_rope, on_both_sides, *singles]
    for group in filter(None, dict.fromkeys(groups)):
        try:
            if _is_repaired(paired_with(group), departure):
                return group
        except ParityError:  # llama.cpp does not load the model so
            continue
    return ()


def repair_by_weights(paired: Paired, found: Compared, weights: Weights) -> WeightRepair | None:
    """The fewest tensors of the departure's span to replace by a usual form of their originals."""
    assert found.departure
    model = paired.model
    for form, changed in _other_forms(model, found.weights, weights):
        for group in _groups(list(changed), model, weights):
            tensors = {name: replace(model.tensors[name], data=changed[name]) for name in group}
            if _is_repaired(
                replace(paired, model=replace(model, tensors={**model.tensors, **tensors})), found.departure
            ):
                return WeightRepair(group, form)
    return None


def _other_forms(model: GgufFile, names: Sequence[str], weights: Weights) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each form, with the bytes of the tensors that do not have it yet."""
    assert weights.search
    forms: dict[str, dict[str, Any]] = {}
    for name in names:
        tensor = model.tensors[name]
        for form, values in weights.search.usual_forms(tensor):
            data = as_bytes(np.ascontiguousarray(values))
            if data.size == tensor.data.size and not np.array_equal(data.ravel(), tensor.data.ravel()):
                forms.setdefault(form, {}).setdefault(name, data)
    yield from forms.items()


def _groups(names: Sequence[str], model: GgufFile, weights: Weights) -> Iterator[tuple[str, ...]]:
    """Each tensor alone, and then those that a converter treats alike."""
    groups = [(name,) for name in names]
    alike = [
        tuple(name for name in names if any(part in name for part in ROTATED) and "norm" not in name),
        tuple(name for name in names if name in weights.suspects),
        tuple(name for name in names if "norm" in name),
        tuple(name for name in names if model.tensors[name].rows > 1),
        tuple(names),
    ]
    yield from filter(None, dict.fromkeys([*groups, *sorted(alike, key=len)]))
