import random
from contextlib import ExitStack
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from parity.native import line_table
from parity.native.line_coverage import LineCoverage, UnrunLines
from parity.native.process import Crash, Worker
from parity.native.targets import HOST_ARCH, Runtime, Unavailable, emulated

SOURCE = Path(__file__).with_name("branches.c")
LARGE = 2_000_000
only_x86 = pytest.mark.skipif(HOST_ARCH != "x86_64", reason="needs x86-64")


def marked(*labels):
    endings = tuple(f"/* {label} */" for label in labels)
    return {number for number, line in enumerate(SOURCE.read_text().splitlines(), 1) if line.endswith(endings)}


def unrun(coverage):
    return {number for entry in coverage.never_ran() for lines in entry.lines for number in lines}


@pytest.fixture(scope="module")
def library(build_library):
    return build_library(SOURCE, "-g", "-O2", "-pthread")


@pytest.fixture
def load():
    """Loads a library into a new worker and watches it. Gives a function that calls a symbol."""
    with ExitStack() as stack:

        def load(path, coverage, runtime=Runtime(), before=lambda worker: None):  # noqa: B008
            worker = stack.enter_context(Worker(runtime))
            handle = worker.open(path)
            before(worker)
            if coverage:
                coverage.watch(worker, handle)
            return lambda name, *arguments: worker.call(worker.symbol(name, handle), *arguments)

        yield load


def check_dispatch(coverage, call):
    assert coverage.never_ran() == ()
    assert call("dispatch", 5) == 6
    assert {(entry.file, entry.function) for entry in coverage.never_ran()} == {(str(SOURCE), "dispatch")}
    # These have instructions or rows with some compilers only: the inlined call, its heading, and closing braces.
    possible = marked("call") | {number + step for number in marked("inlined") for step in (-1, 1)}
    possible |= {number + 1 for number in marked("call", "cold")} - marked("cold")
    assert unrun(coverage) - possible == marked("large", "cold", "inlined")
    assert call("dispatch", LARGE) == LARGE + 1
    assert unrun(coverage) - possible == marked("cold")
    assert call("dispatch", -1) == 0
    assert coverage.never_ran() == ()


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    "flags",
    [
        *(f"-O{level} -gdwarf-{version}" for level in range(4) for version in (4, 5)),
        "-O2 -g -gz",
        "-O2 -g -ffunction-sections",
    ],
)
def test_a_branch_is_listed_until_a_call_takes_it(build_library, load, compiler, flags):
    path = build_library(SOURCE, *flags.split(), "-pthread", compiler=compiler)
    coverage = LineCoverage.of(path)
    check_dispatch(coverage, load(path, coverage))


def test_start_forgets_other_kernels(library, load):
    coverage = LineCoverage.of(library)
    call = load(library, coverage)
    call("dispatch", LARGE)
    call("other", 7)
    coverage.start()
    call("other", 1)
    [seven] = marked("seven")
    assert coverage.never_ran() == (UnrunLines(str(SOURCE), "other", (range(seven, seven + 1),)),)
    coverage.start()
    check_dispatch(coverage, call)


def test_hits_survive_a_crash(library, load):
    coverage = LineCoverage.of(library)
    call = load(library, coverage)
    call("dispatch", LARGE)
    with pytest.raises(Crash, match="SIGABRT"):
        call("crash", 1)
    assert not unrun(coverage) & marked("large", "before the crash")
    assert unrun(coverage) >= marked("cold")
    call = load(library, coverage)
    call("dispatch", -1)
    assert not unrun(coverage) & marked("large", "before the crash", "cold")
    coverage.start()
    check_dispatch(coverage, call)


def check_same_end(path, load, how, **options):
    watching = LineCoverage.of(path)
    assert watching
    kinds = []
    for coverage in None, watching:
        call = load(path, coverage, **options)
        with pytest.raises(Crash) as crash:
            call("crash", how)
        kinds.append(crash.value.kind)
    assert kinds[0] == kinds[1]


@pytest.mark.parametrize("how", [2, 3, 4, 5], ids=["builtin_trap", "raise", "breakpoint", "write_to_a_constant"])
def test_a_kernel_ends_as_it_would_unwatched(build_library, load, how):
    check_same_end(build_library(SOURCE, "-g", "-pthread", "-Wl,-z,noseparate-code"), load, how)


def test_threads_meet_at_a_breakpoint(library, load):
    coverage = LineCoverage.of(library)
    call = load(library, coverage)
    for _ in range(100):
        coverage.start()
        assert call("threads") == 8 * (LARGE + 1)
        assert not unrun(coverage) & marked("large", "cold")


@only_x86
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_intrinsics_show_as_the_line_that_uses_them(build_library, load, compiler):
    path = build_library(SOURCE, "-g", "-O2", "-pthread", compiler=compiler)
    coverage = LineCoverage.of(path)
    load(path, coverage)("intrinsics", 0)
    assert [entry.file for entry in coverage.never_ran()] == [str(SOURCE)]
    assert unrun(coverage) == marked("simd")


