from dataclasses import replace

import numpy as np
import pytest

from parity.errors import ParityError
from parity.jobs import traced_model
from parity.jobs.diff import diff_traces
from parity.jobs.replay.run import replay_trace
from parity.jobs.request import Request
from parity.locate import FIXTURES
from parity.native.libm import probe_libm
from parity.native.targets import HOST_ARCH, best_isa, isas
from parity.report.replay_views import render_replay
from parity.subjects.library import Library
from parity.trace.file import open_trace
from parity.trace.options import Options
from parity.trace.record import record_trace
from tests.cli import run_parity
from tests.libm import host_has_libm
from tests.trace.tiny_models import QWEN_TRACE, write_tiny_phi
from tests.users_decoder import users_manifest

TOKENS = [5, 17, 3, 88, 41, 9, 60, 2, 33]
OURS = f"ours-{best_isa().name}"
needs_the_traces_libm = pytest.mark.skipif(
    not host_has_libm(open_trace(QWEN_TRACE).fingerprint.libm), reason="this host's libm differs from the traces'"
)


def replay(trace=None, **options):
    return replay_trace(trace, Request.of(**options if "kernels" in options else {"isa": best_isa().name} | options))


def verdicts(report, build="mine"):
    return {result.kernel: result.verdict for result in report.results if result.build == build}


@needs_the_traces_libm
def test_the_fixture_by_the_command():
    run = run_parity("replay", "--isa", "scalar", "--require", "scalar")
    assert (run.status, run.json["schema"], run.json["logits_exact"]) == (0, 2, True)
    assert {(it["verdict"], it["ran"], it["differing"]) for it in run.json["results"]} == {("exact", "native", 0)}
    assert {"gemm_nt_q6_k_q8_k", "gemm_nt_f16_f32", "quant_q8_k", "set_rows_f16", "rope_f32"} <= run.by_kernel.keys()
    (chain,) = run.json["chains"]
    assert [(it["step"], it["layer"]) for it in chain["layers"]] == [(s, n) for s in range(3) for n in (0, 1, None)]
    assert "all 1,024 are bit-identical in each of 3 steps" in run.out
    total = sum(not node.is_view for step in open_trace(FIXTURES / "trace.gguf").steps for node in step.nodes)
    assert {chain["node_counts"][key] for chain in run.json["chains"] for key in ("checked", "total")} == {total}
    assert run.out.splitlines()[-1].endswith(f"logits exact; {total} of {total} nodes checked")


@needs_the_traces_libm
@pytest.mark.parametrize("isa", isas())
def test_a_qwen_style_model_reaches_the_pins_logits(qwen, isa):
    report = replay(QWEN_TRACE, model=qwen, isa=isa)
    if not report.chains:
        pytest.skip(report.builds[0].why_skipped)
    assert (report.logits_exact, report.exit_status) == (True, 0)


def test_the_pin_records_the_committed_qwen_trace_again(record_again, qwen):
    committed = open_trace(QWEN_TRACE)
    again = record_again(committed, qwen, committed.prompt)
    assert again.path.read_bytes() == QWEN_TRACE.read_bytes()


@pytest.mark.skipif(HOST_ARCH != "x86_64", reason="only x86-64 has an x64 build")
def test_a_phi_style_model_in_several_batches(any_llama, tmp_path):
    model = write_tiny_phi(tmp_path / "phi.gguf")
    trace = record_trace(model, any_llama, TOKENS, tmp_path / "t", Options(batch=5))
    assert all(node.params[1] == 24 and node.sources[2] for node in trace.steps[0].nodes if node.op == "ROPE")
    report = replay(trace.path, model=model)
    failures = {result.kernel: result.verdict for result in report.failures}
    assert not report.chains[0].broken
    if trace.fingerprint.build == "x64":
        assert (failures, report.logits_exact) == ({}, True)
    else:  # b9222 has SSE3 sums, and rounds the activations of F16 weights
        assert failures == {"gemm_nt_f16_f32": "approximate", "gemm_nt_f32_f32": "rounding"}
        assert not report.logits_exact


