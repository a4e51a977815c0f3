"""Arrays as engines really save them give the verdict of clean ones."""

import numpy as np
import pytest

from parity.errors import ParityError
from parity.jobs.audit.all_rows import for_all_tokens
from parity.jobs.audit.run import audit_run
from parity.jobs.diff import diff_traces
from parity.trace.file import open_trace
from parity.trace.options import Options
from parity.trace.record import record_trace
from tests.cli import run_parity
from tests.trace import architectures

pytestmark = pytest.mark.usefixtures("without_causes")
FAULTS = [(None, 0), ("tail", 1)]


@pytest.mark.parametrize(("fault", "status"), FAULTS)
def test_names_in_lower_case(small, save, fault, status):
    arrays = small.arrays("float32", fault, only="")
    audit = small.audit(save({name.lower(): array for name, array in arrays.items()}))
    assert (audit.exit_status, audit.unused) == (status, ())


@pytest.mark.parametrize(("fault", "status"), FAULTS)
def test_bfloat16_as_numpy_saves_it(small, save, fault, status):
    arrays = small.arrays("bfloat16", fault)
    opaque = {name: (array.view(np.uint32) >> 16).astype("<u2").view("V2") for name, array in arrays.items()}
    assert small.audit(save(opaque)).exit_status == status


@pytest.mark.parametrize(("fault", "status"), FAULTS)
def test_pytorch_files(small, tmp_path, fault, status):
    torch = pytest.importorskip("torch")
    arrays = small.arrays("bfloat16", fault)
    tensors = {name: torch.tensor(array[None]).bfloat16().requires_grad_() for name, array in arrays.items()}
    (tmp_path / "each").mkdir()
    for name, tensor in tensors.items():
        torch.save(tensor, tmp_path / "each" / f"{name}.pt")
    torch.save(tensors, tmp_path / "all.pt")
    steps = enumerate([slice(10), slice(10, 11), slice(11, 12)])
    torch.save(
        {step: {name: tensor[:, rows] for name, tensor in tensors.items()} for step, rows in steps},
        tmp_path / "steps.pth",
    )
    assert [small.audit(tmp_path / name).exit_status for name in ("each", "all.pt", "steps.pth")] == [status] * 3


@pytest.mark.parametrize("content", [b"", b"not a tensor", b"cos\nsystem\n(S'exit 1'\ntR."])
def test_a_pytorch_file_that_holds_no_tensors_is_refused(small, tmp_path, content):
    pytest.importorskip("torch")
    (tmp_path / "logits.pt").write_bytes(content)
    with pytest.raises(ParityError):
        small.audit(tmp_path / "logits.pt")


def batch(*sequences):
    return {name: np.stack([sequence[name] for sequence in sequences]) for name in sequences[0]}


def test_each_sequence_of_a_batch_is_judged(small, save):
    sound, broken = small.arrays(), small.arrays("float32", "tail", 1)
    assert small.audit(save(batch(sound, sound))).exit_status == 0
    wrong = small.audit(save(batch(sound, broken))).first_wrong
    assert (wrong.sequence, wrong.layer) == (1, 1)


def test_a_sequence_with_other_tokens_needs_the_user_to_choose(small, save):
    sound = small.arrays()
    folder = save(batch({name: array[::-1] for name, array in sound.items()}, sound))
    assert [small.audit(folder, sequence=sequence).exit_status for sequence in (None, 0)] == [2, 1]
    assert [run_parity("audit", small.trace, folder, "--sequence", sequence).status for sequence in (1, 2)] == [0, 2]


def whole_sequence(trace, label):
    """llama.cpp's own values, with zeros in the rows that it does not keep."""
    parts = []
    for step in trace.steps:
        values = next(node for node in step.nodes if node.label == label and not node.is_view).values()[0, 0]
        parts.append(np.pad(values, ((len(step.tokens) - len(values), 0), (0, 0))))
    return np.concatenate(parts)


@pytest.fixture
def exact(small):
    trace = open_trace(small.trace)
    return {label: whole_sequence(trace, label) for label in ("l_out-0", "l_out-1", "result_output")}


def test_diff_reads_the_arrays_of_a_whole_sequence(small, save, exact):
    found = diff_traces(small.trace, save(exact))
    assert (found.exit_status, len(found.nodes)) == (0, 9)
    assert diff_traces(small.trace, save(batch(exact, exact))).exit_status == 0
    exact["l_out-0"][11, 5] += 1
    assert [(node.step, node.label) for node in diff_traces(small.trace, save(exact)).differing] == [(2, "l_out-0")]


def test_diff_is_no_pass_with_an_array_that_matches_no_node(small, save, exact):
    run = run_parity("diff", small.trace, save(exact | {"layer_1_output": exact["l_out-1"]}))
    assert (run.status, run.json["first"]) == (2, None)


def test_diff_is_no_pass_with_nan_in_the_rows_that_it_cannot_compare(small, save, exact):
    exact["result_output"][3] = np.nan
    assert diff_traces(small.trace, save(exact)).exit_status == 2


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_every_token_of_any_architecture_can_be_judged(pinned_llama, tmp_path, save, name):
    """llama.cpp gives each token's logits when it runs the tokens one by one."""
    model, prompt = tmp_path / "model.gguf", architectures.PROMPT[:6]
    architectures.ARCHITECTURES[name](model)
    whole = record_trace(model, pinned_llama, prompt, tmp_path / "whole.gguf", Options(steps=0))
    single = record_trace(model, pinned_llama, prompt, tmp_path / "single.gguf", Options(steps=0, batch=1))
    assert whole.steps[0].output_node in for_all_tokens(whole.steps[0].nodes, len(prompt))
    labels = [node.label for node in whole.steps[0].nodes if node.label.startswith(("l_out", "result_output"))]
    arrays = {label: whole_sequence(single, label) for label in labels if "(" not in label}
    assert audit_run(whole.path, save(arrays), model).exit_status == 0
    arrays["result_output"][2] = arrays["result_output"][3]
    assert audit_run(whole.path, save(arrays), model).exit_status == 1
