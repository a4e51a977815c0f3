import json
import os
import re
import resource
import shutil
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
import typer
from cffi import FFI
from typer.testing import CliRunner

from parity.cli.trace import trace as trace_command
from parity.errors import ParityError
from parity.inputs.gguf_writer import GgufOutput
from parity.inputs.model import open_model
from parity.inputs.tiny_models.parts import FFN_WIDTH, add_attention, add_ffn, language_model, set_heads
from parity.jobs.diff import diff_traces
from parity.reference.llama import find_llama
from parity.trace import record
from parity.trace.defaults import math_cores
from parity.trace.file import open_trace
from parity.trace.libllama import Model, locate
from parity.trace.options import Options, parse_layers
from parity.trace.prompt import parse_prompt
from parity.trace.record import in_worker, record_trace
from tests.cli import run_parity
from tests.libm import host_has_libm
from tests.trace.float_ops import NEOX, check_sources
from tests.trace.tiny_models import QWEN_TRACE

TOKENS = [5, 17, 3, 88, 41, 9, 60, 2, 33]


@contextmanager
def fails_cleanly(folder, message):
    before = set(folder.iterdir())
    with pytest.raises(ParityError, match=message):
        yield
    assert set(folder.iterdir()) == before


def test_the_pin_records_the_committed_trace_again(record_again, fixture_trace, fixture_model):
    again = record_again(fixture_trace, fixture_model.path, "The same bits on every machine")
    assert again.path.read_bytes() == fixture_trace.path.read_bytes()


def test_a_qwen_style_model_in_several_batches(any_llama, qwen, tmp_path):
    trace = record_trace(qwen, any_llama, TOKENS, tmp_path / "t", Options(batch=5, steps=1))
    assert [step.tokens for step in trace.steps] == [(*TOKENS[:5],), (*TOKENS[5:],), (trace.steps[1].chosen,)]
    assert "blk.1.attn_k.bias" in trace.weights
    assert {node.params[2] for node in trace.steps[0].nodes if node.op == "ROPE"} == {NEOX}
    assert "SET_ROWS" in check_sources(trace, open_model(qwen))


def test_filtered_nodes_keep_their_sources(any_llama, qwen, tmp_path):
    options = Options(layers=frozenset({1}), names=("kq*", "ffn_inp-*"))
    trace = record_trace(qwen, any_llama, TOKENS, tmp_path / "t", options)
    assert trace.filtered
    assert {node.layer for step in trace.steps for node in step.nodes} == {1}
    assert check_sources(trace, open_model(qwen)) == {"MUL_MAT", "SOFT_MAX", "CONT", "ADD"}


def test_releases_first_differ_in_the_half_precision_matmul(conda_llama, fixture_trace, fixture_model, tmp_path):
    older = record_trace(fixture_model.path, conda_llama, fixture_trace.prompt, tmp_path / "t")
    if not host_has_libm(fixture_trace.fingerprint.libm) or os.uname().machine != "x86_64":
        pytest.skip("the committed trace is from x86-64 with another libm")
    assert diff_traces(fixture_trace.path, older.path).first.label == "kq-0"


def test_options_reach_llama_cpp(conda_llama, fixture_model, tmp_path):
    def run(name, **options):
        options = Options(steps=0, **options)
        return record_trace(fixture_model.path, conda_llama, range(300, 340), tmp_path / name, options)

    plain, changed = run("plain"), run("changed", blas=True, flash_attention=True, threads=2)
    assert str(changed.fingerprint).endswith("2 threads, BLAS, flash attention")
    assert "FLASH_ATTN_EXT" in {node.op for node in changed.steps[0].nodes}
    assert diff_traces(plain.path, changed.path).first.label == "Qcur-0#1"


def test_the_command(conda_llama, qwen, tmp_path):
    app = typer.Typer()
    app.command()(trace_command)
    words = [qwen, "--llama", conda_llama, "--tokens", "1, 2 3", "--name", "l_out-*", "--steps", 0]
    result = CliRunner().invoke(app, [*map(str, [*words, "-o", tmp_path / "t", "--json", tmp_path / "j"])])
    assert result.exit_code == 0, result.exception
    (step,) = json.loads((tmp_path / "j").read_text())["steps"]
    assert (step["tokens"], [node["label"] for node in step["nodes"]]) == ([1, 2, 3], ["l_out-0", "l_out-1"])


