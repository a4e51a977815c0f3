import numpy as np
import pytest
from gguf import GGUFReader

from parity.errors import ParityError
from parity.inputs.gguf_writer import GgufOutput
from parity.inputs.model import open_model
from parity.trace.file import ARCHITECTURE, VERSION, VERSION_KEY, open_trace
from parity.trace.memory import Memory
from tests.trace.float_ops import OPS, check_sources


def test_the_committed_trace_is_a_whole_run_of_x64(fixture_trace, fixture_model):
    fixture_trace.check_model(fixture_model)
    assert (fixture_trace.fingerprint.build, fixture_trace.filtered) == ("x64", False)
    assert fixture_trace.weights.keys() == fixture_model.tensors.keys()
    prompt, second, third = fixture_trace.steps
    assert len(prompt.tokens) >= 9
    assert (second.tokens, third.tokens) == ((prompt.chosen,), (second.chosen,))
    for step in fixture_trace.steps:
        assert step.nodes[-1].data.tobytes() == step.logits.tobytes()


def test_every_source_can_be_rebuilt(fixture_trace, fixture_model):
    assert check_sources(fixture_trace, fixture_model) == OPS.keys() - {"DUP"}


def test_rebuilding_needs_the_cache_of_earlier_steps(fixture_trace, fixture_model, monkeypatch):
    monkeypatch.setattr(Memory, "end_step", lambda self: self.__init__(fixture_model))
    with pytest.raises(AssertionError, match="kq-0"):
        check_sources(fixture_trace, fixture_model)


def test_labels_tell_nodes_of_one_name_apart(fixture_trace):
    nodes = [node for node in fixture_trace.steps[0].nodes if not node.is_view]
    by_label = {node.label: (node.op, node.layer) for node in nodes}
    assert len(by_label) == len(nodes)
    assert (by_label["Qcur-1#1"], by_label["Qcur-1#2"]) == (("MUL_MAT", 1), ("ROPE", 1))
    assert by_label["result_output"] == ("MUL_MAT", None)


def test_the_stock_reader_opens_it_and_equal_bytes_are_stored_once(fixture_trace):
    contents = [tensor.data.tobytes() for tensor in GGUFReader(fixture_trace.path).tensors]
    assert len(set(contents)) == len(contents) > 100


@pytest.mark.parametrize("kept", [0.001, 0.5, 0.999])
def test_a_cut_off_trace_is_refused(fixture_trace, tmp_path, kept):
    whole = fixture_trace.path.read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[: int(len(whole) * kept)])
    with pytest.raises(ParityError, match="truncated"):
        open_trace(tmp_path / "cut.gguf")


def test_one_flipped_bit_is_refused(fixture_trace, tmp_path):
    damaged = bytearray(fixture_trace.path.read_bytes())
    damaged[damaged.index(fixture_trace.steps[1].logits.tobytes())] ^= 1
    (tmp_path / "damaged.gguf").write_bytes(damaged)
    with pytest.raises(ParityError, match="is damaged"):
        open_trace(tmp_path / "damaged.gguf")


def test_a_newer_format_and_a_model_are_refused(fixture_model, tmp_path):
    with GgufOutput(tmp_path / "newer.gguf", ARCHITECTURE) as file:
        file.metadata[VERSION_KEY] = VERSION + 1
    with pytest.raises(ParityError, match="upgrade parity"):
        open_trace(tmp_path / "newer.gguf")
    with pytest.raises(ParityError, match="not a trace"):
        open_trace(fixture_model.path)


def test_another_model_is_refused(fixture_trace, fixture_model, qwen, tmp_path):
    changed = bytearray(fixture_model.path.read_bytes())
    changed[changed.index(np.asarray(fixture_model.tensors["blk.1.attn_k.weight"].data).tobytes())] ^= 1
    (tmp_path / "changed.gguf").write_bytes(changed)
    with pytest.raises(ParityError, match=r"'blk\.1\.attn_k\.weight' has other values"):
        fixture_trace.check_model(open_model(tmp_path / "changed.gguf"))
    with pytest.raises(ParityError, match=r"is Q8_0 \(96, 128\), not Q8_0 \(1024, 576\)"):
        fixture_trace.check_model(open_model(qwen))
