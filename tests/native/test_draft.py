"""`parity init`"""

import json
import random
import re
import shutil
import tomllib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from typer.testing import CliRunner

import parity
from parity.cli import app
from parity.errors import ParityError
from parity.init.drafter import Drafter, draft_manifest
from parity.init.entry import Export
from parity.init.mangled import demangle
from parity.init.names import Name
from parity.init.text import draft_text, save_draft
from parity.kernels import plain_header
from parity.native.targets import HOST_ARCH
from parity.subjects.manifest import OUR_MANIFEST, parse_manifest, read_manifest

TYPES = """
#include <stddef.h>
#include <stdint.h>
typedef struct { uint16_t d; uint8_t qs[16]; } block_q4_0;
typedef struct { uint16_t d; uint8_t qs[16]; } Nibbles;
typedef struct { uint16_t d; int8_t qs[32]; } Bytes;
struct context { int threads; };
"""
# A prototype, and the types, args and other keys of its line.
TRUSTED = {
    "void my_vec_dot_q4_K_q8_K(int n, float *s, size_t bs, const void *vx, size_t bx, const void *vy, size_t by, "
    "int nrc)": "Q4_K | Q8_K | k, out, 0, w, 0, x, 0, 1",
    "float my_dot(const float *a, const block_q4_0 *b, int n)": "Q4_0 | F32 | x, w, k",
    "float dot_f32(const float *a, const float *b, int n)": "F32 | F32 | w, x, k",
    "double dot_q4_0(const Bytes *p, const Nibbles *q, size_t nb)": "Q4_0 | Q8_0 | x, w, blocks | f64",
    "void gemv_q6k(float *y, const void *W, const float *x, int M, int K)": "Q6_K | F32 | out, w, x, rows, k",
    "void gemm_nt_q6k(const float *A, const void *B, float *C, int M, int N, int K)": (
        "Q6_K | F32 | x, w, out, tokens, rows, k"
    ),
    "void linear_q4_1_q8_1(const void *input, const void *weights, const float *bias, float *output, int batch, "
    "int in_features, int out_features, int tid, int n_threads)": (
        "Q4_1 | Q8_1 | x, w, bias, out, tokens, k, rows, ith, nth | False"
    ),
    "void dequant_block(const block_q4_0 *block, float *out)": "Q4_0 | x, out | {'k': 32}",
    "void embed_q8_0(float *out, const void *table, const int *ids, int n_ids, int dim)": (
        "Q8_0 | out, x, indices, rows, k"
    ),
    "void add_inplace(float *a, const float *b, size_t n)": "x, y, k",
    "void rmsnorm_forward(const float *in, const float *gamma, float *out, int tokens, int d_model, float eps)": (
        "x, weight, out, rows, k, eps"
    ),
    "void softmax(float *x, int size)": "x, k",
}
# Its args, and the reason why the line is commented out.
DOUBTED = {
    "void matvec_q6k(float *y, const void *W, const float *x, int m, int n)": ("out, w, x, rows, k", "m is rows"),
    "void gemm_q4_0(float *Y, const void *W, const float *X, int M, int N, int K)": (
        "out, w, x, tokens, rows, k",
        "only a guess that M is tokens and N is rows",
    ),
    "void gemv_q4(float *y, const void *w, const float *x, int rows, int k)": ("out, w, x, rows, k", "q4 is Q4_0"),
    "void pack_q8_0(void *dst, const float *src, int count, int flags)": ("out, x, k, ?", "no role fits `int flags`"),
    "void rmsnorm(float *o, float *x, float *weight, int size)": ("out, x, weight, k", "which eps it has built in"),
    "void gemma_rmsnorm(float *x, const float *w, int n, float eps)": ("x, weight, k, eps", "`gemma` in its name"),
    "void softmax_rows(float *x, int rows, int n, float temperature)": ("x, rows, k, scale", "temperature is scale"),
    "void top_k(const float *x, int n, int k, int *out)": ("x, rows, k, out", "which top it has built in"),
    "void swiglu(float *out, const float *a, const float *b, int n)": ("out, x, y, k", "a is x and b is y"),
}
NOT_KERNELS = {
    "void gemv_q4_0_ctx(struct context c, const void *w, const void *x, float *out, int k)": "no role fits",
    "int dot_q8_0_codes(const void *w, const void *x, int k)": "neither writes nor returns a float",
    "void gemv_q5_1(const void *w, const void *x, float *out, int k, void *scratch)": "`scratch` function",
    "void gemv_q8_0_backward(float *dx, const void *w, const float *dy, int rows, int k)": "backward pass",
    "void log_softmax(float *x, int n)": "`log` in its name makes it another function",
    "void add_rmsnorm(float *out, const float *x, const float *y, int n, float eps)": "makes it another function",
    "void frobnicate(void)": "",
}


