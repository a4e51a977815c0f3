"""llama.cpp as packages install it. The real libraries are conda-forge's, in the folders that Debian has."""

import os
import shutil

import pytest

import parity
from parity.errors import ParityError
from parity.locate import FIXTURES
from parity.native.compile import calls_bindings
from parity.native.targets import HOST_ARCH
from parity.reference import installed
from parity.reference.llama import find_llama
from parity.reference.oracle import embedded_dump
from parity.reference.pin import PINNED_COMMIT, recorded_commit, reference_folder, short_commit
from parity.trace.libllama import locate
from parity.trace.record import record_trace
from tests.cli import run_parity

LIBRARIES = f"lib/{HOST_ARCH}-linux-gnu"
BACKENDS = f"{LIBRARIES}/ggml/backends0"


@pytest.fixture
def usr(conda_llama, tmp_path):
    prefix = tmp_path / "usr"
    for folder in (BACKENDS, "include", "local/lib"):
        (prefix / folder).mkdir(parents=True)
    for library in conda_llama.glob("lib/*.so.*"):  # as without the -dev packages, which add the names that end in .so
        if not library.name.startswith("libggml-cpu"):
            (prefix / LIBRARIES / library.name).symlink_to(library)
    (prefix / BACKENDS / "libggml-cpu-x64.so").symlink_to(conda_llama / "lib/libggml-cpu.so")
    (prefix / "local/lib/libggml-cpu-another.so").touch()
    for header in (*conda_llama.glob("include/gg*.h"), conda_llama / "include/llama.h"):
        shutil.copy(header, prefix / "include")
    return prefix


@pytest.mark.parametrize("named", ["", "lib", LIBRARIES, BACKENDS])
def test_any_of_debians_folders_leads_to_all_of_it(usr, named):
    files = locate(usr / named)
    assert list(find_llama(usr / named).builds) == ["x64"]
    assert (files.cpu.parent, files.base.parent, files.llama.parent) == (usr / BACKENDS, *[usr / LIBRARIES] * 2)
    assert files.headers == (usr / "include/llama.h", usr / "include/ggml.h")


def test_debians_backend_is_a_library_to_check(usr):
    report = parity.check(lib=usr / BACKENDS / "libggml-cpu-x64.so", select="dequantize_row_q4_0 and blocks-1")
    assert [result.verdict for result in report.results] == ["exact"]


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path / "tools"))
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    monkeypatch.setattr(installed.sys, "prefix", str(tmp_path))
    monkeypatch.setattr(installed, "SYSTEM_PREFIXES", (tmp_path / "usr",))


def test_with_none_installed_the_message_says_how_to_get_one(bare_machine):
    with pytest.raises(ParityError, match=r"No llama\.cpp was found.*apt install libllama-dev.*conda-forge"):
        installed.installed_llama()


def test_the_order_of_the_search(bare_machine, usr, conda_llama, tmp_path, monkeypatch):
    assert installed.installed_llama() == usr
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/llama-cli").symlink_to(conda_llama / "bin/llama-cli")
    assert installed.installed_llama() == conda_llama.resolve()
    monkeypatch.setenv("CONDA_PREFIX", str(usr))
    assert installed.installed_llama() == usr
    reference_folder().mkdir(parents=True)  # a build that failed leaves this much
    assert installed.installed_llama() == usr
    (reference_folder() / "x86").symlink_to(usr / LIBRARIES)
    (reference_folder() / "x86/libggml-cpu.so").symlink_to(conda_llama / "lib/libggml-cpu.so")
    assert installed.installed_llama() == reference_folder()
    assert installed.installed_llama(locate) == usr  # the other has no headers


def test_one_that_cannot_trace_is_named_with_the_package_that_it_lacks(bare_machine, usr):
    (usr / "include/llama.h").unlink()
    with pytest.raises(ParityError, match=r"passed over .*usr: .*libllama-dev"):
        installed.installed_llama(locate)


def test_a_trace_needs_no_option_and_says_which_it_took(usr, tmp_path):
    environment = {**os.environ, "CONDA_PREFIX": str(usr), "PARITY_CACHE": str(tmp_path / "cache")}
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/runners").symlink_to(calls_bindings().parent)
    options = "--tokens", "1,2", "--steps", "0", "-o", tmp_path / "trace.gguf"
    run = run_parity("trace", FIXTURES / "model.gguf", *options, env=environment)
    assert (run.status, f"using the llama.cpp in {usr};" in run.err) == (0, True)


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ("LLAMA_FLASH_ATTN_TYPE_ENABLED", "too old; the oldest release of llama.cpp served is b6402"),
        ("llama_model_get_vocab", "lacks a part of the API.*llama_model_get_vocab.*b6402"),
        ("use_extra_bufts", "lacks a part of the API.*use_extra_bufts.*b6402"),
    ],
)
def test_a_release_with_another_api_is_refused(usr, tmp_path, dropped, message):
    header = usr / "include/llama.h"
    header.write_text(header.read_text().replace(dropped, "something_else"))
    with pytest.raises(ParityError, match=message):
        record_trace(FIXTURES / "model.gguf", usr, [1], tmp_path / "trace.gguf")


@pytest.mark.parametrize(
    ("commit", "built_in", "shown"),
    [
        (PINNED_COMMIT, "/tmp/pip-install-x/llama-cpp-python_1/vendor/llama.cpp", PINNED_COMMIT[:7]),
        (PINNED_COMMIT, "/home/me/llama.cpp", f"{PINNED_COMMIT}+local"),
        ("3c585b3-dirty", "/home/me/llama.cpp", "3c585b3-dirty"),
        ("3c585b3", "/home/me/llama.cpp", "3c585b3"),
    ],
)
def test_an_edited_tree_stays_dirty(tmp_path, commit, built_in, shown):
    (tmp_path / "library").write_text(f"\0{built_in}/ggml/src/ggml.c\0")
    assert short_commit(recorded_commit(commit, tmp_path / "library")) == shown


def test_the_dumps_are_of_the_pinned_commit():
    assert {it.commit for it in embedded_dump().fingerprints.values()} == {PINNED_COMMIT}
