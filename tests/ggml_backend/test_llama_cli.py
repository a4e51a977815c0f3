"""Under llama-cli's own start-up, llama.cpp does with our backend what it does without."""

import os
import resource

import pytest

from parity.inputs.tiny_models.parts import FFN_WIDTH, add_attention, add_ffn, language_model, set_heads
from tests.ggml_backend.cli_client import CliClient
from tests.ggml_backend.test_logits import assert_same_bits, written
from tests.trace.architectures import ARCHITECTURES, rwkv6

MIB = 1 << 20
LONG_CONTEXT = 1 << 17  # its cache is 128 MiB, so a test that fails does not exhaust the machine


@pytest.fixture(scope="module")
def cli(builds, tmp_path_factory):
    return CliClient(builds["x64"], tmp_path_factory.mktemp("cli"))


@pytest.fixture
def both(cli, builds, with_backend):
    """Runs x64 alone on one thread, and then the CPU's best variant with our backend on three."""

    def run(action, *arguments):
        alone = cli.run(action, builds["x64"], {}, *arguments, "-t", 1)
        return alone, cli.run(action, builds["best"], with_backend, *arguments, "-t", 3)

    return run


def write_wide(path, ffn_width):
    """Nearly all of it is weights that we pack: 816 bytes for each unit of the width."""
    with language_model(path, "qwen3", output=None) as model:
        set_heads(model, 64, 1e6)
        model.set({"feed_forward_length": ffn_width})
        for block in model.blocks:
            add_attention(model, block, 64, head_norms=True)
            model.norm(f"{block}.ffn_norm")
            add_ffn(model, block, width=ffn_width, up="Q8_0", down="Q8_0")
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_wide(tmp_path_factory.mktemp("model") / "model.gguf", 16 * FFN_WIDTH)


def leaving(mib):
    """The arguments for a long context, of which --fit may use so much memory."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB
    return "--override-kv", f"qwen3.context_length=int:{LONG_CONTEXT}", "--fit-target", total - mib


@pytest.mark.parametrize(
    "options",
    [
        "",
        "-ngl 0",
        "-ngl 1",
        "--no-kv-offload",
        "--device none",
        "--split-mode row",
        "--no-repack",
        "--load-mode none",
        "--parallel 2",
        "--flash-attn off --ubatch-size 64",
        "--cache-type-k q8_0 --cache-type-v q8_0",
        "--override-tensor ffn=CPU",
    ],
)
def test_fit_gives_the_same_context_and_logits(both, model, options):
    alone, ours = both("decode", "-m", model, *leaving(120), *options.split())
    assert 4096 < alone.number("context") < LONG_CONTEXT
    assert ours.number("context") == alone.number("context")
    assert_same_bits(ours, alone)


def test_fit_counts_a_draft_model(both, model):
    alone, ours = both("decode", "-m", model, "--model-draft", model, *leaving(200))
    undrafted, _ = both("decode", "-m", model, *leaving(200))
    assert ours.number("context") == alone.number("context") < undrafted.number("context")


@pytest.mark.parametrize("options", ["", "--ctx-size 8192"])
def test_a_model_that_cannot_fit_keeps_its_graph(both, model, options):
    """Here --fit would take layers from a GPU, and llama.cpp would then turn flash attention off."""
    alone, ours = both("decode", "-m", model, *leaving(1), *options.split())
    assert ours.number("context") == alone.number("context")
    assert_same_bits(ours, alone)


def test_the_memory_breakdown_is_the_same(both, model):
    alone, ours = both("decode", "-m", model)
    ((name, *sizes),), ((our_name, *our_sizes),) = alone.all("memory"), ours.all("memory")
    assert our_name == name
    assert list(map(int, our_sizes)) == pytest.approx(list(map(int, sizes)), rel=0.01)


@pytest.mark.parametrize("mode", ["auto", "none"])
def test_packed_weights_are_in_memory_once(both, tmp_path, mode):
    large = write_wide(tmp_path / "large.gguf", 256 * FFN_WIDTH)
    alone, ours = both("decode", "-m", large, "--load-mode", mode, "--ubatch-size", 4, "--no-warmup")
    assert (ours.number("peak_kib") - alone.number("peak_kib")) * 1024 < large.stat().st_size / 3
    assert_same_bits(ours, alone)


@pytest.mark.parametrize("mode", ["auto", "mlock", "mmap+mlock"])
def test_the_weights_are_locked_when_asked(cli, builds, with_backend, model, mode):
    size = model.stat().st_size
    if 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] < 2.1 * size:
        pytest.skip("`ulimit -l` is too low to lock the model")
    locked = cli.run("decode", builds["best"], with_backend, "-m", model, "--load-mode", mode).number("locked_kib")
    assert locked == 0 if mode == "auto" else locked * 1024 > 0.98 * size


def test_what_is_left_to_llama_is_said_once_at_the_default_verbosity(both, tmp_path):
    alone, ours = both("decode", "-m", written(rwkv6, tmp_path))
    assert [name.split()[0] for name in ours.left_to_llama] == ["RWKV_WKV6"]
    assert alone.left_to_llama == []


@pytest.mark.parametrize("action", ["free_after_fork", "decode_after_fork"])
def test_a_forked_child_can_use_a_context(both, model, action):
    alone, ours = both(action, "-m", model)
    assert ours.number("child_status") == 0
    assert_same_bits(ours, alone)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_an_encoder_gets_its_thread_count(cli, builds, with_backend, model, threads):
    run = cli.run("encode", builds["best"], with_backend, "-m", model, "-t", threads)
    assert run.number("threads_started") == threads - 1


# Where ggml.c puts a number that may have any value, and the sources that an op may have or lack.
FREE_PARAMETERS = {
    **dict.fromkeys(("NORM", "RMS_NORM", "L2_NORM", "FILL", "SSM_SCAN", "GATED_DELTA_NET"), (0,)),
    **dict.fromkeys(("SCALE", "CLAMP", "SOFT_MAX"), (0, 1)),
    "ROPE": (1, *range(4, 16)),
    "FLASH_ATTN_EXT": (0, 1, 2, 4),
}
OPTIONAL_SOURCES = {"SOFT_MAX": (1, 2), "ROPE": (2,), "FLASH_ATTN_EXT": (4,)}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_nodes_of_another_llama_are_declined(cli, builds, with_backend, tmp_path, name):
    model = written(ARCHITECTURES[name], tmp_path)
    accepted = set(cli.run("alter", builds["x64"], with_backend, "-m", model, "--no-warmup").all("accepted"))
    assert ("MUL_MAT", "unaltered", "0") in accepted
    free_parameters = FREE_PARAMETERS | ({"GLU": (2, 3)} if name == "gpt-oss" else {})
    allowed = {(op, "parameter", str(index)) for op, indices in free_parameters.items() for index in indices}
    allowed |= {(op, "source", str(index)) for op, indices in OPTIONAL_SOURCES.items() for index in indices}
    assert {alteration for alteration in accepted if alteration[1] != "unaltered"} <= allowed
