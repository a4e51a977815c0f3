"""Holds the model to NumPy, and NumPy to the CPU for every instruction that the CPU has.

Such a CPU never traps, so each vector case runs twice: as it is, and after an int3 that hands it to the model.
"""

import functools
import itertools
import platform
import signal
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import parity.native

CPU = Path("/proc/cpuinfo").read_text().split() if platform.system() == "Linux" else []
pytestmark = pytest.mark.skipif("avx512bw" not in CPU, reason="needs x86-64 Linux with AVX-512 BW")
MODEL = Path(parity.native.__file__).with_name("instruction_model.c")
STATE = np.dtype([("zmm", "u1", (32, 64)), ("k", "u8", 8), ("memory", "u1", 4096)])
LETTER = {16: "x", 32: "y", 64: "z"}
WIDTH = {"b": 1, "w": 2, "d": 4, "q": 8}
TO_MODEL = "int3;"
NOT_MODELLED = 174


def labelled(flag, *names):
    return [pytest.param(name, id=f"{name}-{'native' if flag in CPU else 'modelled'}") for name in names]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs each case, which finds the memory page in rax. Returns their states, or stderr if it must die."""
    folder = tmp_path_factory.mktemp("model")
    cc = ["cc", "-std=c11", "-O2", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([*cc, "-shared", "-fPIC", MODEL, "-o", "model.so"], cwd=folder, check=True)
    subprocess.run([*cc, "-c", Path(__file__).with_name("instruction_runner.c")], cwd=folder, check=True)

    def run(state, *cases, dies_of=0, status=0):
        lines = [f"case{number}: {case}; ret" for number, case in enumerate(cases)]
        lines += [".data; .globl cases; cases:", *(f".quad case{number}" for number in range(len(cases)))]
        (folder / "cases.s").write_text("\n".join([*lines, ".quad 0", '.section .note.GNU-stack,""', ""]))
        subprocess.run(["cc", "-pthread", "instruction_runner.o", "cases.s"], cwd=folder, check=True)
        done = subprocess.run(
            [folder / "a.out"],
            input=state.tobytes(),
            env={"LD_PRELOAD": str(folder / "model.so")},
            capture_output=True,
            timeout=60,
        )
        assert done.returncode == (status or -dies_of), done.stderr
        if done.returncode:
            return done.stderr.decode()
        assert done.stderr == b""
        return np.frombuffer(done.stdout, STATE)

    return run


@pytest.fixture
def state():
    return np.random.default_rng(1).integers(0, 256, STATE.itemsize, dtype="u1").view(STATE).reshape(())


def integer_dot(old, first, second, saturate=False):
    products = (first.astype("i8") * second).reshape(old.size // 4, -1)
    sums = old.view("i4") + products.sum(axis=1)
    return (sums.clip(-(2**31), 2**31 - 1) if saturate else sums).astype("u4")


def multishift(old, first, second):
    bits = np.unpackbits(second, bitorder="little").reshape(-1, 64)
    picked = bits[np.arange(first.size)[:, None] // 8, (first[:, None] + np.arange(8)) % 64]
    return np.packbits(picked, bitorder="little")


def bf16_dot(old, first, second):
    a, b = ((source.view("u2").astype("u4") << 16).view("f4") for source in (first, second))
    return old.view("f4") + a[1::2] * b[1::2] + a[::2] * b[::2]  # products of moderate bf16 are exact


def to_bf16(*sources):
    fraction, exponent = np.frexp(np.concatenate(sources).view("f4"))
    return np.ldexp(np.rint(fraction * 256) / 256, exponent).view("u2")[1::2]


def field_product(a, b):
    product = functools.reduce(np.bitwise_xor, ((a.astype("u2") << bit) * (b >> bit & 1) for bit in range(8)))
    for bit in range(14, 7, -1):
        product ^= (product >> bit & 1) * (0x11B << bit - 8)
    return product.astype("u1")


def field_inverse(a):
    return (field_product(a[:, None], np.arange(256, dtype="u1")) == 1).argmax(axis=1).astype("u1")


def affine(a, matrices):
    rows = matrices.reshape(-1, 8)[:, ::-1].repeat(8, axis=0)
    return np.packbits(np.bitwise_count(rows & a[:, None]) & 1, bitorder="little") ^ IMMEDIATE


def by_lane(width, function):
    """From a function of Python integers, which never overflow."""

    def apply(*operands):
        lanes = zip(*(operand.view(f"u{width}").tolist() for operand in operands), strict=True)
        return np.array([function(*lane) % 256**width for lane in lanes], f"u{width}")

    return apply, width if width >= 4 else 0


def shifts(letter):
    bits = 8 * WIDTH[letter]
    functions = {
        "vpshld": lambda old, a, b: (a << bits | b) << IMMEDIATE % bits >> bits,
        "vpshrd": lambda old, a, b: (b << bits | a) >> IMMEDIATE % bits,
        "vpshldv": lambda old, a, b: (old << bits | a) << b % bits >> bits,
        "vpshrdv": lambda old, a, b: (a << bits | old) >> b % bits,
    }
    return {name + letter: by_lane(WIDTH[letter], function) for name, function in functions.items()}


IMMEDIATE = 0xB5
SHIFTS = shifts("w") | shifts("d") | shifts("q")
GFNI = ["vgf2p8mulb", "vgf2p8affineqb", "vgf2p8affineinvqb"]
VNNI = ["vpdpbusd", "vpdpbusds", "vpdpwssd", "vpdpwssds"]
TAKES_IMMEDIATE = {*GFNI[1:], *(name for name in SHIFTS if name[-2] != "v")}
# name: (result from the bytes of its three operands, bytes in a broadcast element)
VECTOR = {
    "vpdpbusd": (lambda old, a, b: integer_dot(old, a, b.view("i1")), 4),
    "vpdpbusds": (lambda old, a, b: integer_dot(old, a, b.view("i1"), saturate=True), 4),
    "vpdpwssd": (lambda old, a, b: integer_dot(old, a.view("i2"), b.view("i2")), 4),
    "vpdpwssds": (lambda old, a, b: integer_dot(old, a.view("i2"), b.view("i2"), saturate=True), 4),
    "vpermb": (lambda old, a, b: b.take(a, mode="wrap"), 0),
    "vpermi2b": (lambda old, a, b: np.concatenate([a, b]).take(old, mode="wrap"), 0),
    "vpermt2b": (lambda old, a, b: np.concatenate([old, b]).take(a, mode="wrap"), 0),
    "vpmultishiftqb": (multishift, 8),
    "vdpbf16ps": (bf16_dot, 4),
    "vcvtne2ps2bf16": (lambda old, a, b: to_bf16(b, a), 4),
    "vcvtneps2bf16": (lambda old, a, b: to_bf16(b), 4),
    "vgf2p8mulb": (lambda old, a, b: field_product(a, b), 0),
    "vgf2p8affineqb": (lambda old, a, b: affine(a, b), 8),
    "vgf2p8affineinvqb": (lambda old, a, b: affine(field_inverse(a), b), 8),
    "vpmadd52luq": by_lane(8, lambda old, a, b: old + (a % 2**52) * (b % 2**52) % 2**52),
    "vpmadd52huq": by_lane(8, lambda old, a, b: old + (a % 2**52) * (b % 2**52) // 2**52),
    **{f"vpopcnt{letter}": by_lane(width, lambda old, a, b: b.bit_count()) for letter, width in WIDTH.items()},
    **SHIFTS,
}
EVEX_NAMES = [
    *labelled("avx512_vnni", *VNNI),
    *labelled("gfni", *GFNI),
    *labelled("avx512ifma", "vpmadd52luq", "vpmadd52huq"),
    *labelled("avx512_bitalg", "vpopcntb", "vpopcntw"),
    *labelled("avx512_vpopcntdq", "vpopcntd", "vpopcntq"),
    *labelled("avx512_vbmi2", *SHIFTS),
    *labelled("avx512vbmi", "vpermb", "vpermi2b", "vpermt2b", "vpmultishiftqb"),
    *labelled("avx512_bf16", "vdpbf16ps", "vcvtne2ps2bf16", "vcvtneps2bf16"),
]
# (set-up, operand, its offset in the memory page)
ADDRESSES = [
    ("", "(%rax)", 0),
    ("", "128(%rax)", 128),
    ("", "1002(%rax)", 1002),
    ("", "memory+200(%rip)", 200),
    ("lea 512(%rax), %r9", "-64(%r9)", 448),
    ("mov $6, %r10", "64(%rax,%r10,8)", 112),
    ("mov %rax, %r11", "20(,%r11,1)", 20),
    ("mov %rsp, %rcx; neg %rcx; add %rax, %rcx", "32(%rsp,%rcx)", 32),
]


def vector_cases(state, name, size, registers, address=None, broadcast=False, mask="", encoding=""):
    """One instruction's text for the CPU and for the model, each with the state that it should leave."""
    function, element = VECTOR[name]
    old, first, second = (state["zmm"][number, :size] for number in registers)
    operands = [f"%{LETTER[size]}mm{number}" for number in reversed(registers)]
    setup = ""
    if address:
        setup, operands[0], offset = address
        second = np.resize(state["memory"][offset : offset + (element if broadcast else size)], size)
        operands[0] += f"{{1to{size // element}}}" if broadcast else ""
    if name == "vcvtneps2bf16":
        operands[1:] = [f"%{LETTER[max(16, size // 2)]}mm{registers[0]}"]
        name += LETTER[size] if address and size < 64 else ""
    if name.startswith("vpopcnt"):
        del operands[1]
    if name in TAKES_IMMEDIATE:
        operands.insert(0, f"${IMMEDIATE}")
    lanes = function(old, first, second)
    if mask:
        chosen = [int(state["k"][5]) >> lane & 1 for lane in range(lanes.size)]
        lanes = np.where(chosen, lanes, 0 if "z" in mask else old.view(lanes.dtype)[: lanes.size])
    want = state.copy()
    want["zmm"][registers[0]] = list(lanes.tobytes().ljust(64, b"\0"))
    if encoding == "sse":
        want["zmm"][registers[0], 16:] = state["zmm"][registers[0], 16:]
        name, encoding, operands = name[1:], "", operands[:-1]
    text = f"{encoding} {name} {', '.join(operands)}{mask}"
    return [(f"{setup}; {text}", want), (f"{setup}; {TO_MODEL} {text}", want)]