def name_of(prototype):
    return prototype.partition("(")[0].split()[-1]


def definitions(prototypes):
    return "".join(f"{it} {{ {'' if it.startswith('void') else 'return 0;'} }}\n" for it in prototypes)


def load(draft):
    return parse_manifest(tomllib.loads(draft_text(draft)), Path("/kernels.toml"))


@pytest.fixture(scope="module")
def library(build_library):
    return build_library(TYPES + definitions([*TRUSTED, *DOUBTED, *NOT_KERNELS, "void my_setup(int threads)"]), "-g")


@pytest.fixture(scope="module")
def draft(library):
    return draft_manifest({"mine": library})


def test_only_what_names_and_types_settle_is_active(draft):
    assert {it.name: " | ".join(map(str, it.keys.values())) for it in draft.kernels} == {
        name_of(prototype): line for prototype, line in TRUSTED.items()
    }
    assert {it.name for it in load(draft).kernels} == set(map(name_of, TRUSTED))
    assert draft.init == ["my_setup(1)"]


@pytest.mark.parametrize("prototype", DOUBTED, ids=name_of)
def test_a_guess_is_commented_out_with_its_reason(draft, prototype):
    args, why = DOUBTED[prototype]
    (line,) = (it for it in draft_text(draft).splitlines() if it.startswith(f"# {name_of(prototype)} = "))
    assert tomllib.loads(line[2:])[name_of(prototype)]["args"] == args
    assert why in line


def test_other_functions_get_no_line(draft):
    reasons = {it.symbol: it.why for it in draft.unplaced}
    assert set(reasons) == set(map(name_of, NOT_KERNELS))
    for prototype, why in NOT_KERNELS.items():
        assert why in reasons[name_of(prototype)]
        assert name_of(prototype) in draft_text(draft).partition("# Not placed")[2]


def test_a_workspace_is_sized_by_the_function_of_the_same_op(build_library):
    prototypes = [
        "int workspace_size_q4_0(int k)",
        "int workspace_size_gemv(int k)",
        "void gemv_q4_0(const void *w, const float *x, float *out, int rows, int k, void *scratch)",
        "float dot_q4_0(const void *w, const float *x, int k, void *scratch)",
    ]
    draft = draft_manifest({"mine": build_library(definitions(prototypes), "-g")})
    assert [it.keys["scratch"] for it in draft.kernels] == ["workspace_size_q4_0(k)", "workspace_size_gemv(k)"]


def test_our_own_header_gives_our_own_manifest(build_library):
    lines = plain_header().replace(");\n", ") { __builtin_trap(); }\n")
    draft = draft_manifest({"ours": build_library(lines, "-g", "-O0")})
    ours = {
        it.name: replace(it, against=(), scalar_in=(), takes_null=None) for it in read_manifest(OUR_MANIFEST).kernels
    }
    # A function that has several lines takes a type or a variant as an argument, which no draft can choose.
    # Nor does a prototype tell a size that is built in.
    single = {name: it for name, it in ours.items() if it.call.symbol == name and not it.fixed}
    # Where it doubts a line, as with two void pointers called A and B, its guess must still be right.
    enabled = [replace(it, why="") for it in (*draft.kernels, *draft.commented) if it.name in single]
    drafted = load(replace(draft, kernels=enabled, commented=[])).kernels
    assert {it.name: replace(it, takes_null=None) for it in drafted} == single
    assert len(draft.commented) < len(single) / 5
    assert not {it.name for it in draft.kernels} & ({it.call.symbol for it in ours.values()} - set(single))


