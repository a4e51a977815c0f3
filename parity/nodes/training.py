"""The loss, and the optimizers, which update their sources."""

from collections.abc import Iterator
from typing import Any

from parity.nodes.op import NodeOp
from parity.nodes.sample import Sample, Shape, Source, constant, uniform
from parity.numeric.bounded import Bounded, exp, log, sqrt, with_floor, without_cheap_methods


def _log_softmax(logits: Bounded) -> Bounded:
    shifted = logits - logits.max()
    return shifted - log(exp(shifted).sum())


def cross_entropy_loss(logits: Bounded, labels: Bounded) -> Bounded:
    """The mean over all rows."""
    return without_cheap_methods(-(_log_softmax(logits) * labels).sum().reshape(1, 1, 1, -1).mean())


def cross_entropy_loss_back(gradient: Bounded, logits: Bounded, labels: Bounded) -> Bounded:
    rows = logits.value[..., 0].size
    return without_cheap_methods(with_floor((exp(_log_softmax(logits)) - labels) * (gradient / rows)))


def _predictions(shape: Shape, is_dense: bool) -> Iterator[tuple[Source, Source]]:
    """Logits and labels. The second has logits that overflow a plain exp, in rows so short that each value shows."""
    labels = Source(shape, values=uniform(0, 2 / shape[3]), is_dense=is_dense)
    yield Source(shape, values=uniform(-4, 4), is_dense=is_dense), labels
    short = (*shape[:3], 3)
    yield Source(short, values=uniform(95, 100), is_dense=True), Source(short, values=uniform(0, 1), is_dense=True)


def _losses(shape: Shape) -> list[Sample]:
    return [Sample(*sources) for sources in _predictions(shape, is_dense=False)]


def _loss_gradients(shape: Shape) -> list[Sample]:
    gradient = Source((1, 1, 1, 1), values=constant(-1.7), is_dense=True)
    return [Sample(gradient, *sources) for sources in _predictions(shape, is_dense=True)]


CROSS_ENTROPY_LOSS = NodeOp("CROSS_ENTROPY_LOSS", cross_entropy_loss, samples=_losses)
CROSS_ENTROPY_LOSS_BACK = NodeOp("CROSS_ENTROPY_LOSS_BACK", cross_entropy_loss_back, samples=_loss_gradients)


def _each(settings: Bounded) -> list[Bounded]:
    return [settings.reshape(-1, 1)[index] for index in range(settings.value.size)]


def _settings(*values: float) -> Source:
    """Far larger than in training, so that each of them shows."""
    return Source((1, 1, 1, len(values)), values=constant(*values), is_dense=True)


def sgd(weights: Bounded, gradient: Bounded, settings: Bounded) -> Bounded:
    rate, decay = _each(settings)
    return weights * (1 - rate * decay) - rate * gradient


def adamw(weights: Bounded, gradient: Bounded, m: Bounded, v: Bounded, settings: Bounded) -> dict[int, Bounded]:
    rate, beta1, beta2, eps, decay, m_correction, v_correction = _each(settings)
    m = m * beta1 + gradient * (1 - beta1)
    v = v * beta2 + gradient * gradient * (1 - beta2)
    weights = weights * (1 - rate * decay) - rate * (m * m_correction) / (sqrt(v * v_correction) + eps)
    return {0: weights, 2: m, 3: v}


def _adamw_steps(shape: Shape) -> Iterator[Sample]:
    """The weights are judged, and then each moment."""
    x, squares = Source(shape, is_dense=True), Source(shape, values=uniform(0, 2), is_dense=True)
    for source in (0, 2, 3):
        yield Sample(x, x, x, squares, _settings(0.3, 0.8, 0.9, 0.05, 0.4, 1.7, 2.3), result_in=source)


def _build_sgd(ggml: Any, weights: int, *others: int) -> Any:
    return ggml.opt_step_sgd(ggml.with_setter("set_param", weights), *others)


def _build_adamw(ggml: Any, weights: int, *others: int) -> Any:
    return ggml.opt_step_adamw(ggml.with_setter("set_param", weights), *others)


OPT_STEP_SGD = NodeOp(
    "OPT_STEP_SGD",
    sgd,
    samples=lambda shape: [Sample(*[Source(shape, is_dense=True)] * 2, _settings(0.3, 0.4))],
    builder=_build_sgd,
    writes_into=0,
)
OPT_STEP_ADAMW = NodeOp("OPT_STEP_ADAMW", adamw, samples=_adamw_steps, builder=_build_adamw, writes_into=0)