def check(run, state, cases):
    for (text, want), got in zip(cases, run(state, *(text for text, _ in cases)), strict=True):
        for part in STATE.names:
            np.testing.assert_array_equal(got[part], want[part], err_msg=text)


@pytest.mark.parametrize("name", EVEX_NAMES)
def test_evex_forms(run, state, name):
    if "bf16" in name:  # moderate exponents; the special values are worked by hand below
        for part in "zmm", "memory":
            state[part][..., 1::2] = state[part][..., 1::2] & 0x83 | 0x40
    cases = []
    for size, mask in itertools.product(LETTER, ["", "{%k5}", "{%k5}{z}"]):
        for registers in (1, 2, 3), (9, 20, 31), (26, 12, 17), (16, 31, 8), (4, 4, 4):
            cases += vector_cases(state, name, size, registers, mask=mask)
        for address, broadcast in itertools.product(ADDRESSES, {False, bool(VECTOR[name][1])}):
            cases += vector_cases(state, name, size, (19, 7, 0), address, broadcast, mask)
    check(run, state, cases)


@pytest.mark.parametrize("name", [*labelled("avx_vnni", *VNNI), *labelled("gfni", *GFNI)])
def test_vex_forms(run, state, name):
    forms = itertools.product([16, 32], [(1, 2, 3), (15, 8, 12)], [None, *ADDRESSES])
    check(run, state, [case for form in forms for case in vector_cases(state, name, *form, encoding="{vex}")])