@pytest.mark.parametrize(
    ("symbol", "line"),
    [
        ("ggml_vec_dot_iq4_xs_q8_K_generic", "matmul | IQ4_XS | Q8_K | k, out, 0, w, 0, x, 0, 1"),
        ("dotQ4KQ8K", "matmul | Q4_K | Q8_K | w, x, k"),
        ("Q6KDotAvx2", "matmul | Q6_K | Q8_K | w, x, k"),
        ("q4kxq8k_gemv", "matmul | Q4_K | Q8_K | w, x, out, rows, k"),
        ("gemv_q4_k_m_q8", "matmul | Q4_K | Q8_K | w, x, out, rows, k"),
        ("gemv_q4_kernel", "matmul | Q4_0 | Q8_0 | w, x, out, rows, k"),
        ("fused_dequant_matmul_f32_q5_1", "matmul | Q5_1 | F32 | x, w, out, tokens, rows, k"),
        ("gemm_q8_0_q4_0_4x8", "matmul | Q4_0 | Q8_0 | x, w, out, tokens, rows, k"),
        ("dot_bf16", "matmul | BF16 | BF16 | w, x, k"),
        ("unpack_mxfp4", "dequantize | MXFP4 | x, out, k"),
        ("dequantize_row_tq1_0", "dequantize | TQ1_0 | x, out, k"),
        ("q3k_to_float", "dequantize | Q3_K | x, out, k"),
        ("fp32_to_fp16", "quantize | F16 | x, out, k"),
        ("pack_q80", "quantize | Q8_0 | x, out, k"),
        ("gemm_q4_0_workspace_size", None),
        ("quantize_q4_0_to_q8_0", None),
        ("rms_norm_f16", "rms_norm | x, weight, out, k, eps | F16"),
    ],
)
def test_a_name_alone(symbol, line):
    export, entry = Export(symbol, Name.of(symbol), None), None
    with suppress(ParityError):
        entry = Drafter([export]).entry(export)
    assert (entry and " | ".join([entry.section, *entry.keys.values()])) == line
    assert not entry or bool(entry.why) != symbol.startswith("ggml_")


@pytest.mark.parametrize("flags", [("-g1",), ("-g",)])
def test_cpp(build_library, tmp_path, flags):
    source = """#include "q8_0.h"
        namespace engine { namespace cpu {
        struct BlockQ8_0 { block b; };
        float dot(int n, const BlockQ8_0 *__restrict w, const BlockQ8_0 *x);
        } }
        float engine::cpu::dot(int n, const BlockQ8_0 *__restrict w, const BlockQ8_0 *x) {
            return ::dot(&w->b, &x->b, n / 32);
        }"""
    library = build_library(source, *flags, compiler="c++", suffix=".cpp")
    save_draft(draft_manifest({"mine": library}, tmp_path), tmp_path / "kernels.toml")
    (result,) = parity.check(kernels=tmp_path / "kernels.toml", select="one-block").results
    assert (result.kernel, result.verdict) == ("dot", "exact")


def test_mangled_names():
    assert str(demangle("_Z4gemvPfPKvS1_mS_")) == "gemv(float*, const void*, const void*, size_t, float*)"
    for symbol in ("_Z", "_Z3dotIfEvPT_", "_Z3dotS9_", "_ZN3foo", "_Z3dot" + "P" * 5000, "_ZNSt6vectorIiE5clearEv"):
        assert demangle(symbol) is None


def test_a_symbol_stays_text(build_library, tmp_path):
    names = ['dot_q4_0" = 1\n[builds]\\\x1b[2J\x7f', "unpack_q4_0[*é\u202e", "other\n[matmul.evil]\r#"]
    stand_ins = [f"f{at}".ljust(len(name.encode()), "z") for at, name in enumerate(names)]
    data = build_library(definitions(f"void {it}(void)" for it in stand_ins), "-s").read_bytes()
    for stand_in, name in zip(stand_ins, names, strict=True):
        data = data.replace(stand_in.encode(), name.encode())
    library = tmp_path / 'a "b"\n\\.so'
    library.write_bytes(data)
    draft = draft_manifest({'a"\nb': library})
    manifest = load(replace(draft, kernels=[replace(it, why="") for it in draft.commented], commented=[]))
    assert list(tomllib.loads(draft_text(draft))["matmul"]) == []
    assert [it.call.symbol for it in manifest.kernels] == names[:2]
    assert manifest.builds == {'a"\nb': library}
    assert draft_text(draft).replace("\n", "").isprintable()


def test_another_architecture_is_drafted_too(build_library):
    compiler = f"{'aarch64' if HOST_ARCH == 'x86_64' else 'x86_64'}-linux-gnu-gcc"
    library = build_library("void unpack_q4_0(float *to, const void *from, int n) {}", "-g", compiler=compiler)
    assert [it.keys["args"] for it in draft_manifest({"other": library}).kernels] == ["out, x, k"]


def test_what_cannot_be_drafted(build_library, library, tmp_path):
    data = library.read_bytes()
    files = {
        "is not an ELF shared library": [b"", b"int main;", b"\xcf\xfa\xed\xfe" + bytes(99), data[:5000]],
        "is built for MIPS; only x86-64, AArch64, RISC-V and WebAssembly": [data[:18] + b"\x08\0" + data[20:]],
        "exports no function": [build_library("int data = 1; static void f(void) {}").read_bytes()],
        r"No export looks like a kernel.*\n  k1\nWrite": [build_library("void k1(void) {}").read_bytes()],
    }
    for message, contents in files.items():
        for content in contents:
            path = tmp_path / f"{len(content)}-{len(message)}.so"
            path.write_bytes(content)
            with pytest.raises(ParityError, match=message):
                draft_manifest({"mine": path})
    for path in (tmp_path, tmp_path / "missing.so"):
        with pytest.raises(ParityError, match="Cannot read the library"):
            draft_manifest({"mine": path})