@needs_the_traces_libm
def test_a_one_ulp_fault_in_one_layer_is_located(fixture_model, tmp_path):
    mark = fixture_model.tensors["blk.1.attn_norm.weight"].data.view(np.uint32)[0, 0]
    manifest = users_manifest(tmp_path, 'mul.marked_mul = { args = "out, x, y, k" }', f"-DMARK={mark}u")
    run = run_parity("replay", "--kernels", manifest)
    (chain,), result = run.json["chains"], run.by_kernel["marked_mul"]
    assert [(*it["place"].values(), it["kernel"], it["differing"]) for it in chain["guilty"]] == [
        (step, "attn_norm-1", "MUL", 1, "marked_mul", tokens) for step, tokens in enumerate((10, 1, 1))
    ]
    assert (run.status, result["verdict"], result["max_ulp"]) == (1, "wrong", 1)
    assert (result["first"]["case"], result["first"]["position"]) == (
        "attn_norm-1 (step 0, layer 1)",
        "row 0, element 5",
    )
    assert {(it["build"], it["verdict"]) for it in run.json["results"] if it is not result} == {(OURS, "exact")}


@needs_the_traces_libm
def test_isolation_finds_every_guilty_kernel(tmp_path):
    manifest = """
        swiglu.gate = { args = "x, y, k" }
        rope.rotate = { args = "x, k, position, freq_base:f64" }
        add.accumulate = { args = "x, y, k" }
        dequantize.unpack = { type = "Q8_0", args = "x, out, k" }
    """
    manifest = users_manifest(tmp_path, manifest)
    report = replay(kernels=manifest)
    (chain,) = report.chains
    assert verdicts(report) == {"gate": "rounding", "rotate": "rounding", "accumulate": "exact", "unpack": "exact"}
    assert set(verdicts(report, OURS).values()) == {"exact"}
    assert not {"swiglu_f32", "rope_f32", "add_f32", "get_rows_q8_0"} & verdicts(report, OURS).keys()
    assert {node.kernel for node in chain.guilty} == {"gate", "rotate"}
    assert (report.exit_status, chain.broken) == (1, None)
    assert replay(kernels=manifest, accept="rounding").exit_status == 0


@needs_the_traces_libm
@pytest.mark.skipif(HOST_ARCH != "x86_64", reason="the committed trace is from x86-64")
def test_the_chain_through_an_older_release_is_the_pins_own_run(conda_llama, fixture_trace, fixture_model, tmp_path):
    older = record_trace(fixture_model.path, conda_llama, fixture_trace.prompt, tmp_path / "t")
    between_releases = {(it.step, it.label): it.distance for it in diff_traces(older.path, fixture_trace.path).nodes}
    report = replay(older.path)
    assert (report.logits_exact, len(report.chains[0].layers)) == (False, 9)
    for error in report.chains[0].layers:
        distance = between_releases[error.step, error.label]
        assert (error.differing, error.max_error) == (distance.differing, distance.max_error)
        assert 0 < error.relative_error < 0.1


def test_a_wrong_kernel_changes_a_token(fixture_trace, tmp_path):
    report = replay(kernels=users_manifest(tmp_path, 'add.subtract = { args = "x, y, k" }'))
    token = report.chains[0].first_changed_token
    assert token.got != token.want == fixture_trace.steps[token.step].chosen
    assert f"{token.got}, where llama.cpp chose {token.want}" in render_replay(report).plain


