#include "backend.h"
#include "common/blocks.h"

static void widen_f32(const void *src, float *dst, int64_t n) { memmove(dst, src, n * sizeof *dst); }
static void narrow_f32(const float *src, void *dst, int64_t n) { memmove(dst, src, n * sizeof *src); }

/* The library quantizes to these types only as it stores a cache's rows. */
#define NARROW(W)                                                                                                      \
    static void narrow_##W(const float *src, void *dst, int64_t n) {                                                   \
        parity_set_rows_##W(src, &(int64_t){0}, dst, 1, n);                                                            \
    }
NARROW(q4_0) NARROW(q4_1) NARROW(q5_0) NARROW(q5_1) NARROW(iq4_nl)

#define WEIGHTS(W, w, X, x, block_length, quantize)                                                                \
    [GGML_TYPE_##W] = {#w, block_length, sizeof(block_##w), parity_dequant_##w, quantize, GGML_TYPE_##X, NULL,     \
                       parity_gemm_nt_##w##_##x, parity_gemm_packed_##w##_##x, parity_pack_##w, parity_unpack_##w, \
                       parity_packed_size_##w, parity_workspace_size_##w}

const type_kernels TYPES[GGML_TYPE_COUNT] = {
    [GGML_TYPE_F32] = {"f32", 1, 4, widen_f32, narrow_f32, GGML_TYPE_F32, .float_gemm = parity_gemm_nt_f32_f32},
    [GGML_TYPE_F16] = {"f16", 1, 2, parity_dequant_f16, parity_quant_f16, GGML_TYPE_F32,
                       .float_gemm = parity_gemm_nt_f16_f32},
    [GGML_TYPE_BF16] = {"bf16", 1, 2, parity_dequant_bf16, parity_quant_bf16, GGML_TYPE_BF16,
                        .float_gemm = parity_gemm_nt_bf16_bf16},
    [GGML_TYPE_F8_E4M3] = {"f8_e4m3", 1, 1, parity_dequant_f8_e4m3, parity_quant_f8_e4m3, GGML_TYPE_F32,
                           .float_gemm = parity_gemm_nt_f8_e4m3_f32},
    [GGML_TYPE_I32] = {"i32", .elements = 1, .bytes = 4},
    [GGML_TYPE_Q8_1] = {"q8_1", 32, sizeof(block_q8_1), .narrow = parity_quant_q8_1},
    [GGML_TYPE_Q8_K] = {"q8_k", 256, sizeof(block_q8_k), .narrow = parity_quant_q8_k},
    WEIGHTS(Q4_0, q4_0, Q8_0, q8_0, 32, narrow_q4_0),
    WEIGHTS(Q4_1, q4_1, Q8_1, q8_1, 32, narrow_q4_1),
    WEIGHTS(Q5_0, q5_0, Q8_0, q8_0, 32, narrow_q5_0),
    WEIGHTS(Q5_1, q5_1, Q8_1, q8_1, 32, narrow_q5_1),
    WEIGHTS(Q8_0, q8_0, Q8_0, q8_0, 32, parity_quant_q8_0),
    WEIGHTS(IQ4_NL, iq4_nl, Q8_0, q8_0, 32, narrow_iq4_nl),
    WEIGHTS(MXFP4, mxfp4, Q8_0, q8_0, 32, NULL),
    WEIGHTS(Q2_K, q2_k, Q8_K, q8_k, 256, NULL),
    WEIGHTS(Q3_K, q3_k, Q8_K, q8_k, 256, NULL),
    WEIGHTS(Q4_K, q4_k, Q8_K, q8_k, 256, NULL),
    WEIGHTS(Q5_K, q5_k, Q8_K, q8_k, 256, NULL),
    WEIGHTS(Q6_K, q6_k, Q8_K, q8_k, 256, NULL),
    WEIGHTS(IQ4_XS, iq4_xs, Q8_K, q8_k, 256, NULL),
    WEIGHTS(NVFP4, nvfp4, Q8_0, q8_0, 64, NULL),
    WEIGHTS(Q1_0, q1_0, Q8_0, q8_0, 128, NULL),
    WEIGHTS(Q2_0, q2_0, Q8_0, q8_0, 64, NULL),
    WEIGHTS(TQ1_0, tq1_0, Q8_K, q8_k, 256, NULL),
    WEIGHTS(TQ2_0, tq2_0, Q8_K, q8_k, 256, NULL),
    WEIGHTS(IQ1_S, iq1_s, Q8_K, q8_k, 256, NULL),
    WEIGHTS(IQ1_M, iq1_m, Q8_K, q8_k, 256, NULL),
    WEIGHTS(IQ2_XXS, iq2_xxs, Q8_K, q8_k, 256, NULL),
    WEIGHTS(IQ2_XS, iq2_xs, Q8_K, q8_k, 256, NULL),
    WEIGHTS(IQ2_S, iq2_s, Q8_K, q8_k, 256, NULL),
    WEIGHTS(IQ3_XXS, iq3_xxs, Q8_K, q8_k, 256, NULL),
    WEIGHTS(IQ3_S, iq3_s, Q8_K, q8_k, 256, NULL),
};
