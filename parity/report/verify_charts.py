"""The layout of a verification's charts of error by layer, on the audit's scale."""

from collections.abc import Sequence
from dataclasses import dataclass

from parity.jobs.verify.results import Verification
from parity.report.audit_charts import LEFT, MOST_LABELS, WIDTH, height_of
from parity.report.audit_views import size_text


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    limit: float | None  # its height, where the error has a limit of its own
    is_wrong: bool
    title: str


def columns(found: Verification) -> dict[int | None, float]:
    """The place of each layer. What lies in no layer comes last."""
    layers = {each.layer for each in found.layers} | {each.layer for each in found.tensors}
    ordered = [*sorted(layer for layer in layers if layer is not None), None]
    return {layer: round(LEFT + WIDTH * (index + 0.5) / len(ordered), 1) for index, layer in enumerate(ordered)}


def layer_ticks(found: Verification) -> Sequence[tuple[str, float]]:
    *layers, (_, last) = columns(found).items()
    return [*((str(layer), x) for layer, x in layers[:: len(layers) // MOST_LABELS + 1]), ("other", last)]


def graph_dots(found: Verification) -> list[Dot]:
    x, dots = columns(found), []
    for each in found.layers:
        place = "the output" if each.layer is None else f"layer {each.layer}"
        title = f"{place}: error {size_text(each.error)}, limit {size_text(each.allowed)}"
        dots.append(Dot(x[each.layer], height_of(each.error), height_of(each.allowed), each.is_wrong, title))
    return dots


def weight_dots(found: Verification) -> list[Dot]:
    x, wrong, dots = columns(found), {finding.tensor for finding in found.findings}, []
    for each in found.tensors:
        if each.original:
            title = f"{each.name} ({each.type}): error {size_text(each.error)}"
            dots.append(Dot(x[each.layer], height_of(each.error), None, each.name in wrong, title))
    return dots