def test_a_wrong_matmul_is_mapped_whole_and_sent_to_its_check(tmp_path):
    manifest = users_manifest(
        tmp_path, 'matmul.doubles_late_rows = { w = "Q8_0", x = "Q8_0", args = "w, x, out, rows, k" }'
    )
    (result,) = replay(kernels=manifest).failures
    assert (result.verdict, result.first.position) == ("wrong", "token 0, row 96")
    assert set(result.first.map) == {"." * 32 + "x" * 32}
    assert f"--kernels {manifest} --against x64 --isa mine -k doubles_late_rows`" in result.fix


def test_a_faulty_quantizer_is_not_blamed_on_the_matmul(tmp_path):
    manifest = users_manifest(tmp_path, 'quantize.truncating_pack = { type = "Q8_0", args = "x, out, k" }')
    report = replay(kernels=manifest)
    assert verdicts(report) == {"truncating_pack": "wrong"}
    assert {verdict for name, verdict in verdicts(report, OURS).items() if name.startswith("gemm")} == {"exact"}
    assert all(error.differing for error in report.chains[0].layers)


def test_a_crash_is_a_result_and_proves_no_logits(tmp_path):
    manifest = 'add.add_one_too_many = { args = "x, y, k" }\nmul.marked_mul = { args = "out, x, y, k" }'
    report = replay(kernels=users_manifest(tmp_path, manifest))
    assert verdicts(report) == {"add_one_too_many": "crashed", "marked_mul": "exact"}
    assert (report.logits_exact, report.exit_status) == (False, 1)
    assert report.chains[0].broken == "add_one_too_many crashed at ffn_inp-0 (step 0, layer 0)"
    assert replace(report, accept=("crashed",)).exit_status == 2


def test_kernels_that_fit_no_node_check_nothing(tmp_path):
    manifest = """
        soft_max.softmax = { args = "x, k" }
        rms_norm.norm = { args = "out, x, weight, k", eps = 1e-6 }
        set_rows.store = { type = "F32", args = "out, index, x, k" }
    """
    run = run_parity("replay", "--kernels", users_manifest(tmp_path, manifest))
    assert (run.status, run.json["unused"], run.by_kernel["softmax"]["verdict"]) == (2, ["store"], "skipped")
    assert "it takes no mask" in run.out
    assert "has eps = 1e-06 built in, not 1e-05" in run.out
    assert "Nothing was checked" in run.err


@needs_the_traces_libm
@pytest.mark.parametrize(
    ("line", "idle"),
    [
        ('set_rows.store = { type = "F32", args = "out, index, x, k" }', "store"),  # no node has this type
        ('rms_norm.norm = { args = "out, x, weight, k", eps = 1e-6 }', "norm"),  # every node has another eps
    ],
)
def test_a_kernel_that_ran_on_no_node_is_no_pass(tmp_path, line, idle):
    manifest = users_manifest(tmp_path, f'add.accumulate = {{ args = "x, y, k" }}\n{line}')
    run = run_parity("replay", "--kernels", manifest)
    assert (run.status, run.json["idle_kernels"], run.json["logits_exact"]) == (2, [idle], True)
    assert replay(kernels=manifest, select="accumulate").exit_status == 0
    assert replay(kernels=manifest, accept="skipped").exit_status == 0


@needs_the_traces_libm
@pytest.mark.parametrize(("select", "status"), [("add_f32 or ssm_scan", 2), ("gemm", 0), ("not ssm_scan", 0)])
def test_each_word_of_k_must_name_one_of_our_kernels_that_ran(select, status):
    assert replay(select=select).exit_status == status


@needs_the_traces_libm
def test_a_kernel_that_one_build_lacks_is_no_pass(tmp_path):
    text = 'add.accumulate = { args = "x, y, k" }\nmul.marked_mul = { args = "out, x, y, k" }'
    (tmp_path / "other").mkdir()
    users_manifest(tmp_path / "other", text, "-Dmarked_mul=renamed")
    manifest = users_manifest(tmp_path, text)
    manifest.write_text(manifest.read_text() + 'other = "other/libmine.so"\n')
    report = replay(kernels=manifest)
    assert (report.exit_status, report.idle_kernels) == (2, ("marked_mul",))