def trace_by_command(model, llama, path, *options):
    run = run_parity("trace", model, "--llama", llama, "--tokens", "5,17,3", "--steps", 0, "-o", path, *options)
    assert run.status == 0, run.err
    return open_trace(path)


def test_cache_types_reach_llama_cpp_and_the_fingerprint(any_llama, qwen, tmp_path):
    types = ["--cache-type-k", "q8_0", "--cache-type-v", "Q4_0"]
    trace = trace_by_command(qwen, any_llama, tmp_path / "t", "--flash-attention", *types)
    attention = next(node for node in trace.steps[0].nodes if node.op == "FLASH_ATTN_EXT")
    assert (attention.source(1).type, attention.source(2).type) == ("Q8_0", "Q4_0")
    assert str(trace.fingerprint).endswith("flash attention, Q8_0 K cache, Q4_0 V cache")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cache_type_k": "Q4_K"}, "--cache-type-k 'Q4_K' is unsupported"), ({"cache_type_v": "Q8_0"}, "add --flash")],
)
def test_a_cache_that_llama_cpp_does_not_offer_is_refused(options, message):
    with pytest.raises(ParityError, match=message):
        Options(**options)


def chosen_by_llama_cpp(send, folder):
    """Runs in the worker: the variant that ggml loads unasked."""
    ffi = FFI()
    ffi.cdef("void ggml_backend_load_all_from_path(const char *);")
    files = locate(folder)
    _base, registry = ffi.dlopen(str(files.base)), ffi.dlopen(str(files.registry))
    registry.ggml_backend_load_all_from_path(bytes(files.cpu.parent))
    send(set(re.findall(r"libggml-cpu-(\w+)\.so", Path("/proc/self/maps").read_text())))


def test_defaults_take_the_build_that_ggml_would_load(pinned_llama, qwen, tmp_path):
    ran = trace_by_command(qwen, pinned_llama, tmp_path / "t", "--defaults").fingerprint
    assert list(in_worker(60, chosen_by_llama_cpp, pinned_llama)) == [{ran.build}]
    assert (ran.flash_attention, ran.repack, ran.full_swa_cache, ran.threads) == (True, True, False, math_cores())
    ran = trace_by_command(qwen, pinned_llama, tmp_path / "t", "--defaults", "--against", "x64", "--threads", 1)
    assert str(ran.fingerprint).endswith("x64, 1 thread, repack, flash attention, short SWA cache")


def test_defaults_take_the_rope_factors_of_the_whole_context(any_llama, tmp_path):
    with language_model(path := tmp_path / "long.gguf", "llama", layers=1) as model:
        set_heads(model, 32, 1e4)
        model.set({"feed_forward_length": FFN_WIDTH, "rope.scaling.type": "longrope"})
        model.set({"rope.scaling.original_context_length": 512})
        model.floats("rope_factors_long.weight", 16, mean=4)
        model.floats("rope_factors_short.weight", 16, mean=1)
        add_attention(model, "blk.0", 32)
        model.norm("blk.0.ffn_norm")
        add_ffn(model, "blk.0")
    assert "rope_factors_short.weight" in trace_by_command(path, any_llama, tmp_path / "plain").weights
    assert "rope_factors_long.weight" in trace_by_command(path, any_llama, tmp_path / "tools", "--defaults").weights


def test_defaults_use_blas_where_it_is_installed(conda_llama, qwen, tmp_path):
    assert trace_by_command(qwen, conda_llama, tmp_path / "t", "--defaults").fingerprint.blas


def test_threads_are_counted_by_cores(tmp_path):
    for cpu, siblings in enumerate(("09", "12", "24") * 2):
        (folder := tmp_path / f"system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings").write_text(siblings)
    assert math_cores(tmp_path) == 3
    (tmp_path / "cpu_core").mkdir()
    (tmp_path / "cpu_core/cpus").write_text("0-11,16,17\n")
    assert math_cores(tmp_path) == 7


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("text", Options(), "no tokenizer"),
        ([96], Options(), "no token 96"),
        ([1], Options(layers=frozenset({7})), "no node passes"),
    ],
)
def test_a_bad_request_leaves_no_file(conda_llama, qwen, tmp_path, prompt, options, message):
    with fails_cleanly(tmp_path, message):
        record_trace(qwen, conda_llama, prompt, tmp_path / "t", options)


