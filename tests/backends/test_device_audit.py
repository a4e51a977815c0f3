"""The audit of a device's trace. The trace is the CPU's, with some nodes computed by models of CUDA's kernels."""

from dataclasses import replace

import numpy as np
import pytest

from parity.jobs.audit.run import judge_trace
from parity.jobs.traced_model import open_traced
from parity.locate import FIXTURES
from parity.trace.lowering import cases_of, node_data
from parity.trace.memory import Memory
from parity.trace.record import BACKEND
from tests.backends import gpu_models

MODELS = {
    "ffn_gate-0": gpu_models.integer_product,  # Q4_0
    "ffn_out-0": gpu_models.integer_product,  # Q4_K
    "kq-0": gpu_models.half_product,
}


def verdict(label, compute, environment):
    trace, model = open_traced(FIXTURES / "trace.gguf", None)
    step, memory, nodes = trace.steps[0], Memory(model), []
    for node in step.nodes:
        if node.label == label:
            cases = cases_of(node, memory, label)
            nodes.append(replace(node, data=node_data(node, cases, [compute(case) for case in cases])))
            break
        nodes.append(node)
        if not node.is_view:
            memory.write(node, node.data)
    fingerprint = replace(trace.fingerprint, environment=environment)
    modelled = replace(trace, fingerprint=fingerprint, steps=(replace(step, nodes=tuple(nodes)),))
    (judged,) = judge_trace(modelled, model, lambda label: None, only={(0, label)})
    return judged.verdict


@pytest.mark.parametrize("label", MODELS)
def test_a_modelled_product_is_right_in_a_devices_trace_unless_it_is_off(label):
    def sound(case):
        return MODELS[label](case).astype(np.float32)

    def faulty(case):
        return sound(case) * np.float32(1.05)

    assert verdict(label, sound, {BACKEND: "CUDA0"}) == "right"
    assert verdict(label, faulty, {BACKEND: "CUDA0"}) == "wrong"


def test_a_trace_of_the_cpu_may_not_sum_in_f16():
    assert verdict("kq-0", lambda case: gpu_models.half_product(case).astype(np.float32), {}) == "wrong"
