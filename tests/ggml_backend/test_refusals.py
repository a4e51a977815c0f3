import pytest

from parity.errors import ParityError
from parity.jobs.bench.llama_client import LlamaClient, Work
from parity.locate import FIXTURES
from parity.reference.ggml_backend import build_backend
from parity.trace.defaults import tool_defaults
from parity.trace.libllama import locate
from tests.cli import run_parity

MODEL = FIXTURES / "model.gguf"


def test_another_release_is_refused(conda_llama, with_backend, tmp_path):
    files = locate(conda_llama, tool_defaults(conda_llama)[0])
    with pytest.raises(ParityError, match=r"backend API version 2.*make ggml-backend LLAMA_SOURCE=DIR"):
        LlamaClient(files, tmp_path).run(Work(MODEL, 1, 1), files, 1, with_backend)


def test_an_unknown_isa_is_refused(pinned_llama, with_backend, tmp_path):
    files = locate(pinned_llama)
    with pytest.raises(ParityError, match="PARITY_KERNELS_ISA"):
        LlamaClient(files, tmp_path).run(Work(MODEL, 1, 1), files, 1, {**with_backend, "PARITY_KERNELS_ISA": "sse9"})


def test_a_folder_that_is_no_source_tree(tmp_path):
    with pytest.raises(ParityError, match="is not a source tree of llama"):
        build_backend(tmp_path, tmp_path / "build")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-k", "q8_0"], "for kernels, not for a model"), (["--steps", "0"], "--steps must be from 1 to 1024")],
)
def test_the_benchmark_refuses(arguments, message):
    done = run_parity("bench", MODEL, *arguments)
    assert done.status == 2
    assert message in done.err
