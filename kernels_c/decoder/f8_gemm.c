/* The matrix product of F8_E4M3 weights. Unlike the other float types, each output is one sum in float32. A lane holds
 * a weight row: DEPTH elements of LANES rows are widened and transposed, and all tokens run past them. */
#include "decoder/lanes.h"

enum { DEPTH = 128, MOST_TOKENS = 64 };

static void widen_columns(const char *rows, size_t stride, size_t count, size_t depth, vf columns[DEPTH]) {
    float wide[LANES][DEPTH] = {{0}};
    for (size_t r = 0; r < count; r++) dequant_f8_e4m3(rows + r * stride, wide[r], (int64_t)depth);
    for (size_t e = 0; e < depth; e += 4) load_four_columns(&wide[0][0] + e, DEPTH, columns + e);
}

static vf add_products(vf sum, const vf *columns, const char *x, size_t depth) {
    for (size_t e = 0; e < depth; e++) sum += columns[e] * load_f32(x + e * sizeof(float));
    return sum;
}

void gemm_nt_f8_e4m3_f32(const void *A, const void *B, const float *bias, float *C, int M, int N, int K, size_t a_stride,
                         size_t b_stride) {
    for (size_t m = 0, tokens; (tokens = at_most(MOST_TOKENS, M - m)); m += tokens) {
        for (size_t n = 0, rows; (rows = at_most(LANES, N - n)); n += rows) {
            vf sums[MOST_TOKENS], columns[DEPTH];
            memset(sums, 0, tokens * sizeof *sums);
            for (size_t k = 0, depth; (depth = at_most(DEPTH, K - k)); k += depth) {
                widen_columns((const char *)B + n * b_stride + k, b_stride, rows, depth, columns);
                for (size_t t = 0; t < tokens; t++) {
                    const char *x = (const char *)A + (m + t) * a_stride + k * sizeof(float);
                    sums[t] = add_products(sums[t], columns, x, depth);
                }
            }
            for (size_t t = 0; t < tokens; t++)
                store_first(C + (m + t) * N + n, rows, bias ? sums[t] + load_first(bias + n, rows) : sums[t]);
        }
    }
}