def test_a_damaged_library(build_library, tmp_path):
    data = build_library("void unpack_q4_0(const void *x, float *out, int k) {}", "-g").read_bytes()
    noise, used, drafted = random.Random(1), [at for at, byte in enumerate(data) if byte], 0
    for trial in range(60):
        damaged = bytearray(data)
        for at in noise.sample(used, 12):
            damaged[at + noise.randrange(-3, 1)] = noise.randrange(256)
        (tmp_path / f"{trial}.so").write_bytes(damaged)
        with suppress(ParityError):
            drafted += bool(tomllib.loads(draft_text(draft_manifest({"mine": tmp_path / f"{trial}.so"}))))
    assert 0 < drafted < 60


def test_a_link_to_a_section_beyond_the_file(library, tmp_path):
    with library.open("rb") as file:
        elf = ELFFile(file)
        sh_link = elf["e_shoff"] + elf.get_section_index(".dynsym") * elf["e_shentsize"] + 40
    data, path = library.read_bytes(), tmp_path / "damaged.so"
    path.write_bytes(data[:sh_link] + b"\xff\xff\0\0" + data[sh_link + 4 :])
    with pytest.raises(ParityError, match="is not an ELF shared library"):
        draft_manifest({"mine": path})


def test_a_sibling_link_that_leads_back(build_library, tmp_path):
    body = "{ for (int i = 0; i < k; i++) { volatile int a = i; } for (int j = 0; j < k; j++) { volatile int b = j; } }"
    functions = (f"void unpack_{name}(const void *x, float *out, int k) {body}" for name in ("q4_0", "q8_0"))
    library = build_library("\n".join(functions), "-g", compiler="gcc")  # Clang writes no such links
    with library.open("rb") as file:
        elf = ELFFile(file)
        start = elf.get_section_by_name(".debug_info")["sh_offset"]
        entries = next(elf.get_dwarf_info().iter_CUs()).iter_DIEs()
        links = [(it.offset, start + link.offset) for it in entries if (link := it.attributes.get("DW_AT_sibling"))]
    assert links
    data = library.read_bytes()
    for entry, at in links:
        (tmp_path / f"{at}.so").write_bytes(data[:at] + entry.to_bytes(4, "little") + data[at + 4 :])
        assert "unpack_q4_0" in draft_text(draft_manifest({"mine": tmp_path / f"{at}.so"}))


def test_a_parameter_whose_type_is_lost(build_library, tmp_path):
    """Where random damage falls depends on the compiler, so this takes each mention of a type in turn."""
    library = build_library("void unpack_q4_0(const void *x, float *out, int k) {}", "-g")
    with library.open("rb") as file:
        section = ELFFile(file).get_section_by_name(".debug_abbrev")
        places = [section["sh_offset"] + it.start() for it in re.finditer(rb"\x49\x13", section.data())]  # DW_AT_type
    assert places
    for at in places:
        data = library.read_bytes()
        (tmp_path / f"{at}.so").write_bytes(data[:at] + b"\x4a" + data[at + 1 :])
        with suppress(ParityError):
            assert "unpack_q4_0" in draft_text(draft_manifest({"mine": tmp_path / f"{at}.so"}))


def test_the_command(library, tmp_path, monkeypatch):
    def init(*options):
        return CliRunner().invoke(app, ["init", "avx2/libmine.so", *options], catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    for folder in ("avx2", "sub"):
        Path(folder).mkdir()
    shutil.copy(library, "avx2")
    printed = init("--json", "draft.json")
    assert tomllib.loads(printed.stdout)["builds"] == {"avx2": str(tmp_path / "avx2" / "libmine.so")}
    document = json.loads(Path("draft.json").read_text())
    assert (document["command"], len(document["kernels"]), len(document["commented"])) == (
        "init",
        len(TRUSTED),
        len(DOUBTED),
    )

    output = Path("sub/kernels.toml")
    assert init("-o", str(output)).exit_code == 0
    drafted = output.read_text()
    with pytest.raises(ParityError, match="give --force"):
        init("-o", str(output))
    with pytest.raises(ParityError, match="also an input"):
        init("--json", "sub/../avx2/libmine.so")
    assert output.read_text() == drafted
    assert init("-o", str(output), "--force").exit_code == 0
    assert tomllib.loads(output.read_text())["builds"] == {"avx2": "../avx2/libmine.so"}
