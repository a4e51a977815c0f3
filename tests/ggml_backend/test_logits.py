"""An unpatched libllama, with our backend, gives the logits of x64 on one thread."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from parity.jobs.bench.llama_client import INVARIANT_VARIABLE, LlamaClient, Work
from parity.locate import FIXTURES
from parity.reference.ggml_backend import build_backend
from parity.trace.options import Options
from parity.trace.record import record_trace
from tests.cli import run_parity
from tests.trace.architectures import ARCHITECTURES, PROMPT, every_type, rwkv6


@pytest.fixture(scope="module")
def client(builds, tmp_path_factory):
    return LlamaClient(builds["x64"], tmp_path_factory.mktemp("client"))


def written(write, folder):
    write(path := folder / "model.gguf")
    return path


def assert_same_bits(run, wanted):
    assert wanted.logits.std() > 0.1
    np.testing.assert_array_equal(run.logits.view(np.uint32), wanted.logits.view(np.uint32))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_past_512_keys(builds, client, with_backend, tmp_path, name):
    """The prompt ends in a batch too short for tiles, and each step is one that llama.cpp would split by thread."""
    work = Work(written(ARCHITECTURES[name], tmp_path), 530, 3)
    wanted = client.run(work, builds["x64"], 1, {})
    for role, threads in (("oldest", 1), ("oldest", 2), ("best", 1), ("best", 2), ("best", 5)):
        run = client.run(work, builds[role], threads, with_backend)
        assert run.left_to_llama == ()
        assert_same_bits(run, wanted)


@pytest.mark.parametrize("isa", ["scalar", "avx"])
def test_a_lower_isa_gives_the_same(builds, client, with_backend, isa):
    work = Work(FIXTURES / "model.gguf", 70, 2)
    run = client.run(work, builds["best"], 2, {**with_backend, "PARITY_KERNELS_ISA": isa})
    assert_same_bits(run, client.run(work, builds["x64"], 1, {}))


def test_llama_cpp_alone_differs(builds, differing, client):
    work = Work(FIXTURES / "model.gguf", 70, 2)
    assert (client.run(work, differing, 1, {}).logits != client.run(work, builds["x64"], 1, {}).logits).any()


@pytest.mark.parametrize(
    "options",
    [
        Options(),
        Options(cache_type_k="Q8_0"),
        Options(flash_attention=True, cache_type_k="Q8_0", cache_type_v="Q4_0"),
        Options(flash_attention=True, cache_type_k="BF16", cache_type_v="BF16"),
        Options(flash_attention=True, cache_type_k="F8_E4M3", cache_type_v="F8_E4M3"),
    ],
    ids=["plain attention", "plain attention on Q8_0", "quantized cache", "BF16 cache", "F8 cache"],
)
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3moe"])
def test_other_settings(builds, pinned_llama, backend, monkeypatch, tmp_path, name, options):
    model, options = written(ARCHITECTURES[name], tmp_path), replace(options, names=("result_output",))
    wanted = record_trace(model, pinned_llama, PROMPT, tmp_path / "x64.gguf", options)
    monkeypatch.setenv("GGML_BACKEND_PATH", str(backend))
    ours = replace(options, backend="Parity", threads=3, repack=True)
    got = record_trace(model, pinned_llama, PROMPT, tmp_path / "ours.gguf", ours, against=builds["best"].build)
    for step, wanted_step in zip(got.steps, wanted.steps, strict=True):
        assert_same_bits(step, wanted_step)


def test_a_trace_of_llama_cpps_cpu_does_not_use_our_backend(pinned_llama, differing, backend, monkeypatch, tmp_path):
    model, options = written(ARCHITECTURES["llama"], tmp_path), Options(backend="CPU", names=("result_output",))
    wanted = record_trace(model, pinned_llama, PROMPT, tmp_path / "alone.gguf", options, against=differing.build)
    monkeypatch.setenv("GGML_BACKEND_PATH", str(backend))
    got = record_trace(model, pinned_llama, PROMPT, tmp_path / "beside.gguf", options, against=differing.build)
    assert_same_bits(got.steps[0], wanted.steps[0])


def test_weights_that_are_kept_on_the_cpu(builds, client, with_backend, tmp_path):
    work = Work(written(ARCHITECTURES["mixtral"], tmp_path), 70, 2)
    overriding = LlamaClient(builds["x64"], tmp_path, ["-include", str(Path(__file__).with_name("cpu_experts.h"))])
    assert_same_bits(overriding.run(work, builds["best"], 2, with_backend), client.run(work, builds["x64"], 1, {}))


def test_it_takes_every_weight_type(builds, client, with_backend, tmp_path):
    work = Work(written(every_type, tmp_path), 70, 2)
    run = client.run(work, builds["best"], 2, with_backend)
    assert run.left_to_llama == ()
    assert_same_bits(run, client.run(work, builds["x64"], 1, {}))


def test_it_says_once_what_it_leaves(builds, client, with_backend, tmp_path):
    work = Work(written(rwkv6, tmp_path), 8, 2)
    run = client.run(work, builds["x64"], 2, with_backend)
    assert [name.split()[0] for name in run.left_to_llama] == ["RWKV_WKV6"]
    assert_same_bits(run, client.run(work, builds["x64"], 1, {}))


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_it_is_clean_under_a_sanitizer(builds, backend, tmp_path, sanitizer):
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    folder = backend.parent.parent / f"sanitized-{sanitizer.partition(',')[0]}"
    library = build_backend(folder=folder, settings={"EXTRA_CFLAGS": " ".join(flags), "DISPATCHED": "scalar avx2"})
    client = LlamaClient(builds["x64"], tmp_path, flags)
    for name in ("gpt-oss", "qwen35", "mamba2", "deepseek2"):
        work = Work(written(ARCHITECTURES[name], tmp_path), 70, 2)
        assert np.isfinite(client.run(work, builds["x64"], 3, {"GGML_BACKEND_PATH": str(library)}).logits).all()


def test_the_benchmark(pinned_llama, differing, backend):
    arguments = ["--against", differing.build, "--prompt-tokens", 70, "--steps", 2, "--rounds", 1]
    done = run_parity("bench", FIXTURES / "model.gguf", "--llama", pinned_llama, *arguments)
    assert done.status == 0, done.err
    assert "bit-identical to those of x64 on 1 thread" in done.out
    document = done.json
    assert (document["reference"]["differing"], document["is_repeatable"]) == (0, True)
    assert [(it["threads"], it["agreement"]["differing"] > 0) for it in document["timings"]] == [(1, True), (2, True)]
    assert [len(it["peers"]) for it in document["timings"]] == [4, 4]


def test_the_benchmark_with_a_second_peer_a_context_and_the_invariant_mode(pinned_llama, conda_llama, monkeypatch):
    monkeypatch.setenv(INVARIANT_VARIABLE, "1")
    sizes = ["--context", 500, "--prompt-tokens", 20, "--steps", 2, "--rounds", 1, "--threads", 1]
    done = run_parity("bench", FIXTURES / "model.gguf", "--llama", pinned_llama, "--peer", conda_llama, *sizes)
    assert done.status == 0, done.err
    assert (done.json["reference"]["differing"], done.json["is_batch_invariant"]) == (0, True)
    (timing,) = done.json["timings"]
    assert [peer["name"] for peer in timing["peers"]].count(str(conda_llama)) == 4
    fastest = max(peer["side"]["decode_rates"][0] for peer in timing["peers"])
    assert timing["ratios"]["decode"] == timing["ours"]["decode_rates"][0] / fastest