@pytest.mark.parametrize("name", labelled("gfni", *GFNI))
def test_sse_forms(run, state, name):
    aligned = [address for address in ADDRESSES if address[2] % 16 == 0] + [("", "memory+208(%rip)", 208)]
    forms = itertools.product([(1, 1, 3), (15, 15, 12)], [None, *aligned])
    check(run, state, [case for form in forms for case in vector_cases(state, name, 16, *form, encoding="sse")])
    for text, _ in vector_cases(state, name, 16, (1, 1, 3), ("", "8(%rax)", 8), encoding="sse"):
        run(state, text, dies_of=signal.SIGSEGV)


@pytest.mark.parametrize("name", labelled("avx512_vnni", *VNNI))
def test_sums_at_the_limits(run, state, name):
    state["zmm"].view("i4")[1] = np.resize([2**31 - 1, -(2**31), 2**31 - 9000, 9000 - 2**31, 0, -1, 1], 16)
    state["zmm"].view("u4")[4] = 0x80008000  # the one pair of products that overflows by itself
    check(run, state, [case for it in [(1, 2, 3), (1, 4, 4)] for case in vector_cases(state, name, 64, it)])


@pytest.mark.parametrize("name", labelled("gfni", "vgf2p8affineinvqb"))
def test_every_inverse(run, state, name):
    state["zmm"][:4] = np.arange(256).reshape(4, 64)
    state["zmm"].view("u8")[4] = 0x0102040810204080  # the identity
    check(run, state, [case for source in range(4) for case in vector_cases(state, name, 64, (5, source, 4))])


