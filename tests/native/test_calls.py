"""How a worker makes calls, on each architecture and with each compiler."""

import os
import resource
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from parity.errors import ParityError
from parity.native import process
from parity.native.misconduct import CALLEE_SAVED
from parity.native.process import Crash, Worker
from parity.native.targets import HOST_ARCH, Runtime, Unavailable, emulated, trapping

SOURCE = Path(__file__).with_name("watched.c")
OTHER_ARCH = "aarch64" if HOST_ARCH == "x86_64" else "x86_64"
SETUPS = {
    "native": (Runtime, "cc"),
    "native-clang": (Runtime, "clang"),
    "asan": (Runtime, "gcc"),
    "trapping": (trapping, "cc"),
    "qemu-host": (lambda: emulated(HOST_ARCH), "cc"),
    "qemu": (lambda: emulated(OTHER_ARCH), f"{OTHER_ARCH}-linux-gnu-gcc"),
    "qemu-clang": (lambda: emulated(OTHER_ARCH), f"clang --target={OTHER_ARCH}-linux-gnu"),
}


class Loaded:
    def __init__(self, runtime, library):
        self.worker = Worker(runtime)
        self._handle = self.worker.open(library)

    def __call__(self, name, signature="q", *arguments, **options):
        address = self.worker.symbol(name, self._handle) or self.worker.symbol(name)
        return self.worker.call_many(address, signature, arguments, **options)


@pytest.fixture(scope="module", params=SETUPS)
def load(request, build_library):
    """Starts a worker whose own library is built by the setup's compiler too."""
    make_runtime, compiler = SETUPS[request.param]
    try:
        runtime = make_runtime()
    except Unavailable as why:
        pytest.skip(str(why))
    flags = ["-fsanitize=address"] if request.param == "asan" else []
    library = build_library(SOURCE, "-O2", "-pthread", *flags, compiler=compiler)
    strict = ["-std=c11", "-O2", "-pthread", "-Wall", "-Wextra", "-Werror"]
    calls = build_library(*process.CALLS_SOURCES, *strict, compiler=compiler)

    def start():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(process, "helper_library", lambda *_, arch: calls)
            if flags:
                asan = subprocess.check_output([compiler, "-print-file-name=libasan.so"], text=True).strip()
                patch.setenv("LD_PRELOAD", asan)
                patch.setenv("ASAN_OPTIONS", "detect_leaks=0:handle_segv=0")
            return Loaded(runtime, library)

    return start


@pytest.fixture(scope="module")
def call(load):
    loaded = load()
    with loaded.worker:
        yield loaded


def test_arguments_broadcast(call):
    a, b = np.arange(2).reshape(2, 1, 1, 1), np.arange(12, dtype=np.uint8).reshape(4, 3).T[:, :, None]
    c, d = np.broadcast_to(np.arange(4)[:, None], (4, 5)), np.arange(10)[::-2]
    for arguments in [(a, b, c, d), (1, 2, c, d), (1, 2, 3, d), (np.array(1), 2, 3, 4), (1, 2, 3, 4), (a, 2, 3, d[:0])]:
        expected = sum(np.int64(it) * scale for it, scale in zip(arguments, (1000, 100, 10, 1), strict=True))
        np.testing.assert_array_equal(call("digits", "qqqqq", *arguments), expected, strict=True)


def test_results_outlive_the_next_call(call):
    first = call("labs", "qq", np.arange(3))
    call("labs", "qq", np.arange(3) + 5)
    assert first.tolist() == [0, 1, 2]


def test_every_kind_of_argument(call):
    assert call("mixed", "fifqd", -3, np.float32([0.5, 1.5]), 4, 0.25).tolist() == [-0.75, 3.25]
    assert call("digits", "iqqqq", 0, 0, 0, 2**32 - 1) == -1
    assert call("pick_integer", "q" * 25, np.arange(24), *range(-1, -24, -1)).tolist() == list(range(0, -24, -1))
    assert call("pick_real", "di" + "d" * 8, np.arange(8), *range(8)).tolist() == list(range(8))
    assert call("from_struct", "qs", call.worker.put("struct", np.int64([1, 2, 3]))) == 123
    text = call.worker.region("printed", 16).address
    call("sprintf", "iqqd", text, call.worker.put_text("%g"), 2.5)
    assert call.worker.read_text(text) == "2.5"


def test_each_callee_saved_register_is_watched(call):
    for name in CALLEE_SAVED[call.worker.runtime.arch]:
        call(f"spoil_{name}", repeats=2)
        assert call.worker.broken_convention == f"changed the callee-saved register {name}"
    call("swap_two")
    assert call.worker.broken_convention.endswith(("registers r12, r13", "registers x21, x22"))


@pytest.mark.parametrize("threads", [1, 3])
def test_one_bad_call_among_many_is_found(call, threads):
    assert call("spoil_if_one", "qq", np.arange(3), threads=threads).tolist() == [0, 1, 2]
    assert call.worker.broken_convention.endswith(("rbx", "x19"))
    call("round_up_if", "qi", np.array([0, 1, 0]), threads=threads)
    assert (call.worker.float_mode, call.worker.broken_convention) == ("another rounding direction", None)


