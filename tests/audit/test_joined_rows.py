"""Arrays as a few lines of glue write them: without shapes, or with the rows of several layers or calls in one."""

import numpy as np
import pytest

from parity.jobs.audit.run import audit_arrays
from parity.trace.file import open_trace
from tests.audit import engine

pytestmark = pytest.mark.usefixtures("without_causes")
FAULTY_LAYER = 3


@pytest.fixture(scope="module")
def deep(record_deep):
    return record_deep()


@pytest.fixture(scope="module")
def tokens(deep):
    return [token for step in open_trace(deep.trace).steps for token in step.tokens]


@pytest.fixture
def audit(deep, pinned_llama, tmp_path):
    def audit(arrays, is_raw=False):
        for name, array in arrays.items():
            if is_raw:
                np.asarray(array, np.float32).tofile(tmp_path / f"{name}.f32")
            else:
                np.save(tmp_path / name, np.asarray(array, np.float64))
        return audit_arrays(tmp_path, deep.model, pinned_llama)

    return audit


def outcome(audit):
    return audit.exit_status, {node.layer for node in audit.having("wrong")}, audit.unused


@pytest.mark.parametrize(("first_call", "is_raw", "fault"), [(1, True, None), (8, True, "tail"), (11, False, None)])
def test_all_layers_in_one_array_in_the_order_of_running(audit, deep, tokens, first_call, is_raw, fault):
    arrays = deep.arrays("float32", fault, FAULTY_LAYER, only="")
    calls = np.split(np.arange(len(tokens)), range(first_call, len(tokens)))
    saved = {
        name: np.concatenate([arrays[f"{name}-{layer}"][call] for call in calls for layer in range(deep.layers)])
        for name in ("ffn_swiglu", "l_out")
    }
    found = audit(saved | {"logits": arrays["logits"][first_call - 1 :], "tokens": [*tokens, 5]}, is_raw)
    assert outcome(found) == ((1, {FAULTY_LAYER}, ()) if fault else (0, set(), ()))


@pytest.mark.parametrize(
    ("has_all_tokens", "logit_rows", "fault"), [(True, np.s_[:], None), (False, np.s_[-1:], "tail")]
)
def test_an_engine_without_a_cache_is_judged_by_its_last_call(audit, deep, tokens, has_all_tokens, logit_rows, fault):
    calls = [tokens[:length] for length in range(len(tokens) - 2, len(tokens) + 1)]
    runs = [engine.run(call, "float32", fault, FAULTY_LAYER, deep.layers) for call in calls]
    saved = {name: np.concatenate([run[name] for run in runs]) for name in runs[0] if name.startswith("l_out")}
    saved["logits"] = np.concatenate([run["logits"][logit_rows] for run in runs])
    found = audit(saved | {"tokens": np.concatenate(calls) if has_all_tokens else tokens})
    assert list(found.tokens) == tokens
    assert outcome(found) == ((1, {FAULTY_LAYER}, ()) if fault else (0, set(), ()))


@pytest.mark.parametrize("prompt", [[7] * 5, [7, 80, 300, 7, 80, 300, 9]])
def test_a_prompt_that_repeats_itself_is_one_call(audit, deep, prompt):
    arrays = engine.run(prompt, layers=deep.layers)
    found = audit({name: arrays[name] for name in arrays if name.startswith(("l_out", "logits"))} | {"tokens": prompt})
    assert (found.exit_status, list(found.tokens)) == (0, prompt)


def test_a_fused_projection_is_judged_part_by_part(audit, deep, tokens):
    arrays, saved = deep.arrays(only=""), deep.arrays()
    for layer in range(deep.layers):
        saved[f"qkv{layer}"] = np.hstack(
            [arrays[f"Qcur-{layer}#1"], arrays[f"Kcur-{layer}#1"], arrays[f"Vcur-{layer}"]]
        )
    found = audit(saved | {"tokens": tokens}, is_raw=True)
    assert outcome(found) == (0, set(), ())
    assert {node.label for node in found.nodes if node.array.startswith("qkv2")} == {"Qcur-2#1", "Kcur-2#1", "Vcur-2"}