def test_an_unloadable_model_gives_llama_cpps_reason(conda_llama, tmp_path):
    with GgufOutput(tmp_path / "model.gguf", "unheard-of"):
        pass
    with fails_cleanly(tmp_path, r"(?s)cannot load.*unheard-of"):
        record_trace(tmp_path / "model.gguf", conda_llama, [1], tmp_path / "t")


def test_a_full_disk_keeps_the_earlier_trace(conda_llama, qwen, tmp_path):
    (tmp_path / "t").write_bytes(QWEN_TRACE.read_bytes())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(done, total):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))

    with fails_cleanly(tmp_path, "has room"):
        try:
            record_trace(qwen, conda_llama, TOKENS, tmp_path / "t", progress=fill_disk)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "t").read_bytes() == QWEN_TRACE.read_bytes()


def test_the_model_is_never_overwritten(conda_llama, qwen):
    with pytest.raises(ParityError, match="also an input"):
        record_trace(qwen, conda_llama, TOKENS, qwen)


def run_with_fault(send, fault, *args):
    """Runs in the worker, and spoils one of the two runs of step 0."""
    decode, calls = Model.decode, count()

    def faulty(self, context, tokens):
        logits = decode(self, context, tokens)
        if next(calls) == 1:
            if fault == "abort":
                self._lib.ggml_abort(b"file.c", 1, b"planted failure")
            logits.view("u4")[0] ^= 1
        return logits

    Model.decode = faulty
    record._run(send, *args)


@pytest.mark.parametrize(
    ("fault", "message"), [("abort", r"(?s)Aborted.*planted failure"), ("ulp", "observing changed the logits")]
)
def test_a_faulty_run_leaves_no_file(conda_llama, qwen, tmp_path, monkeypatch, fault, message):
    monkeypatch.setattr(record, "in_worker", lambda seconds, _, *args: in_worker(seconds, run_with_fault, fault, *args))
    with fails_cleanly(tmp_path, message):
        record_trace(qwen, conda_llama, TOKENS, tmp_path / "t")


def hang(send, *args):
    time.sleep(1000)


def test_a_hang_leaves_no_file(conda_llama, qwen, tmp_path, monkeypatch):
    monkeypatch.setattr(record, "_run", hang)
    with fails_cleanly(tmp_path, "no progress for 1 s.*--timeout"):
        record_trace(qwen, conda_llama, TOKENS, tmp_path / "t", Options(timeout=1))


@pytest.mark.parametrize("seconds", [0, -1, 2**32])
def test_a_timeout_must_be_a_time(seconds):
    with pytest.raises(ParityError, match="--timeout is"):
        Options(timeout=seconds)


def test_headers_come_from_the_install_or_the_build_trees_source(conda_llama, tmp_path):
    with pytest.raises(ParityError, match="give --against one of: local"):
        locate(conda_llama, "haswell")
    llama = find_llama(conda_llama)
    build, source = tmp_path / "build", tmp_path / "source"
    shutil.copytree(
        llama.find_file("libllama.so").parent,
        build / "bin",
        copy_function=os.symlink,
        ignore=lambda _, names: [name for name in names if not name.startswith(("libggml", "libllama"))],
    )
    with pytest.raises(ParityError, match="the build's own headers"):
        locate(build)
    headers = source / "include/llama.h", source / "ggml/include/ggml.h"
    for header in headers:
        header.parent.mkdir(parents=True)
        header.touch()
    (build / "CMakeCache.txt").write_text(f"llama.cpp_SOURCE_DIR:STATIC={source}\n")
    assert locate(build).headers == locate(build / "bin").headers == headers


def test_layers_and_prompts_are_parsed():
    assert parse_layers("0, 4-6") == {0, 4, 5, 6}
    assert parse_prompt(None, "[1, 2]") == (1, 2)
    assert parse_prompt("1,2", None) == "1,2"
    for text in ("", "a", "3-1", "-1", "0-99999999"):
        with pytest.raises(ParityError, match="--layers"):
            parse_layers(text)
    for text, ids in ((None, None), ("a", "1"), (None, "1,x")):
        with pytest.raises(ParityError, match="--tokens"):
            parse_prompt(text, ids)