@needs_the_traces_libm
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda node: replace(node, op="SWIGLU_NEXT"), "SWIGLU_NEXT"),
        (lambda node: replace(node, params=(*node.params[:5], 1)), "SWIGLU with parameter 5"),
        (lambda node: replace(node, sources=(*node.sources, node.source(0))), "SWIGLU with source 2"),
        (lambda node: replace(node, op="SWIGLU_CLAMP", params=(7, 0, 1, 0)), "SWIGLU_CLAMP with parameter 2"),
        (lambda node: replace(node, op="CONT"), "CONT with parameter 0"),
    ],
)
def test_an_unknown_op_or_setting_is_named_and_counted(fixture_trace, monkeypatch, change, named):
    step = fixture_trace.steps[0]
    step = replace(step, nodes=tuple(change(node) if node.op == "SWIGLU" else node for node in step.nodes))
    monkeypatch.setattr(traced_model, "open_trace", lambda path: replace(fixture_trace, steps=(step,)))
    report, total = replay(), sum(not node.is_view for node in step.nodes)
    assert [(gap.op, gap.nodes, gap.unsupported) for gap in report.chains[0].unsupplied] == [(named, 2, True)]
    assert (report.logits_exact, report.exit_status, report.failures) == (False, 2, [])
    assert replace(report, accept=("skipped",)).exit_status == 2
    assert f"{named} is unsupported: 2 nodes" in render_replay(report).plain
    assert render_replay(report).plain.endswith(f"logits not exact; {total - 2} of {total} nodes checked")


def test_numpy_does_not_stand_in_for_a_function_that_our_build_lacks(monkeypatch):
    address = Library.address
    monkeypatch.setattr(Library, "address", lambda self, name: 0 if name == "add_f32" else address(self, name))
    report = replay(select="add_f32 or mul_f32")
    assert [(gap.op, gap.unsupported) for gap in report.chains[0].unsupplied] == [("ADD on F32", False)]
    assert report.exit_status == 2


@pytest.mark.skipif(HOST_ARCH != "x86_64", reason="our kernels have the bits of x86-64's llama.cpp")
def test_a_filtered_trace_is_only_replayed_in_isolation(conda_llama, qwen, tmp_path):
    trace = record_trace(qwen, conda_llama, TOKENS, tmp_path / "t", Options(names=("ffn_*", "result_*")))
    report = replay(trace.path, model=qwen)
    assert (report.logits_exact, report.exit_status, report.chains[0].layers) == (False, 0, ())
    assert "filtered" in report.chains[0].broken


def test_another_libm_leaves_rope_unchecked(fixture_trace, monkeypatch, tmp_path):
    fingerprint = replace(fixture_trace.fingerprint, libm=probe_libm() | {"sinf": "another", "expf": "another"})
    monkeypatch.setattr(traced_model, "open_trace", lambda path: replace(fixture_trace, fingerprint=fingerprint))
    assert not replay().failures  # equal bits need no excuse
    report = replay(kernels=users_manifest(tmp_path, 'rope.rotate = { args = "x, k, position, freq_base:f64" }'))
    (result,) = report.failures
    assert (result.kernel, result.verdict, result.cause) == ("rotate", "unchecked", "libm-differs")
    assert result.detail.endswith("libm differs from the reference's in sinf")
    ropes = sum(node.op == "ROPE" for step in fixture_trace.steps for node in step.nodes)
    assert report.chains[0].node_counts.total - report.chains[0].node_counts.checked == ropes


def test_the_model_must_be_the_traced_one(qwen):
    with pytest.raises(ParityError, match=r"a trace of qwen\.gguf; name that file with --model"):
        replay(QWEN_TRACE)
    with pytest.raises(ParityError, match="is not the model of"):
        replay(FIXTURES / "trace.gguf", model=qwen)
