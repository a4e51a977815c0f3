import json
from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console
from safetensors.numpy import save_file

from parity.errors import ParityError
from parity.inputs.gguf_writer import GgufOutput
from parity.jobs.diff import diff_traces
from parity.report.trace_views import diff_json, render_diff
from parity.trace.distance import measure
from parity.trace.file import ARCHITECTURE, TraceWriter


def shown(diff):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(render_diff(diff))
    return capture.get()


def node_of(trace, step, label):
    return next(node for node in trace.steps[step].nodes if node.label == label and not node.is_view)


def nudged(values, index):
    values = values.copy()
    values.reshape(-1).view(f"u{values.itemsize}")[index] += 1
    return values


@pytest.fixture
def rewrite(fixture_trace, fixture_model, tmp_path):
    def write(steps, prompt=fixture_trace.prompt, **settings):
        with GgufOutput(tmp_path / "other.gguf", ARCHITECTURE) as file:
            writer = TraceWriter(file, fixture_model)
            for step in steps:
                tensors = [tensor for node in step.nodes for tensor in (*node.sources, node.output)]
                for storage in {tensor.storage for tensor in tensors}:
                    writer.add_storage(storage)
                for node in step.nodes:
                    writer.add_node(node)
                writer.end_step(step)
            writer.finish(replace(fixture_trace.fingerprint, **settings), prompt, False)
        return file.path

    return write


def test_a_trace_equals_itself(fixture_trace):
    diff = diff_traces(fixture_trace.path, fixture_trace.path)
    computed = sum(not node.is_view for step in fixture_trace.steps for node in step.nodes)
    assert (diff.first, diff.a.unmatched, len(diff.nodes)) == (None, (), computed + 3)
    assert "equal" in shown(diff)


@pytest.mark.parametrize(("label", "dtype"), [("Kcur-1#2", "f4"), ("cache_k_l1 (view)", "f2")])
def test_one_ulp_is_located(fixture_trace, rewrite, label, dtype):
    steps, guilty = list(fixture_trace.steps), node_of(fixture_trace, 1, label)
    planted = replace(guilty, data=nudged(guilty.data.view(dtype), 70).view("u1"))
    steps[1] = replace(steps[1], nodes=[planted if node is guilty else node for node in steps[1].nodes])
    diff = diff_traces(fixture_trace.path, rewrite(steps))
    (found,) = diff.differing
    assert (found.step, found.label, found.layer) == (1, label, 1)
    assert (found.distance.differing, found.distance.max_ulps) == (1, 1)
    assert np.ravel_multi_index(found.distance.first.index, found.shape) == 70
    assert json.loads(json.dumps(diff_json(diff), allow_nan=False))["first"]["label"] == label
    assert "1 of 192 values differ, by 1 ulp" in shown(diff)


def test_a_function_that_only_one_trace_probed_is_no_other_libm(fixture_trace, rewrite):
    newer = rewrite(fixture_trace.steps, libm=fixture_trace.fingerprint.libm | {"cosf": "another", "erff": "new"})
    for pair in ((newer, fixture_trace.path), (fixture_trace.path, newer)):
        assert diff_traces(*pair).notes == ("the hosts' libm differ in cosf",)


def test_steps_after_another_token_are_not_compared(fixture_trace, rewrite):
    first, second, third = fixture_trace.steps
    diff = diff_traces(fixture_trace.path, rewrite([first, second, replace(third, tokens=(7,))]))
    assert {node.step for node in diff.nodes} == {0, 1}
    assert "2/l_out-0" in diff.a.unmatched
    assert "7 in B" in shown(diff)


def test_another_prompt_is_refused(fixture_trace, rewrite):
    with pytest.raises(ParityError, match="other tokens"):
        diff_traces(fixture_trace.path, rewrite(fixture_trace.steps, prompt=[1]))


