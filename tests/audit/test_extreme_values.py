"""Minus infinity and -FLT_MAX hide neither a fault nor its cause."""

from dataclasses import replace

import numpy as np
import pytest

from parity.inputs.noise import Noise
from parity.jobs import traced_model
from parity.jobs.audit.run import audit_run
from parity.locate import FIXTURES
from parity.nodes.pooling import MAX, POOL_1D
from parity.nodes.sample import Sample, Source
from parity.samples.make import make_node
from parity.trace.file import open_trace
from parity.trace.formulas import encoded, evaluate
from parity.trace.graph import Step
from parity.trace.memory import Memory
from parity.trace.node_faults import NodeCall

TOKENS = 6


def half_masked(noise, shape):
    return np.where(noise.floats(*shape) < 0, -np.inf, noise.floats(*shape))


@pytest.mark.parametrize("of_engine", [False, True])
@pytest.mark.parametrize(("name", "value"), [("kernel", 3), ("kernel", 4), ("stride", 3), ("padding", 0), ("mode", 1)])
def test_a_pooling_of_masked_values_gets_its_cause(monkeypatch, save, of_engine, name, value):
    source = Source((1, 1, TOKENS, 64), values=half_masked, is_dense=True)
    node = make_node(POOL_1D, Sample(source, mode=MAX, kernel=3, stride=2, padding=1), Noise("pool"))
    values = evaluate(node, Memory()).value.astype(np.float32)
    faulty = evaluate(NodeCall(node, Memory()).having(**{name: value}).node, Memory()).value
    shared = min(values.shape[-1], faulty.shape[-1])
    values[..., :shared] = faulty[..., :shared]
    step = Step((0,) * TOKENS, (replace(node, data=encoded(node, values)),), np.ones(1, np.float32), None)
    trace = replace(open_trace(FIXTURES / "trace.gguf"), steps=(step,))
    monkeypatch.setattr(traced_model, "open_trace", lambda _: trace)
    wrong = audit_run(trace.path, save({node.label: values}) if of_engine else None, None).first_wrong
    if (name, value) == ("kernel", 3):
        assert wrong is None
    else:
        assert f"{name} were {value}" in " ".join([wrong.cause.detail, *wrong.cause.alike])
