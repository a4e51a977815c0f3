"""Stage 5: finds where llama.cpp's graph departs from the original, and the key or tensor that explains it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from parity.inputs.gguf_reader import GgufFile
from parity.jobs.audit.array_rows import Saved
from parity.jobs.audit.results import Judged
from parity.jobs.audit.steps import FIRST_STEP
from parity.jobs.verify.comparison import Compared, ModelGraph, Paired
from parity.jobs.verify.keys import KEYS, Mismatch, full_name
from parity.jobs.verify.names import layer_of
from parity.jobs.verify.original import ALL_MODULES, LAYERS, Original
from parity.jobs.verify.probes import PAST_THE_EDGE
from parity.jobs.verify.repairs import repair_by_keys, repair_by_weights
from parity.jobs.verify.restored import RestoredModel
from parity.jobs.verify.results import Finding, LayerError, StageReport
from parity.jobs.verify.rope_factors import wrong_rope_factors
from parity.jobs.verify.weights import Weights
from parity.trace.libllama import Installation
from parity.words import listed, some_of

LOGIT_ROWS = 64
MAX_LISTED_NODES = 6
MAX_NARROWED_POSITION = 256  # every module's output for more tokens would take too much memory
# The tensor in which a GGUF has each kind of rope's scaling.
ROPE_TENSORS = {"llama3": "rope_freqs.weight", "longrope": "rope_factors_long.weight", "su": "rope_factors_long.weight"}
SAME_ERROR_RATIO = 5  # a span's error is taken for quantization up to this many times its type's
# What the audit says that an engine does to a weight is here what the converter should have done.
WEIGHT_CAUSES = {
    "weight-offset": "is 1 more or less than llama.cpp needs",
    "transposed": "is the transpose of what llama.cpp needs",
    "row-order": "has each head's rows in another order than llama.cpp's rope needs",
    "other-weight": "has the values that another tensor should have",
}


@dataclass
class GraphCheck:
    files: Installation
    model: GgufFile
    restored: RestoredModel
    original: Original
    settings: Mapping[str, Any]
    weights: Weights
    after_each: Callable[[str], object]
    stride: int  # of rope's positions

    def run(self, report: StageReport, tokens: Sequence[int]) -> list[LayerError]:
        """Compares each layer's output. Only the first layer that departs is looked into."""
        arrays, _ = self.original.run(tokens, LAYERS, LOGIT_ROWS, self.stride)
        graph = self._graph(tokens, LOGIT_ROWS)
        paired = graph.paired_in_order(arrays)
        found = paired.judge(self.after_each)
        findings = list(self._repairs(tokens, arrays, paired, found)) if found.departure else []
        if not findings and (found.departure or found.gaps):
            # The two may only draw the lines between their layers elsewhere.
            by_value = graph.paired_by_value(arrays).judge(self.after_each)
            if not by_value.departure and not by_value.gaps:
                found = by_value
        if graph.has_tanh_gelu and (size := self.original.erf_gelu_error):
            detail = f"llama.cpp computes GELU's tanh form for the original's erf form, which moves it by {size:.2g}"
            report.approximate = [Finding("graph", detail, op="GELU", size=size)]
        if found.departure is None:
            report.gaps += found.gaps
            report.findings += wrong_rope_factors(self.model, graph.first_nodes, self.original.rope_frequencies)
        elif not findings and (inexact := self._quantized_without_original(found)):
            report.gaps.append(f"{inexact} has no original, so its quantization may be why the graph departs there.")
        else:
            report.findings += findings or [self._likeliest_cause(tokens, arrays, paired, found)]
        return list(_by_layer(found.judged, arrays))

    def _graph(self, tokens: Sequence[int], logit_rows: int, changes: Sequence[Mismatch] = ()) -> ModelGraph:
        model = self.restored.open({change.name: change.want for change in changes})
        return ModelGraph(self.files, model, tokens, logit_rows, bool(self.original.erf_gelu_error), self.stride)

    def _quantized_without_original(self, found: Compared) -> str | None:
        error = found.departure and found.departure.error
        usual = {name: self.weights.unknown.get(name, 0) for name in found.weights}
        return next((name for name in usual if error and error < SAME_ERROR_RATIO * usual[name]), None)

    def _repairs(
        self, tokens: Sequence[int], arrays: Sequence[Saved], paired: Paired, found: Compared
    ) -> Iterator[Finding]:
        """The causes that an experiment confirms."""

        def paired_with(changes: Sequence[Mismatch]) -> Paired:
            self.after_each(changes[0].name)
            return self._graph(tokens, LOGIT_ROWS, changes).paired_in_order(arrays)

        assert found.departure
        layer, size = _layer_of(found.departure, arrays), found.departure.error
        if repair := repair_by_weights(paired, found, self.weights):
            for name in repair.tensors:
                others = [other for other in repair.tensors if other != name]
                also = f", also for {some_of(others, 3)}" if others else ""
                detail = (
                    f"{name} {self.weights.made[name]}, but llama.cpp needs {repair.form}. "
                    f"{_place(found, layer)}. With that form{also}, the two agree there"
                )
                yield Finding("weights", detail, None, name, layer_of(name), size=size)
        elif keys := repair_by_keys(self.model, self.settings, found.departure, paired_with):
            narrowed = self._narrowed(tokens, arrays, found, searches=1) or found
            detail = f"{'; '.join(map(str, keys))}. {_place(narrowed, layer)}. With that changed, the two agree there"
            yield Finding("graph", detail, keys[0].name, None, layer, _op(narrowed), size=size)

    def _likeliest_cause(
        self, tokens: Sequence[int], arrays: Sequence[Saved], paired: Paired, by_layer: Compared
    ) -> Finding:
        """For a departure that no experiment repairs: what the audit fits, or else what is unusual nearby."""
        assert by_layer.departure
        found = self._narrowed(tokens, arrays, by_layer, searches=2) or paired.judge(self.after_each, searches=1)
        layer = _layer_of(by_layer.departure, arrays)
        assert found.departure
        cause, place = found.departure.cause, _place(found, layer)
        finding = partial(Finding, layer=layer, op=_op(found), size=by_layer.departure.error)
        if cause and cause.weight and cause.cause in WEIGHT_CAUSES:
            return finding("weights", f"{cause.weight} {WEIGHT_CAUSES[cause.cause]}. {place}", tensor=cause.weight)
        if missing := self._missing_near(by_layer, layer):
            name, original = missing
            return finding("weights", f"the GGUF lacks {name}, for the checkpoint's {original}. {place}", tensor=name)
        suspects = [name for name in (*found.weights, *by_layer.weights) if name in self.weights.suspects]
        # What the converter does in every layer is likely to be meant, unless nothing else explains the departure.
        odd = [name for name in suspects if self._is_odd_one_out(name)]
        if not odd and (key := self._fitted_key(found.departure)):
            return finding("graph", f"{place}; {key} sets that", key)
        is_near = any(name in found.weights or name in self.weights.unknown for name in suspects[:1])
        if odd or (is_near and not cause):
            name = (odd or suspects)[0]
            detail = f"{name} {self.weights.made[name]}, and llama.cpp does not seem to undo that. {place}"
            return finding("weights", detail, tensor=name)
        if not cause and found.weights:
            place += f"; the nodes before it read {some_of(found.weights)}"
        return finding("graph", place)

    def _narrowed(
        self, tokens: Sequence[int], layers: Sequence[Saved], by_layer: Compared, searches: int
    ) -> Compared | None:
        """The same departure, among the outputs of all the modules up to that layer, if they show it."""
        departure = by_layer.departure
        assert departure
        if (position := departure.position or 0) > MAX_NARROWED_POSITION:
            return None
        if layers[-1].name == "logits":  # an encoder's tokens all see each other
            tokens = tokens[: max(FIRST_STEP, position + PAST_THE_EDGE)]
        arrays, _ = self.original.run(tokens, ALL_MODULES, len(tokens), self.stride)
        names = [array.name for array in arrays]
        arrays = arrays[: names.index(departure.array) + 1] if departure.array in names else arrays
        found = self._graph(tokens, len(tokens)).paired_by_value(arrays).judge(self.after_each, searches)
        # Some modules compute what llama.cpp has no node for, so only a departure inside the first one's span counts.
        labels = {node.label for node in by_layer.span}
        return found if found.departure and found.span[-1].label in labels else None

    def _fitted_key(self, departure: Judged) -> str | None:
        cause = departure.cause
        names = (
            full_name(self.model, key.name) for key in KEYS if cause and key.fitted_as == (cause.op, cause.setting)
        )
        return next((name for name in names if name in self.model.metadata), None)

    def _is_odd_one_out(self, name: str) -> bool:
        """Whether other layers have this tensor as the checkpoint does. A converter treats all layers alike."""
        end = name.split(".", 2)[-1]
        return any(other.endswith(f".{end}") and other not in self.weights.suspects for other in self.model.tensors)

    def _missing_near(self, found: Compared, layer: int | None) -> tuple[str, str] | None:
        """A tensor that the departure's layer lacks, at best the bias of a matrix in its span, and its original."""
        kind = self.settings.get("rope_scaling_kind", "")
        has_rope = any(node.op == "ROPE" for node in found.span)
        if has_rope and kind in ROPE_TENSORS and ROPE_TENSORS[kind] not in self.model.tensors:
            return ROPE_TENSORS[kind], f"{kind} scaling of rope"
        missing = [pair for pair in self.weights.dropped.items() if layer_of(pair[0]) == layer]
        return max(missing, key=lambda pair: pair[0].replace(".bias", ".weight") in found.weights, default=None)


