"""Dumps, traces and manifests of release 0.1.0 still work."""

import json
import tomllib

import gguf
import numpy as np
import pytest

import parity
from parity.inputs.model import open_model
from parity.trace.file import open_trace
from parity.trace.memory import Memory
from tests.release.user import DATA, FIXTURES, json_of, released

DUMP, TRACE, MODEL = DATA / "dump.gguf", DATA / "trace.gguf", DATA / "model.gguf"
# For each section: one of our kernels, and a case of it that the dump holds.
SERVED = {
    "matmul": ("gemm_nt_q8_0_q8_0", "one-block"),
    "dequantize": ("dequant_q4_k", "real"),
    "quantize": ("quant_q8_0", "equal-peaks"),
    "get_rows": ("get_rows_q8_0", "repeated"),
    "set_rows": ("set_rows_f16", "scattered"),
    "add": ("add_f32", "length-37"),
    "mul": ("mul_f32", "length-37"),
    "rms_norm": ("rms_norm_f32", "weighted-eps-1e-05"),
    "silu": ("silu_f32", "length-37"),
    "swiglu": ("swiglu_f32", "length-37"),
    "soft_max": ("soft_max_f32", "causal"),
    "rope": ("rope_f32", "neox-partial"),
}


def is_exact(result):
    """On the cases that have a reference, and as far as this host's libm can tell."""
    is_equal = result["verdict"] in ("exact", "unchecked") and result["values"] > result["differing"] == 0
    return is_equal or result["cause"] == "libm-differs"


def inputs_by_case(dump):
    return json.loads(gguf.GGUFReader(dump).fields["parity.contents"].contents())["cases"]


def test_the_dump_opens_whole():
    outputs = np.count_nonzero(next(it.data for it in gguf.GGUFReader(DUMP).tensors if it.name == "index") >= 0)
    same = json_of("diff", DUMP, DUMP)
    assert (same["ok"], same["changes"], same["outputs_compared"]) == (True, [], outputs)
    assert same["pairs"][0][0].items() >= released("dump")["fingerprints"][0].items()


def test_every_case_of_the_dump_keeps_its_name_and_inputs():
    old, new = inputs_by_case(DUMP), inputs_by_case(FIXTURES / "dumps.gguf")
    assert {key.split()[0] for key in old} == set(SERVED)
    assert {key: new.get(key) for key in old} == old


def test_the_dump_is_compared_with_the_current_one():
    drift = json_of("diff", DUMP, FIXTURES / "dumps.gguf", "--against", "x64", status=1)
    changed = {change["op"] for change in drift["changes"]}
    assert "matmul F16" in changed
    assert not changed & {"matmul Q8_0", "dequantize Q4_K", "add F32"}
    assert drift["ops_compared"] == len({key.partition("/")[0] for key in inputs_by_case(DUMP)})


def test_the_dump_serves_a_check_of_every_section():
    select = " or ".join(f"({kernel} and {case})" for kernel, case in SERVED.values())
    select += " or (add_f32 and length-7)"  # which the dump lacks, as it will lack the cases of later releases
    options = ("--against", "local", "--isa", "scalar", "--accept", "unchecked")
    report = json_of("check", "--dumps", DUMP, *options, "-k", select)
    results = {result["kernel"]: result for result in report["results"]}
    for kernel, _ in SERVED.values():
        assert is_exact(results[kernel]), results[kernel]
        assert (results[kernel]["source"], results[kernel]["reference"]) == ("dump", "local/vec_dot"), kernel


def test_the_atlas_of_the_dump_leaves_out_the_cases_that_it_lacks():
    atlas = json_of("atlas", "--dumps", DUMP, "-k", "(matmul and q5_0) or rope or rms_norm")
    assert {entry["op"] for entry in atlas["entries"]} == {"matmul Q5_0", "rope F32", "rms_norm F32"}
    assert all("local/vec_dot" in entry["classes"][0]["references"] for entry in atlas["entries"])


def test_the_trace_replays():
    replay = json_of("replay", TRACE, "--model", MODEL, "--isa", "scalar", "--accept", "approximate,unchecked")
    # The traced llama.cpp rounds the activations of attention to F16.
    assert {it["op"]: it["verdict"] for it in replay["results"] if not is_exact(it)} == {"matmul F16": "approximate"}
    (chain,) = replay["chains"]
    assert (chain["unsupplied"], chain["broken"], chain["first_changed_token"]) == ([], None, None)


def test_the_documented_loop_reads_every_node_of_the_trace():
    trace, model = open_trace(TRACE), open_model(str(MODEL))
    trace.check_model(model)
    memory, labels, sums = Memory(model), [], []
    for step in trace.steps:
        for node in step.nodes:
            if not node.is_view:
                sources = [source and memory.read(source) for source in node.sources]
                memory.write(node, node.data)
                labels.append(node.label)
                if node.op == "ADD":
                    x, y, out = (it.view(np.float32) for it in (*sources[:2], node.data))
                    sums.append(np.array_equal(x + y, out))
        memory.end_step()
    assert labels == [node["label"] for step in released("trace")["steps"] for node in step["nodes"]]
    assert sums == [True] * 4


def test_the_trace_is_compared_with_an_engines_arrays(tmp_path):
    (tmp_path / "1").mkdir()
    logits = np.array(open_trace(TRACE).steps[1].logits)
    np.save(tmp_path / "1" / "logits.npy", logits)
    assert json_of("diff", TRACE, tmp_path)["first"] is None
    np.save(tmp_path / "1" / "logits.npy", -logits)
    assert json_of("diff", TRACE, tmp_path, status=1)["first"]["step"] == 1


@pytest.mark.usefixtures("in_release_folder")
def test_every_section_key_and_role_of_a_manifest_keeps_its_meaning():
    select = "shapes or bias or blocks-3 or blocks-7 or repeated or scattered or length-37 or weighted or scaled"
    select += " or factors or partial or neox-real-base-500000"
    report = parity.check(kernels="every_key.toml", select=select, accept="rounding,unchecked")
    parity.assert_ok(report)
    manifest = tomllib.loads((DATA / "every_key.toml").read_text())
    listed = {(name.replace("unp*_r?w", "unpack_row"), section) for section in SERVED for name in manifest[section]}
    assert {(it.kernel, it.op.split()[0]) for it in report.results if it.cases} == listed
    inexact = {it.op.split()[0] for it in report.results if it.verdict != "exact"}
    assert inexact <= {"silu", "swiglu", "soft_max", "rope"}
    assert {it.kernel for it in report.results if it.scalar} == {"dot", "doubled", "add"}
