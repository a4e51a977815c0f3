from dataclasses import replace

import numpy as np
import pytest

from parity.locate import FIXTURES
from parity.trace.file import open_trace
from parity.trace.nonfinite import first_nonfinite


def with_value(trace, step, label, value):
    """The trace, with the first value of one node replaced."""

    def changed(node):
        if node.is_view or node.label != label:
            return node
        data = node.data.copy()
        data.view(node.output.format.dtype["value"]).flat[0] = value
        return replace(node, data=data)

    steps = list(trace.steps)
    steps[step] = replace(steps[step], nodes=tuple(map(changed, steps[step].nodes)))
    return replace(trace, steps=tuple(steps))


@pytest.mark.parametrize("name", ["trace", "experts-trace"])
def test_a_sound_run_has_none_although_its_mask_is_infinite(name):
    assert first_nonfinite(open_trace(FIXTURES / f"{name}.gguf")) is None


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("label", ["ffn_up-1", "cache_k_l0 (view)"])
def test_the_first_node_is_named(fixture_trace, label, value):
    found = first_nonfinite(with_value(with_value(fixture_trace, 1, label, value), 2, "embd", np.nan))
    assert (found.step, found.node.label) == (1, label)


@pytest.mark.parametrize(("value", "is_found"), [(-np.inf, False), (np.inf, True), (np.nan, True)])
def test_a_node_may_pass_on_only_a_masks_minus_infinity(fixture_trace, value, is_found):
    assert bool(first_nonfinite(with_value(fixture_trace, 0, "kq_soft_max-0", value))) == is_found


@pytest.mark.parametrize(("count", "is_found"), [(1, True), (None, False)])
def test_a_cast_that_gives_only_minus_infinity_starts_a_mask(fixture_trace, count, is_found):
    step = fixture_trace.steps[0]
    node = next(node for node in step.nodes if node.label == "ffn_up-1")
    data = node.data.copy()
    data.view(np.float32).flat[:count] = -np.inf
    trace = replace(fixture_trace, steps=(replace(step, nodes=(replace(node, op="CPY", data=data),)),))
    assert bool(first_nonfinite(trace)) == is_found