@pytest.mark.parametrize("name", labelled("avx512_bf16", "vdpbf16ps"))
def test_bf16_dot_special_values(run, state, name):
    lanes = [  # sum, first pair, second pair, result
        (0x4B800000, 0x3F80_4000, 0x3F80_3F80, 0x4B800001),  # 2^24 + 1 ties down, then + 2
        (0x4B800000, 0x4000_3F80, 0x3F80_3F80, 0x4B800002),  # 2^24 + 2, then + 1 ties up
        (0xFF000000, 0x7F00_0000, 0x4000_0000, 0x7F000000),  # fused: the product alone would overflow
        (0x00000000, 0x0040_0000, 0x7F00_0000, 0x00000000),  # subnormal factor
        (0x00400000, 0x0080_0000, 0x3F80_0000, 0x00800000),  # subnormal sum
        (0x00C00000, 0x8080_0080, 0x3F80_3F80, 0x00800000),  # the first step's subnormal is flushed
        (0x00C00000, 0x0000_8080, 0x0000_3F80, 0x00000000),  # and so is the second's
        (0x00000000, 0x7F80_0000, 0x0000_0000, 0xFFC00000),  # infinity times zero
        (0x7FC50000, 0x7FC3_7FC1, 0x7FC4_7FC2, 0x7FC10000),  # the priority among NaNs
        (0x7FC50000, 0x7FC3_0000, 0x7FC4_7F82, 0x7FC20000),
        (0x7FC50000, 0x7FC3_0000, 0x7FC4_0000, 0x7FC30000),
        (0x7FC50000, 0x0000_0000, 0x7FC4_0000, 0x7FC40000),
    ]
    columns = np.array(lanes, "u4").T
    state["zmm"].view("u4")[:3, : len(lanes)] = columns[:3]
    round_up = "movl $0x5f80, (%rax); ldmxcsr (%rax)"
    [got] = run(state, f"{round_up}; {name} %zmm2, %zmm1, %zmm0; stmxcsr (%rax)")
    assert got["zmm"].view("u4")[0, : len(lanes)].tolist() == columns[3].tolist()
    assert got["memory"].view("u4")[0] == 0x5F80


