/* The scalar build: every kernel is its `_ref` twin, and packed weights are the GGUF rows as they were. */
#include <string.h>

#include "common/blocks.h"
#include "parity_kernels.h"

typedef void reference_gemm(const void *A, const void *B, float *C, int M, int N, int K);

static void gemm_rows(reference_gemm *gemm, const char *A, size_t token_bytes, const char *B, size_t row_bytes,
                      const float *bias, float *C, int M, int N, int K, int row_begin, int row_end) {
    enum { TOKENS = 16, ROWS = 64 };
    float tile[TOKENS * ROWS];
    for (size_t m = 0; m < (size_t)M; m += TOKENS) {
        for (size_t n = row_begin; n < (size_t)row_end; n += ROWS) {
            int tokens = M - m < TOKENS ? M - m : TOKENS, rows = row_end - n < ROWS ? row_end - n : ROWS;
            gemm(K ? A + m * token_bytes : A, K ? B + n * row_bytes : B, tile, tokens, rows, K);
            for (int t = 0; t < tokens; t++)
                for (int r = 0; r < rows; r++)
                    C[(m + t) * N + n + r] = bias ? tile[t * rows + r] + bias[n + r] : tile[t * rows + r];
        }
    }
}

#define DEFINE_GEMMS(W, X, ELEMENTS)                                                                           \
    size_t packed_size_##W(int N, int K) { return (size_t)N * (K / ELEMENTS) * sizeof(block_##W); }            \
    size_t workspace_size_##W(int M, int K) { return (void)M, (void)K, 0; }                                    \
    void pack_##W(const void *B, void *packed, int N, int K) {                                                 \
        if (N && K) memcpy(packed, B, packed_size_##W(N, K));                                                  \
    }                                                                                                          \
    void unpack_##W(const void *packed, void *rows, int K, int row_begin, int row_end) {                       \
        pack_##W((const char *)packed + packed_size_##W(row_begin, K), rows, row_end - row_begin, K);          \
    }                                                                                                          \
    void gemm_packed_##W##_##X(const void *A, const void *packed, const float *bias, float *C, int M, int N,   \
                               int K, int row_begin, int row_end, void *workspace) {                           \
        (void)workspace;                                                                                       \
        gemm_rows(gemm_nt_##W##_##X##_ref, A, BYTES_OF(X, K), packed, packed_size_##W(1, K),                   \
                  bias, C, M, N, K, row_begin, row_end);                                                       \
    }                                                                                                          \
    void gemm_nt_##W##_##X(const void *A, const void *B, const float *bias, float *C, int M, int N, int K) {   \
        gemm_packed_##W##_##X(A, B, bias, C, M, N, K, 0, N, NULL);                                             \
    }
FOR_EACH_WEIGHT_TYPE(DEFINE_GEMMS)

#define DEFINE_DEQUANT(W, X, ELEMENTS) \
    void dequant_##W(const void *src, float *dst, int64_t n) { dequant_##W##_ref(src, dst, n); }
FOR_EACH_WEIGHT_TYPE(DEFINE_DEQUANT)

void dequant_f16(const void *src, float *dst, int64_t n) { dequant_f16_ref(src, dst, n); }
void dequant_bf16(const void *src, float *dst, int64_t n) { dequant_bf16_ref(src, dst, n); }
void dequant_f8_e4m3(const void *src, float *dst, int64_t n) { dequant_f8_e4m3_ref(src, dst, n); }
void quant_q8_0(const float *src, void *dst, int64_t n) { quant_q8_0_ref(src, dst, n); }
void quant_q8_1(const float *src, void *dst, int64_t n) { quant_q8_1_ref(src, dst, n); }
void quant_q8_k(const float *src, void *dst, int64_t n) { quant_q8_k_ref(src, dst, n); }
void quant_f16(const float *src, void *dst, int64_t n) { quant_f16_ref(src, dst, n); }
void quant_bf16(const float *src, void *dst, int64_t n) { quant_bf16_ref(src, dst, n); }
void quant_f8_e4m3(const float *src, void *dst, int64_t n) { quant_f8_e4m3_ref(src, dst, n); }
