"""parity_capture.h, compiled as an engine in C or C++ would."""

import os
import subprocess

import numpy as np
import pytest

import parity
from parity.jobs.audit.run import audit_run
from parity.locate import KERNELS
from parity.native.compile import host_compiler
from parity.trace.user_arrays import open_arrays
from tests.audit import engine as numpy_engine

# The arguments are a name, then a call each: type, position, tokens and width. Value i of the sequence is i.
ENGINE = r"""
#include <parity_capture.h>
#include <parity_kernels.h>

int main(int count, char **words) {
    static const uint16_t f16[] = {0, 0x3c00, 0x4000, 0x4200, 0x4400, 0x4500, 0x4600, 0x4700};
    static const uint16_t bf16[] = {0, 0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0, 0x40c0, 0x40e0};
    static const float f32[] = {0, 1, 2, 3, 4, 5, 6, 7};
    for (int i = 2; i < count; i++) {
        int type;
        size_t position, tokens, width;
        if (sscanf(words[i], "%d %zu %zu %zu", &type, &position, &tokens, &width) != 4) return 2;
        const void *x[] = {f32 + position * width, f16 + position * width, bf16 + position * width};
        if (parity_capture(x[type], (parity_capture_type)type, position, tokens, width, "%s-%d#1", words[1], 3))
            return 1;
    }
    return 0;
}
"""
F32, F16, BF16 = range(3)
FLAGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror", f"-I{parity.get_include()}", f"-I{KERNELS}"]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    (folder / "engine.c").write_text(ENGINE)
    subprocess.run([*host_compiler(), "-std=c99", *FLAGS, "engine.c", "-o", "engine"], cwd=folder, check=True)
    return folder / "engine"


@pytest.fixture
def run(engine, tmp_path):
    def run(*calls, name="Qcur", folder="new/mine", **variables):
        command = [engine, name, *(" ".join(map(str, call)) for call in calls)]
        environment = {**os.environ, "PARITY_CAPTURE": folder, **variables}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def saved(tmp_path):
    return {name: load() for name, load in open_arrays(tmp_path / "new/mine").items()}


@pytest.mark.parametrize(("kind", "dtype"), [(F32, np.float32), (F16, np.float16), (BF16, np.float32)])
def test_batches_of_any_size_make_one_array(run, tmp_path, kind, dtype):
    assert run((kind, 0, 2, 2), (kind, 2, 1, 2), (kind, 3, 1, 2)).returncode == 0
    np.testing.assert_array_equal(saved(tmp_path)["Qcur-3#1"], np.arange(8, dtype=dtype).reshape(4, 2), strict=True)


def test_a_new_run_replaces_the_last_and_a_rewound_one_its_tail(run, tmp_path):
    run((F16, 0, 2, 4))
    assert run((F32, 0, 4, 2), (F32, 1, 1, 2)).returncode == 0
    assert saved(tmp_path)["Qcur-3#1"].tolist() == [[0, 1], [2, 3]]


def test_a_label_may_name_its_step(run, tmp_path):
    run((F32, 0, 1, 2), name="1/Qcur")
    assert list(saved(tmp_path)) == ["1/Qcur-3#1"]


def test_without_the_variable_nothing_is_written(run, tmp_path):
    assert run((F32, 0, 1, 2), folder="").returncode == 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "calls",
    [
        [(F32, 1, 1, 2)],
        [(F32, 0, 1, 2), (F32, 2, 1, 2)],
        [(F32, 0, 1, 2), (F32, 1, 1, 4)],
        [(F32, 0, 1, 2), (F16, 1, 1, 2)],
    ],
    ids=["no start", "a gap", "another width", "another type"],
)
def test_rows_that_do_not_continue_the_file_are_refused(run, calls):
    done = run(*calls)
    assert done.returncode == 1
    assert "Qcur-3#1.npy: it lacks earlier tokens" in done.stderr


def test_a_path_that_cannot_be_written_is_named(run, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write file/Qcur-3#1.npy: Not a directory" in run((F32, 0, 1, 2), folder="file").stderr
    assert "too long" in run((F32, 0, 1, 2), name="x" * 300).stderr


def test_another_process_continues_a_file_only_as_the_same_run(run):
    assert [run((F32, position, 1, 2)).returncode for position in (0, 1)] == [0, 1]
    assert [run((F32, position, 1, 2), PARITY_CAPTURE_RUN="a").returncode for position in (0, 1)] == [0, 0]


def test_a_file_that_is_no_array_is_not_replaced(run, tmp_path):
    (tmp_path / "Qcur-3#1.npy").write_text("notes")
    assert run((F32, 0, 1, 2), folder=".").returncode == 1
    assert (tmp_path / "Qcur-3#1.npy").read_text() == "notes"


def test_an_array_that_numpy_saved_is_not_replaced(run, tmp_path):
    golden = np.ones((1, 2), np.float32)
    np.save(tmp_path / "Qcur-3#1.npy", golden)
    assert run((F32, 0, 3, 2), folder=".").returncode == 1
    assert np.array_equal(np.load(tmp_path / "Qcur-3#1.npy"), golden)


# It saves the raw floats of the files that it is given, each under that file's name.
REPLAYING_ENGINE = r"""
#include <parity_capture.h>

int main(int count, char **names) {
    static float x[12 * 1024];
    for (int i = 1; i < count; i++) {
        FILE *file = fopen(names[i], "rb");
        if (!file) abort();
        const size_t width = fread(x, sizeof *x, sizeof x / sizeof *x, file) / 12;
        parity_capture(x, PARITY_CAPTURE_F32, 0, 12, width, "%s", names[i]);
    }
    return 0;
}
"""


def test_an_engine_that_aborts_does_not_pass_on_its_last_runs_arrays(tmp_path, fixture_trace):
    (tmp_path / "engine.c").write_text(REPLAYING_ENGINE)
    subprocess.run([*host_compiler(), *FLAGS, "engine.c", "-o", "engine"], cwd=tmp_path, check=True)
    arrays = numpy_engine.run([token for step in fixture_trace.steps for token in step.tokens])
    names = ["l_out-0", "l_out-1", "logits"]
    for name in names:
        arrays[name].tofile(tmp_path / name)

    def status():
        subprocess.run(["./engine", *names], cwd=tmp_path, env={"PARITY_CAPTURE": "mine"})
        return audit_run(fixture_trace.path, tmp_path / "mine", None).exit_status

    assert [status(), status()] == [0, 0]
    (tmp_path / "l_out-1").unlink()
    assert status() == 2


def test_it_is_also_cpp(engine):
    command = [*host_compiler(), "-x", "c++", "-fsyntax-only"]
    if subprocess.run([*command, os.devnull], capture_output=True).returncode:
        pytest.skip("needs a C++ compiler")
    subprocess.run([*command, "-std=c++11", *FLAGS, engine.with_suffix(".c")], check=True)