@pytest.mark.parametrize("name", labelled("avx512_bf16", "vcvtneps2bf16"))
def test_bf16_conversion_special_values(run, state, name):
    rounded = {0x3F808000: 0x3F80, 0x3F818000: 0x3F82, 0x3F808001: 0x3F81, 0x807FFFFF: 0x8000}
    rounded |= {0x7F7FFFFF: 0x7F80, 0xFF800000: 0xFF80, 0x7F800001: 0x7FC0, 0xFFFFFFFF: 0xFFFF}
    state["zmm"].view("u4")[1, :8] = list(rounded)
    [got] = run(state, f"{name} %ymm1, %xmm0")
    assert got["zmm"].view("u2")[0, :8].tolist() == list(rounded.values())


@pytest.mark.parametrize("name", labelled("avx512vbmi", "vpermb"))
def test_registers_in_their_initial_state_read_as_zero_and_take_results(run, state, name):
    state["memory"][:1024] = 0
    state["memory"].view("u4")[6] = 0x1F80  # an XSAVE area that holds just MXCSR
    reset = "mov %rax, %rcx; mov $0xe6, %eax; xor %edx, %edx; xrstor (%rcx)"
    cases = []
    for number, entry in itertools.product([3, 20], ["", TO_MODEL]):
        want = state.copy()
        want["zmm"], want["k"] = 0, 0
        want["zmm"][number] = state["memory"][2048]
        masked = f"{name} 2048(%rcx), %zmm1, %zmm5{{%k1}}"
        cases.append((f"{reset}; {entry} {name} 2048(%rcx), %zmm17, %zmm{number}; {masked}", want))
    check(run, state, cases)