def test_x86_state_is_watched_and_mended(call):
    if call.worker.runtime.arch != "x86_64":
        pytest.skip("only x86-64 has such state")
    for name, deed in {
        "leave_mmx": "left MMX state on (no emms)",
        "leave_x87": "left values on the x87 stack",
        "leave_direction": "left the direction flag set",
        "leave_all": "changed the callee-saved register rbx and left values on the x87 stack "
        "and left the direction flag set",
    }.items():
        call(name, repeats=20)
        assert call.worker.broken_convention == deed
        assert call("long_square", "dd", 3.0) == 9
        assert call.worker.broken_convention is None


def test_what_the_abi_allows_is_no_alarm(call):
    call("spoil_only_scratch")
    assert call.worker.broken_convention is None
    call("malloc", "qq", np.arange(1, 4))
    assert call.worker.broken_convention is None


def test_the_first_axis_is_dealt_to_threads(call):
    ids = call("thread_id", "qq", np.zeros((5, 3)), threads=5)
    assert (ids == ids[:, :1]).all()
    assert len(set(ids[:, 0])) == 5
    assert call("use_stack", "iq", np.full(2, 15 << 19), threads=2).all()
    assert call.worker.threads_alive() == 1


@pytest.mark.parametrize("threads", [1, 2])
def test_repeats(call, threads):
    counter = call.worker.put("counter", bytes(8))
    assert call("count", "qq", np.full((2, 3), counter), threads=threads, repeats=7).max() == 42


def test_threads_expose_a_static_buffer(call):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    mismatches, values = call.worker.put("counter", bytes(8)), np.arange(200).reshape(2, 100)
    call("through_static", "qqq", values, mismatches, repeats=10)
    assert call.worker.read(mismatches, 8) == bytes(8)
    call("through_static", "qqq", values, mismatches, threads=2, repeats=100)
    assert call.worker.read(mismatches, 8) != bytes(8)


@pytest.mark.parametrize(("name", "value", "kind"), [("use_stack", 1 << 24, "SIGSEGV"), ("hang_if", 1, "timeout")])
def test_a_thread_can_crash(load, name, value, kind):
    call = load()
    with pytest.raises(Crash) as caught:
        call(name, "qq", np.array([value, 1]), seconds=1, threads=2)
    assert caught.value.kind == kind
    assert call.worker.threads_alive() == 0


def test_a_thread_left_running_is_counted(load):
    call = load()
    with call.worker:
        for _ in range(30):
            call("start_thread", "qq", 0)
            assert call.worker.threads_alive() == 1
        call("start_thread", "qq", 1)
        assert call.worker.threads_alive() == 2


def test_threads_that_cannot_start_are_an_error():
    with Worker(Runtime()) as worker:
        labs = worker.symbol("labs")
        worker.call(worker.symbol("setrlimit"), resource.RLIMIT_AS, worker.put("limits", np.full(2, 1 << 29)))
        with pytest.raises(ParityError, match="could not start its threads"):
            worker.call_many(labs, "qq", [np.arange(200)], threads=200)
        assert worker.call(labs, -2) == 2


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ([np.arange(3)], {"threads": 2}),
        ([1], {"threads": 2}),
        ([1], {"repeats": 0}),
        ([np.zeros([1] * 5)], {}),
        ([0] * 25, {}),
    ],
)
def test_a_bad_request_is_refused(arguments, options):
    with Worker(Runtime()) as worker, pytest.raises(ValueError, match=r"Cannot deal|at most"):
        worker.call_many(0, "q" + "q" * len(arguments), arguments, **options)


def shared_bytes(worker):
    return os.fstat(worker._shared.fileno()).st_blocks * 512


def test_a_million_calls_take_memory_only_for_their_results(call):
    rows, allowance = np.arange(1000), 9_000_000
    before = shared_bytes(call.worker)
    tracemalloc.start()
    try:
        results = call("digits", "qqqqq", rows[:, None], 0, 0, np.broadcast_to(rows, (1000, 1000)))
        assert tracemalloc.get_traced_memory()[1] < allowance
    finally:
        tracemalloc.stop()
    assert shared_bytes(call.worker) - before < allowance
    assert (results.ravel() == np.arange(1_000_000)).all()


def test_regions_give_their_memory_back(call):
    worker, touched = call.worker, 1 << 24
    before = shared_bytes(worker)
    worker.region("large", touched).memory[:touched] = 1
    assert shared_bytes(worker) >= before + touched
    region = worker.region("large", 3 << 30)
    assert shared_bytes(worker) < before + touched // 2
    call("memset", "qqqq", region.address + (3 << 30) - touched, 7, touched)
    assert region.memory[(3 << 30) - 1] == 7
    worker.release("large")
    worker.release("large")
    assert shared_bytes(worker) < before + touched // 2
    assert call("msync", "iqqq", region.address, 4096, 0) == -1, "the worker still maps it"
    assert not worker.region("large", touched).memory[:4096].any()
