"""Which functions compute each op. An op is one code path, but for the products and attention, which have several."""

import re
from collections import defaultdict
from typing import NamedTuple

from bench.ggml_mutants.source import Function, text_of

DISPATCHERS = ("ggml_compute_forward", "ggml_compute_forward_unary", "ggml_compute_forward_glu")
DISPATCH = re.compile(r"case GGML_(?:UNARY_|GLU_)?OP_(\w+):(?:(?!case ).)*?(ggml_compute_forward_\w+)\(", re.DOTALL)
NO_COMPUTATION = re.compile(r"UNARY|GLU|SLEEP|.*CUSTOM\d?")
REPACKED = "(q4_0|q4_K|iq4_nl|mxfp4)"  # the types that a CPU with AVX2 and without AVX-512 repacks
# The first functions of each path, as patterns for `Function.path`.
PATHS = {
    ("MUL_MAT", "row by row"): r"ggml-cpu.c::ggml_compute_forward_mul_mat",
    ("MUL_MAT", "dot products"): r"(arch/x86/quants.c|vec.cpp)::ggml_vec_dot_\w+",
    ("MUL_MAT", "quantizers"): r"arch/x86/\w+.c(pp)?::(quantize_row|ggml_quantize_mat)_\w+",
    ("MUL_MAT", "tinyBLAS floats"): r"llamafile/sgemm.cpp:(tinyBLAS:\w+|:llamafile_sgemm)",
    ("MUL_MAT", "tinyBLAS blocks"): r"llamafile/sgemm.cpp:tinyBLAS_Q0_AVX:\w+",
    ("MUL_MAT", "tiled"): r"tiled/tiled.cpp::(ggml_compute_forward_mul_mat_tiled(_driver)?|tiled_(unpack|run)\w+)",
    ("MUL_MAT", "Hadamard"): r"ops.cpp::ggml_compute_forward_fwht",
    ("MUL_MAT", "repacking"): rf"repack.cpp:\w*:(forward_mul_mat|repack_{REPACKED}_to_\w+_8_bl)",
    ("MUL_MAT", "repacked GEMV"): rf"arch/x86/repack.cpp::ggml_gemv_{REPACKED}_\w+",
    ("MUL_MAT", "repacked GEMM"): rf"arch/x86/repack.cpp::ggml_gemm_{REPACKED}_\w+",
    ("MUL_MAT_ID", "row by row"): r"ggml-cpu.c::ggml_compute_forward_mul_mat_id",
    ("MUL_MAT_ID", "tiled"): r"tiled/tiled.cpp::ggml_compute_forward_mul_mat_id_tiled_one_expert",
    ("MUL_MAT_ID", "repacked"): r"repack.cpp:\w+:forward_mul_mat_id",
    ("FLASH_ATTN_EXT", "key by key"): r"ops.cpp::ggml_compute_forward_flash_attn_ext_f16_one_chunk",
    ("FLASH_ATTN_EXT", "tiled"): r"ops.cpp::ggml_compute_forward_flash_attn_ext_tiled",
    ("FLASH_ATTN_EXT", "split"): r"ops.cpp::ggml_compute_forward_flash_attn_ext_f16",
}
# The thread pool computes nothing. The generic kernels, and most overloads of gemv and gemm, are for other CPUs.
NOT_FOLLOWED = re.compile(r"ggml_(barrier|threadpool_\w+|is_numa|get_type_traits_cpu|cpu_has_\w+)|\w+_generic|gem[vm]")


class CodePath(NamedTuple):
    op: str
    name: str  # "" for an op with one path
    functions: list[Function]


def code_paths(functions: list[Function]) -> list[CodePath]:
    by_name = defaultdict(list)
    for function in functions:
        by_name[function.name].append(function)
    starts = {key: [f for f in functions if re.fullmatch(pattern, f.path)] for key, pattern in PATHS.items()}
    borders = {function for start in starts.values() for function in start}
    ops_with_paths = {op for op, _ in PATHS}
    for dispatcher in DISPATCHERS:
        for op, entry in DISPATCH.findall(text_of(by_name[dispatcher][0].body)):
            if op not in ops_with_paths and not NO_COMPUTATION.fullmatch(op):
                starts[op, ""] = by_name[entry]
    return [CodePath(op, name, _called_from(start, by_name, borders)) for (op, name), start in starts.items()]


def _called_from(start: list[Function], by_name: dict[str, list[Function]], borders: set[Function]) -> list[Function]:
    """`start` and all that it calls by name, short of the functions in `borders`."""
    found = list(start)
    for caller in found:  # it grows meanwhile
        for name in sorted(caller.names):
            if NOT_FOLLOWED.fullmatch(name):
                continue
            nearby = [function for function in by_name[name] if function.file == caller.file]
            # ggml gives a prefix to what other files call. Short names, such as `add` and `load`, are local.
            callees = nearby or (by_name[name] if "_" in name else [])
            found += [callee for callee in callees if callee not in found and callee not in borders]
    return found