@pytest.mark.parametrize("form", ["npy", "safetensors"])
def test_a_users_arrays(fixture_trace, tmp_path, form):
    arrays = {
        "attn_norm-0": node_of(fixture_trace, 0, "attn_norm-0").values()[0, 0].astype(np.float64),
        "Qcur-0": node_of(fixture_trace, 0, "Qcur-0#2").values().reshape(-1, 576),
        "Qcur-0#1": node_of(fixture_trace, 0, "Qcur-0#1").values().ravel(),
        "kqv-0 (permuted)": node_of(fixture_trace, 0, "kqv_out-0").values(),
        "1/logits": nudged(fixture_trace.steps[1].logits, 3),
        "1/l_out-0": nudged(node_of(fixture_trace, 1, "l_out-0").values(), 5),
        "[red]mine\x1b": np.zeros(3),
    }
    path = tmp_path / f"mine.{form}"
    if form == "safetensors":
        save_file(arrays, path)
    else:
        (path / "1").mkdir(parents=True)
        for name, array in arrays.items():
            np.save(path / f"{name}.npy", array)
    diff = diff_traces(fixture_trace.path, path)
    assert diff == diff_traces(path, fixture_trace.path)
    assert len(diff.nodes) == 6
    assert [(node.step, node.label) for node in diff.differing] == [(1, "l_out-0"), (1, "logits")]
    assert "only in B, and not compared: [red]mine\\x1b" in shown(diff)


def test_a_folder_may_mix_the_forms_and_other_files_are_named(fixture_trace, tmp_path):
    def wrong(step, label):
        return nudged(node_of(fixture_trace, step, label).values(), 1)

    (tmp_path / "1/deeper").mkdir(parents=True)
    with (tmp_path / "attn_norm-0.NPY").open("wb") as file:
        np.save(file, wrong(0, "attn_norm-0"))
    np.savez(tmp_path / "some.npz", **{"l_out-0": wrong(0, "l_out-0")})
    save_file({"attn_norm-0": wrong(1, "attn_norm-0")}, tmp_path / "1/others.safetensors")
    np.save(tmp_path / "1/l_out-0.npy", wrong(1, "l_out-0"))
    (tmp_path / "ffn_out-0.bin").touch()

    def differing(path):
        return [(node.step, node.label) for node in diff_traces(fixture_trace.path, path).differing]

    assert differing(tmp_path) == [(0, "attn_norm-0"), (0, "l_out-0"), (1, "attn_norm-0"), (1, "l_out-0")]
    assert differing(tmp_path / "attn_norm-0.NPY") == [(0, "attn_norm-0")]
    assert differing(tmp_path / "1/l_out-0.npy") == [(1, "l_out-0")]
    notes = diff_traces(fixture_trace.path, tmp_path).notes
    assert [note.partition(": it was not read")[0] for note in notes] == ["1/deeper", "ffn_out-0.bin"]
    np.save(tmp_path / "l_out-0.npy", wrong(0, "l_out-0"))
    with pytest.raises(ParityError, match="both hold 'l_out-0'"):
        differing(tmp_path)


def test_bad_arrays_are_refused(fixture_trace, tmp_path):
    with pytest.raises(ParityError, match="It is empty"):
        diff_traces(fixture_trace.path, tmp_path)
    np.save(tmp_path / "attn_nrm-0.npy", np.zeros(3))
    with pytest.raises(ParityError, match="'attn_norm-0'"):
        diff_traces(fixture_trace.path, tmp_path)
    for name, path in (("logits.npy", tmp_path), ("a.safetensors", tmp_path / "a.safetensors")):
        for content in (b"", b"not an array", (tmp_path / "attn_nrm-0.npy").read_bytes()[:-1]):
            (tmp_path / name).write_bytes(content)
            with pytest.raises(ParityError, match="cannot read"):
                diff_traces(fixture_trace.path, path)


@pytest.mark.parametrize("shape", [(6, 4), (23,), (0,), ()])
def test_a_transposed_or_shorter_array_differs(shape):
    distance = measure(np.zeros((4, 6), "f4"), np.zeros(shape, "f4"))
    assert (distance.differing, distance.other_shape) == (24, shape)


@pytest.mark.parametrize(
    ("a", "b", "differing", "ulps"),
    [
        (0.0, np.float32(-0.0), 1, 1),
        (np.nan, np.float32(-np.nan), 0, None),
        (1e-45, np.float32(-1e-45), 1, 2),
        (1.0, np.float32(2.0), 1, 2**23),
        (1.0, np.float32(np.inf), 1, None),
        (1.0, np.float64(1 + 1e-12), 1, 1),
        (1.0, np.array(1, ">f4"), 0, None),
    ],
)
def test_ulps(a, b, differing, ulps):
    distance = measure(np.array([a], "f4"), np.reshape(b, 1))
    assert (distance.differing, distance.max_ulps) == (differing, ulps)
