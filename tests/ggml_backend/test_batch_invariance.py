"""With PARITY_BATCH_INVARIANT=1, a token has the logits that x64 gives it when its whole sequence is one batch."""

from functools import cache
from itertools import pairwise
from random import Random
from unittest.mock import patch

import pytest

from parity.inputs.tiny_models.writer import ModelWriter
from parity.jobs.bench.llama_client import INVARIANT_VARIABLE
from tests.ggml_backend.script_client import Script, ScriptClient
from tests.trace.architectures import ARCHITECTURES, rwkv6

LENGTHS = (330, 150, 100)  # of the texts. The first is longer than a short sliding-window cache
FAILED = -3  # llama_decode's status for a graph that a backend did not compute


def in_pieces(**settings):
    """Pieces on both sides of llama.cpp's 64 tokens, and single tokens across the end of a tile of keys."""
    script, cuts = Script(batch=70, full_swa=0, **settings), (0, 1, 30, 125, 126, 127, 128, 129, 130, 327, 328, 330)
    for begin, end in pairwise(cuts):
        script.decode((0, 0, range(begin, end)))
    return script


def as_a_server(**settings):
    """Requests come and go, so that in a unified cache a sequence's later tokens lie ahead of its earlier ones."""
    script = Script(sequences=3, tokens=1536, batch=48, full_swa=0, **settings)
    script.decode((2, 2, range(90)), (0, 0, range(37)))
    script.decode((0, 0, range(37, 80)), (1, 1, range(5)), (2, 2, [90]))
    for step in range(3):
        script.decode((0, 0, [80 + step]), (1, 1, [5 + step]), (2, 2, [91 + step]))
    script.do("remove", 2, 0)
    script.decode(*(piece for step in range(9) for piece in ((1, 1, [8 + step]), (0, 0, [83 + step]))))
    script.decode((0, 0, range(92, 300)), (1, 1, range(17, 70)))
    # A cached prompt comes back in another sequence, after other work. Then a third starts from a copy of it.
    script.do("save", 0).do("remove", 0, 0).decode((1, 1, range(70, 140))).do("restore", 2)
    script.decode((1, 1, [140]), (2, 0, range(300, 310))).do("copy", 2, 0)
    return script.decode((0, 0, range(310, 330)), (1, 1, [141]), (2, 0, [310]))


@pytest.fixture(scope="module")
def client(builds, tmp_path_factory):
    return ScriptClient(builds["x64"], tmp_path_factory.mktemp("client"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its matrices are F16. A quantized one rounds its activations, which hides most changes in their last bits."""

    def in_f16(self, *name_and_shape, kind=None, bias=False, add=ModelWriter.matrix):
        add(self, *name_and_shape, kind="F16", bias=bias)

    @cache
    def written(name):
        path = tmp_path_factory.mktemp("model") / "model.gguf"
        if name == "rwkv6":
            rwkv6(path)
        else:
            with patch.object(ModelWriter, "matrix", in_f16):
                ARCHITECTURES[name](path)
        return path

    return written


@pytest.fixture(scope="module")
def wanted(client, model, builds):
    return cache(lambda name, cache="F16": client.whole_texts(model(name), LENGTHS, builds["x64"], cache=cache))


@pytest.fixture
def run(client, model, builds, with_backend):
    def run(name, script, value="1"):
        return client.run(model(name), script, builds["best"], {**with_backend, INVARIANT_VARIABLE: value})

    return run


def assert_invariant(got, reference):
    assert (set(got.statuses), got.messages, got.unlike(reference)) == ({0}, [], [])
    assert got.logits[-1][1].std() > 0.1


# Plain attention, sliding windows, windows with sinks, latent attention, and two kinds of recurrent state.
@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt-oss", "deepseek2", "qwen35", "mamba2"])
def test_any_batch_gives_the_logits_of_the_whole_sequence(run, wanted, name):
    for script in (in_pieces(), as_a_server(unified=0, threads=2), as_a_server(unified=1)):
        assert_invariant(run(name, script), wanted(name))


@pytest.mark.parametrize("cache", ["F32", "Q8_0"])
def test_other_cache_types(run, wanted, cache):
    assert_invariant(run("llama", as_a_server(unified=1, cache=cache)), wanted("llama", cache))


def test_a_cached_prompt_is_cut_back_and_goes_on(run, wanted):
    script = Script(threads=3).decode((0, 0, range(200))).do("remove", 0, 70).decode((0, 0, range(70, 75)))
    assert_invariant(run("llama", script.do("remove", 0, 0).decode((0, 1, range(9)))), wanted("llama"))


@pytest.mark.parametrize("value", ["0", ""])
def test_without_it_the_logits_are_those_of_x64_in_the_same_pieces(run, wanted, client, model, builds, value):
    got = run("llama", in_pieces(), value)
    assert got.unlike(client.run(model("llama"), in_pieces(), builds["x64"], {})) == []
    assert got.unlike(wanted("llama")) != []


def after_a_shift():
    return Script().decode((0, 0, range(9))).do("shift", 0, 3).decode((0, 0, [12]))


def from_another_context():
    script = Script().decode((0, 0, range(9))).do("save", 0)
    script.context()
    return script.do("restore", 0).decode((0, 0, [9]))


@pytest.mark.parametrize("script", [after_a_shift(), from_another_context()], ids=["shift", "foreign state"])
def test_keys_of_unknown_position_are_refused_until_they_are_removed(run, wanted, script):
    got = run("llama", script.do("remove", 0, 0).decode((0, 1, range(9))))
    assert (got.statuses, len(got.messages), got.unlike(wanted("llama"))) == ([0, FAILED, 0], 1, [])


def test_keys_that_llama_cpp_drops_while_it_plans_a_batch_give_no_wrong_logits(run, wanted):
    """Later micro-batches of one sequence take cells of another, which then loses its older keys too early."""
    statuses = []
    for seed in range(4):
        script, random = Script(sequences=3, tokens=1536, batch=16, unified=1, full_swa=0), Random(seed)
        cuts = [[0, *sorted(random.sample(range(1, 330), 5)), 330] for _ in range(3)]
        for step in range(6):
            script.decode(*((sequence, 0, range(*cuts[sequence][step : step + 2])) for sequence in range(3)))
        got = run("gemma3", script)
        assert got.unlike(wanted("gemma3")) == []
        statuses += got.statuses
    assert FAILED in statuses


@pytest.mark.parametrize("position", [5, 64, 74, 76, 78])
def test_a_sequence_that_is_cut_back_beyond_its_window_is_refused(run, wanted, position):
    """The cache of 256 cells then holds the positions from 74 on."""
    script = Script(batch=64, full_swa=0).decode((0, 0, range(330))).do("remove", 0, position)
    got = run("gemma3", script.decode((0, 0, [position])).do("remove", 0, 0).decode((0, 1, range(9))))
    assert (got.statuses, len(got.messages), got.unlike(wanted("gemma3"))) == ([0, FAILED, 0], 1, [])


@pytest.mark.parametrize(("name", "flash", "named"), [("llama", 0, "SOFT_MAX"), ("rwkv6", 1, "RWKV_WKV6")])
def test_a_node_that_cannot_be_invariant_is_refused(run, name, flash, named):
    got = run(name, Script(flash=flash).decode((0, 0, range(9))))
    assert (got.statuses, [named in message for message in got.messages]) == ([FAILED], [True])


def test_another_value_is_refused(run):
    with pytest.raises(AssertionError, match="did not load our backend"):
        run("llama", Script(), "yes")
