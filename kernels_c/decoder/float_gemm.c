/* Matrix products of F32, F16 and BF16. Each output is one sum in double, in element order, so a lane holds a weight
 * row: a panel of LANES rows is widened and transposed, and many tokens run past it. */
#include "decoder/lanes.h"

enum { DEPTH = 64, MOST_TOKENS = 32, TOKENS_AT_ONCE = 4 };

typedef struct {
    const char *rows;
    size_t stride, element_bytes;
    void (*widen)(const void *src, float *dst, int64_t n);
} matrix;

static void copy_floats(const void *src, float *dst, int64_t n) { memcpy(dst, src, (size_t)n * sizeof *dst); }

static void widen_rows(matrix from, int row, int rows, int column, int depth, float to[][DEPTH]) {
    for (int i = 0; i < rows; i++)
        from.widen(from.rows + (size_t)(row + i) * from.stride + (size_t)column * from.element_bytes, to[i], depth);
}

#if LANES > 1
/* A vector's worth of doubles takes two registers. */
enum { SUM_PARTS = 2 };
typedef double vd __attribute__((vector_size(4 * LANES)));
typedef double double_vd __attribute__((vector_size(8 * LANES)));

INLINE void add_lanes(vd sum[SUM_PARTS], vf terms) {
    union { double_vd whole; vd parts[SUM_PARTS]; } wide = {__builtin_convertvector(terms, double_vd)};
    UNROLL for (int part = 0; part < SUM_PARTS; part++) sum[part] += wide.parts[part];
}

static void transpose(float rows[LANES][DEPTH], int depth, vf panel[DEPTH]) {
    for (int i = 0; i < depth; i += 4) {
        vi columns[4];
        load_columns((const uint8_t *)rows + i * sizeof(float), sizeof rows[0], columns);
        memcpy(panel + i, columns, sizeof columns);
    }
}
#else
enum { SUM_PARTS = 1 };
typedef double vd;

INLINE void add_lanes(vd sum[SUM_PARTS], vf terms) { sum[0] += terms; }
static void transpose(float rows[LANES][DEPTH], int depth, vf panel[DEPTH]) { copy_floats(rows, panel, depth); }
#endif

INLINE void add_products(const vf panel[DEPTH], float x[][DEPTH], int tokens, int depth, vd sums[][SUM_PARTS]) {
    vd held[TOKENS_AT_ONCE][SUM_PARTS];
    memcpy(held, sums, tokens * sizeof held[0]);
    for (int i = 0; i < depth; i++) UNROLL for (int t = 0; t < tokens; t++) add_lanes(held[t], panel[i] * x[t][i]);
    memcpy(sums, held, tokens * sizeof held[0]);
}

static int at_most(int limit, int count) { return count < limit ? count : limit; }

static void gemm(matrix A, matrix B, const float *bias, float *C, int M, int N, int K) {
    float w[LANES][DEPTH] = {{0}}, x[MOST_TOKENS][DEPTH];
    vf panel[DEPTH];
    for (int m = 0, tokens; (tokens = at_most(MOST_TOKENS, M - m)) > 0; m += tokens) {
        for (int n = 0, rows; (rows = at_most(LANES, N - n)) > 0; n += rows) {
            vd sums[MOST_TOKENS][SUM_PARTS];
            memset(sums, 0, tokens * sizeof sums[0]);
            for (int k = 0, depth; (depth = at_most(DEPTH, K - k)) > 0; k += depth) {
                widen_rows(B, n, rows, k, depth, w);
                widen_rows(A, m, tokens, k, depth, x);
                transpose(w, depth, panel);
                int t = 0;
                for (; t + TOKENS_AT_ONCE <= tokens; t += TOKENS_AT_ONCE)
                    add_products(panel, x + t, TOKENS_AT_ONCE, depth, sums + t);
                for (; t < tokens; t++) add_products(panel, x + t, 1, depth, sums + t);
            }
            for (int t = 0; t < tokens; t++) {
                double lanes[LANES];
                memcpy(lanes, sums[t], sizeof lanes);
                float *out = C + (size_t)(m + t) * N + n;
                for (int i = 0; i < rows; i++) out[i] = bias ? (float)lanes[i] + bias[n + i] : (float)lanes[i];
            }
        }
    }
}

#define FLOAT_GEMM(name, w_bytes, widen_w, x_bytes, widen_x)                                                        \
    void name(const void *A, const void *B, const float *bias, float *C, int M, int N, int K, size_t a_stride,      \
              size_t b_stride) {                                                                                    \
        gemm((matrix){A, a_stride, x_bytes, widen_x}, (matrix){B, b_stride, w_bytes, widen_w}, bias, C, M, N, K);   \
    }

FLOAT_GEMM(gemm_nt_f32_f32, 4, copy_floats, 4, copy_floats)
FLOAT_GEMM(gemm_nt_f16_f32, 2, dequant_f16, 4, copy_floats)
FLOAT_GEMM(gemm_nt_bf16_bf16, 2, dequant_bf16, 2, dequant_bf16)