@pytest.mark.parametrize("name", EVEX_NAMES)
def test_guard_page(run, state, name):
    state["zmm"] = state["memory"] = 0
    function, _ = VECTOR[name]
    lanes = function(*np.zeros((3, 64), "u1")).size
    inside, one_more = 2 ** (lanes // 2) - 1, 2 ** (lanes // 2 + 1) - 1
    reads_everything = name.startswith(("vperm", "vpmultishift", "vgf2p8affine", "vcvtne2"))
    for mask, faults in (one_more, True), (inside, reads_everything):
        state["k"][5] = mask
        for text, _ in vector_cases(state, name, 64, (0, 1, 2), ("", "4096-32(%rax)", 0), mask="{%k5}"):
            run(state, text, dies_of=signal.SIGSEGV if faults else 0)


def as_bytes(code):
    return ".balign 16; .byte 0x" + code.replace(" ", ",0x")


@pytest.mark.parametrize(
    "code",
    [
        "0f 0b",  # ud2, which is __builtin_trap
        "67 0f b9 40 16",  # ud1, which is Clang's -fsanitize-trap
        "62 f2 6d c8 50 cb",  # vpdpbusd that zeroes without a mask
        "62 f2 6d 68 50 cb",  # vpdpbusd of 1024 bits
        "62 f2 6d 58 8d 08",  # vpermb with a broadcast
        "62 f2 ed 48 50 cb",  # vpdpbusd with W1
        "66 c4 e2 69 50 cb",  # a prefix before VEX
        "c4 e0 69 50 cb",  # map 0
        "f0 66 0f 38 00 c1",  # pshufb with a lock
        "c4 e2 6d 90 0c 88",  # a gather into its own index
    ],
)
def test_illegal_instruction_dies_and_shows_its_bytes(run, state, code):
    assert f": {code}" in run(state, f"vpdpbusd %zmm1, %zmm2, %zmm3; {as_bytes(code)}", dies_of=signal.SIGILL)


@pytest.mark.parametrize(
    "code",
    [
        "62 f5 6c 48 58 cb",  # vaddph
        "62 f5 6c 78 58 cb",  # vaddph that rounds towards zero
        "62 f2 7d 48 63 d1",  # vpcompressb
        "c4 e2 6f 50 cb",  # vpdpbssd
        "c4 e2 6a 5c c1",  # tdpbf16ps
        "0f 38 c9 ca",  # sha1msg1
        "44 0f 3a cc ca 01",  # sha1rnds4
        "64 62 f2 6d 48 50 08",  # vpdpbusd from thread-local memory
    ],
)
def test_instruction_of_a_newer_cpu_has_a_status_of_its_own(run, state, code):
    printed = run(state, as_bytes(f"cc {code}"), status=NOT_MODELLED)  # cc is int3
    assert "instruction not modelled" in printed
    assert f": {code}" in printed


@pytest.mark.skipif("avx512_fp16" in CPU, reason="needs a CPU without AVX-512 FP16")
def test_a_real_refusal_has_that_status_even_after_a_modelled_instruction(run, state):
    run(state, f"{TO_MODEL} vpdpbusd %zmm1, %zmm2, %zmm3; .byte 0x62,0xf5,0x6c,0x48,0x58,0xcb", status=NOT_MODELLED)


def test_a_sigill_sent_by_a_process_still_kills(run, state):
    kill = f"mov $39, %eax; syscall; mov %eax, %edi; mov ${signal.SIGILL:d}, %esi; mov $62, %eax; syscall"
    assert run(state, f"{kill}; vpdpbusd %zmm1, %zmm2, %zmm3", dies_of=signal.SIGILL) == ""


def configure(state, shapes, palette=1, start_row=0, reserved=0):
    """Puts a configuration at the start of the memory page. `shapes` maps a tile to (rows, bytes a row)."""
    rows, row_bytes = zip(*(shapes.get(tile, (0, 0)) for tile in range(16)), strict=True)
    state["memory"][:64] = list(struct.pack("<3B13x16H16B", palette, start_row, reserved, *row_bytes, *rows))


def tile_at(state, offset, rows, row_bytes):
    return state["memory"][offset : offset + 64 * rows].reshape(rows, 64)[:, :row_bytes]


START = "mov $64, %rcx; ldtilecfg (%rax)"


@pytest.mark.parametrize("name", labelled("amx_int8", "tdpbssd", "tdpbsud", "tdpbusd", "tdpbuud"))
@pytest.mark.parametrize(("m", "n", "k"), [(16, 16, 16), (3, 5, 7)])
def test_tile_product(run, state, name, m, n, k):
    configure(state, {7: (m, 4 * n), 2: (m, 4 * k), 5: (k, 4 * n)})
    a_type, b_type = ({"s": "i1", "u": "u1"}[letter] for letter in name[4:6])
    a = tile_at(state, 1024, m, 4 * k).view(a_type).astype("i8").reshape(m, k, 4)
    b = tile_at(state, 2048, k, 4 * n).view(b_type).reshape(k, n, 4)
    want = state.copy()
    c = tile_at(want, 3072, m, 4 * n).view("u4")
    c += np.einsum("mki,kni->mn", a, b).astype("u4")
    text = f"""{START}; mov $16, %r8
        tileloadd 1024(%rax,%rcx), %tmm2; tileloaddt1 2048(%rax,%r8,4), %tmm5
        tileloadd 3072(%rax,%rcx), %tmm7; {name} %tmm5, %tmm2, %tmm7; tilestored %tmm7, 3072(%rax,%rcx)"""
    check(run, state, [(text, want)])


@pytest.mark.parametrize("load", labelled("amx_tile", "tileloadd"))
def test_tile_state(run, state, load):
    configure(state, {0: (4, 8)}, start_row=1)
    source = tile_at(state, 1024, 4, 8)
    fill = f"{START}; tilezero %tmm0; {load} 1024(%rax,%rcx), %tmm0"
    elsewhere = """push %rax; push %rcx; push %rcx; lea 1f(%rip), %rdi; call run_on_another_thread
        pop %rcx; pop %rcx; pop %rax; jmp 2f; 1: ldtilecfg memory(%rip); tilerelease; ret; 2:"""
    stored = {
        f"{fill}; {elsewhere}": source,
        f"{fill}; tilezero %tmm0": 0 * source,
        f"{fill}; ldtilecfg (%rax); {load} 1024(%rax,%rcx), %tmm0": source * [[0], [1], [1], [1]],
        f"{fill}; neg %rcx; {load} 1024+192(%rax,%rcx), %tmm0; neg %rcx": source[::-1],
        f"{fill}; {load} 1024(%rax), %tmm0": source[[0, 0, 0, 0]],
    }
    results = run(state, *(f"{text}; tilestored %tmm0, 2048(%rax,%rcx)" for text in stored))
    for (text, want), got in zip(stored.items(), results, strict=True):
        assert tile_at(got, 2048, 4, 8).tolist() == want.tolist(), text
    kept, released = run(state, f"{START}; sttilecfg 64(%rax)", f"{START}; tilerelease; sttilecfg 64(%rax)")
    assert kept["memory"][64:128].tolist() == state["memory"][:64].tolist()
    assert not released["memory"][64:128].any()


PRODUCT = "tdpbssd %tmm2, %tmm1, %tmm0"
TILE_FAULTS = {
    "palette": ({"shapes": {}, "palette": 9}, "", signal.SIGSEGV),
    "reserved_byte": ({"shapes": {}, "reserved": 1}, "", signal.SIGSEGV),
    "too_many_rows": ({"shapes": {0: (17, 64)}}, "", signal.SIGSEGV),
    "too_wide": ({"shapes": {0: (16, 68)}}, "", signal.SIGSEGV),
    "rows_without_bytes": ({"shapes": {0: (1, 0)}}, "", signal.SIGSEGV),
    "ninth_tile": ({"shapes": {8: (1, 4)}}, "", signal.SIGSEGV),
    "load_from_guard": ({"shapes": {0: (2, 8)}}, "tileloadd 4028(%rax,%rcx), %tmm0", signal.SIGSEGV),
    "store_to_guard": ({"shapes": {0: (2, 8)}}, "tilestored %tmm0, 4028(%rax,%rcx)", signal.SIGSEGV),
    "released": ({"shapes": {0: (1, 4)}}, "tilerelease; tilezero %tmm0", signal.SIGILL),
    "unconfigured": ({"shapes": {0: (1, 4)}}, "tileloadd (%rax,%rcx), %tmm1", signal.SIGILL),
    "part_of_a_dword": ({"shapes": {0: (1, 6)}}, "tileloadd (%rax,%rcx), %tmm0", signal.SIGILL),
    "start_row": ({"shapes": {0: (1, 4)}, "start_row": 1}, "tileloadd (%rax,%rcx), %tmm0", signal.SIGILL),
    "rows_differ": ({"shapes": {0: (2, 4), 1: (1, 4), 2: (1, 4)}}, PRODUCT, signal.SIGILL),
    "columns_differ": ({"shapes": {0: (1, 8), 1: (1, 4), 2: (1, 4)}}, PRODUCT, signal.SIGILL),
    "depths_differ": ({"shapes": {0: (1, 4), 1: (1, 8), 2: (1, 4)}}, PRODUCT, signal.SIGILL),
    "same_tile_twice": ({"shapes": {0: (1, 4), 1: (1, 4)}}, ".byte 0xc4,0xe2,0x73,0x5e,0xc1", signal.SIGILL),
}


@pytest.mark.parametrize("fault", labelled("amx_int8", *TILE_FAULTS))
def test_tile_faults(run, state, fault):
    configuration, text, death = TILE_FAULTS[fault]
    configure(state, **configuration)
    run(state, f"{START}; {text}", dies_of=death)