@only_x86
def test_aarch64(build_library, load):
    """QEMU is not watched in use, but it carries out the same breakpoints."""
    try:
        options = {"runtime": emulated("aarch64")}
    except Unavailable as why:
        pytest.skip(str(why))
    path = build_library(SOURCE, "-g", "-O2", "-pthread", compiler="aarch64-linux-gnu-gcc")
    coverage = LineCoverage.of(path)
    load(path, coverage, **options)("dispatch", 5)
    assert coverage.never_ran() is None
    options["before"] = lambda worker: setattr(worker, "runtime", Runtime("aarch64"))
    call = load(path, coverage, **options)
    coverage.start()
    check_dispatch(coverage, call)
    for how in 2, 3, 4, 5:
        check_same_end(path, load, how, **options)


DATA_AMONG_CODE = r"""
extern const int table __attribute__((visibility("hidden")));
long read_table(void) {
    __asm__ volatile(JUMP " 1f");
    __asm__ volatile(".type table, %object; table: .long 0x12345678; .size table, 4; 1:");
    return table;
}
"""


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_data_among_code_is_not_patched(build_library, load, compiler):
    jump = "jmp" if HOST_ARCH == "x86_64" else "b"
    path = build_library(DATA_AMONG_CODE, "-g", f'-DJUMP="{jump}"', compiler=compiler)
    coverage = LineCoverage.of(path)
    assert coverage
    assert load(path, coverage)("read_table") == 0x12345678


def test_rows_of_a_dropped_function_are_not_used(build_library, load):
    """They start at address 0, and this many reach into the code that was kept."""
    dropped = '__attribute__((visibility("hidden"))) void dropped(void) {\n' + "sink += 3;\n" * 1000 + "}\n"
    flags = "-g", "-O2", "-pthread", "-ffunction-sections", "-Wl,--gc-sections"
    path = build_library(f'#include "{SOURCE}"\n{dropped}', *flags)
    coverage = LineCoverage.of(path)
    check_dispatch(coverage, load(path, coverage))


REFUSE_WRITABLE_CODE = """
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
long refuse(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_mprotect, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JSET, PROT_EXEC, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){6, rules});
}
"""


def test_nothing_is_reported_if_mprotect_is_refused(build_library, library, load):
    def harden(worker):
        if worker.call(worker.symbol("refuse", worker.open(build_library(REFUSE_WRITABLE_CODE)))):
            pytest.skip("needs seccomp")

    coverage = LineCoverage.of(library)
    load(library, coverage)("dispatch", 5)
    call = load(library, coverage, before=harden)
    for _ in range(2):
        assert call("dispatch", LARGE) == LARGE + 1
        assert coverage.never_ran() is None
        coverage.start()


def test_a_library_rebuilt_since_it_was_read_is_left_alone(build_library, library, load):
    coverage = LineCoverage.of(library)
    assert load(build_library(SOURCE, "-g", "-O0", "-pthread"), coverage)("dispatch", 5) == 6
    assert coverage.never_ran() is None


def test_libraries_that_cannot_be_watched(build_library, library, monkeypatch, tmp_path):
    blocks_signals = "#include <signal.h>\nvoid block(sigset_t *all) { pthread_sigmask(SIG_BLOCK, all, 0); }"
    assert LineCoverage.of(build_library(blocks_signals, "-g")) is None
    assert LineCoverage.of(build_library(SOURCE, "-g0", "-pthread")) is None
    assert LineCoverage.of(SOURCE) is None
    assert LineCoverage.of(tmp_path / "absent.so") is None
    monkeypatch.setattr(line_table, "MOST_LINE_TABLE_BYTES", 100)
    assert LineCoverage.of(library) is None


def section_span(path, name):
    with path.open("rb") as file:
        section = ELFFile(file).get_section_by_name(name)
        return range(section["sh_offset"], section["sh_offset"] + section["sh_size"])


@pytest.mark.parametrize("name", [".debug_line", ".debug_info", ".debug_abbrev"])
def test_ruined_debug_info_gives_none(library, tmp_path, name):
    content, span = bytearray(library.read_bytes()), section_span(library, name)
    content[span.start : span.stop] = random.Random(1).randbytes(len(span))
    (tmp_path / "ruined.so").write_bytes(content)
    assert LineCoverage.of(tmp_path / "ruined.so") is None


def test_a_damaged_line_table_does_not_change_results(library, load, tmp_path):
    assert LineCoverage.of(library)
    for seed in range(20):
        content, chance = bytearray(library.read_bytes()), random.Random(seed)
        content[chance.choice(section_span(library, ".debug_line"))] ^= 1 << chance.randrange(8)
        (path := tmp_path / f"{seed}.so").write_bytes(content)
        if coverage := LineCoverage.of(path):
            assert load(path, coverage)("threads") == 8 * (LARGE + 1)