def _layer_of(judged: Judged, arrays: Sequence[Saved]) -> int | None:
    """`arrays` are each layer's output, and then the model's."""
    return next((layer for layer, array in enumerate(arrays[:-1]) if array.name == judged.array), None)


def _op(found: Compared) -> str | None:
    assert found.departure
    return found.departure.at_fault().op if found.departure.cause or len(found.span) == 1 else None


def _place(found: Compared, layer: int | None) -> str:
    assert found.departure
    departure, ops = found.departure.at_fault(), list(dict.fromkeys(node.op for node in found.span))
    is_in_layer = layer is not None and departure.part != "embedding"
    parts = [f"layer {layer}" if is_in_layer else "", departure.part]
    if not departure.cause and len(found.span) <= MAX_LISTED_NODES:
        parts.append(listed(ops, "or"))
    text = f"llama.cpp first departs from the original in {', '.join(filter(None, parts)) or 'the output'}: "
    text += f"{departure.array} is off" + (
        "" if departure.error is None else f" by {departure.error:.2g} of its length"
    )
    if departure.position:
        text += f", from position {departure.position} on"
    if (cause := departure.cause) and cause.stage == "op":
        text += f"; the original {cause.detail}" if cause.is_of_engine else f"; the original's {cause}"
    return text


def _by_layer(judged: Sequence[Judged], arrays: Sequence[Saved]) -> Iterator[LayerError]:
    for each in judged:
        if each.verdict != "unchecked":
            yield LayerError(_layer_of(each, arrays), each.error, each.allowed, each.verdict == "wrong")


def worst_by_layer(errors: Sequence[LayerError]) -> list[LayerError]:
    return [
        max((each for each in errors if each.layer == layer), key=lambda each: (each.is_wrong, each.error or 0))
        for layer in dict.fromkeys(each.layer for each in errors)
    ]
