/* Matrix products of F32, F16 and BF16. Each output is one sum in double, in element order, so a lane holds a weight
 * row. A *piece*, DEPTH elements of each of LANES rows, is widened and transposed, and all tokens run past it. */
#include <stdbool.h>

#include "decoder/lanes.h"

typedef enum { F32, F16, BF16 } format;

typedef struct {
    const uint8_t *rows;
    size_t stride;
    format format;
} matrix;

enum { COLUMNS = LANES > 1 ? 4 : 16, DEPTH = COLUMNS * LANES, MOST_TOKENS = 64, TOKENS_AT_ONCE = 4 };

#if LANES > 1
INLINE vf widened(format f, const uint8_t *p) {
    if (f == BF16) return (vf)shift_left(load_u16s(p), 16);
    return f == F16 ? load_halves(p) : load_vf(p);
}

INLINE void transpose(const float *piece, void *columns) {
    vi words[COLUMNS];
    load_columns((const uint8_t *)piece, DEPTH * sizeof *piece, words);
    UNROLL for (int i = 0; i < COLUMNS; i++) store_vi((char *)columns + i * sizeof(vi), words[i]);
}
#else
INLINE vf widened(format f, const uint8_t *p) {
    if (f == BF16) return float_of((uint32_t)load_u16(p) << 16);
    return f == F16 ? load_half(p) : load_f32(p);
}

INLINE void transpose(const float *piece, void *columns) { memcpy(columns, piece, COLUMNS * sizeof *piece); }
INLINE uintptr_t prefetch(uintptr_t address, size_t bytes) { return address + bytes; }
#endif

typedef float_part column[SUM_PARTS];
typedef vd column_sum[SUM_PARTS];

INLINE size_t bytes_of(format f) { return f == F32 ? 4 : 2; }

INLINE matrix from(matrix m, size_t row, size_t element) {
    m.rows += row * m.stride + element * bytes_of(m.format);
    return m;
}

/* Zeros fill up a short row: their products are +0, which changes no sum. */
static void widen_short_row(format f, const uint8_t *row, size_t depth, float *out) {
    memset(out, 0, DEPTH * sizeof *out);
    if (f == F32) memcpy(out, row, depth * sizeof *out);
    else if (f == F16) dequant_f16(row, out, (int64_t)depth);
    else dequant_bf16(row, out, (int64_t)depth);
}

INLINE void widen_rows(matrix m, size_t rows, size_t depth, float *out) {
    for (size_t r = 0; r < rows; r++, out += DEPTH) {
        if (depth < DEPTH) widen_short_row(m.format, from(m, r, 0).rows, depth, out);
        else UNROLL for (int e = 0; e < DEPTH; e += LANES) store_vf(out + e, widened(m.format, from(m, r, e).rows));
    }
}

INLINE void add_products(column *panel, const float *x, int tokens, size_t depth, column_sum *sums) {
    column_sum held[TOKENS_AT_ONCE];
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int p = 0; p < SUM_PARTS; p++) held[t][p] = sums[t][p];
    for (size_t e = 0; e < depth; e++)
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int p = 0; p < SUM_PARTS; p++) held[t][p] += TO_DOUBLES(panel[e][p] * x[t * DEPTH + e]);
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int p = 0; p < SUM_PARTS; p++) sums[t][p] = held[t][p];
}

/* Adds the elements from k on. */
INLINE void add_pieces(matrix A, size_t tokens, matrix B, size_t rows, size_t k, size_t K, column_sum *sums) {
    _Alignas(64) float w[LANES * DEPTH], x[MOST_TOKENS * DEPTH];
    _Alignas(64) column panel[DEPTH];
    memset(w + rows * DEPTH, 0, (LANES - rows) * DEPTH * sizeof *w);
    for (size_t depth; (depth = at_most(DEPTH, K - k)); k += depth) {
        widen_rows(from(B, 0, k), rows, depth, w);
        widen_rows(from(A, 0, k), tokens, depth, x);
        for (size_t e = 0; e < depth; e += COLUMNS) transpose(w + e, panel + e);
        size_t t = 0;
        for (; t + TOKENS_AT_ONCE <= tokens; t += TOKENS_AT_ONCE)
            add_products(panel, x + t * DEPTH, TOKENS_AT_ONCE, depth, sums + t);
        /* The rest go together too, since each addition of one token waits for its last. */
        if (tokens - t == 3) add_products(panel, x + t * DEPTH, 3, depth, sums + t);
        if (tokens - t == 2) add_products(panel, x + t * DEPTH, 2, depth, sums + t);
        if (tokens - t == 1) add_products(panel, x + t * DEPTH, 1, depth, sums + t);
    }
}

typedef struct {
    _Alignas(64) float products[2][LANES * DEPTH];
    _Alignas(64) column panel[DEPTH];
} pipeline;

/* A lone token's sum is one long chain of additions. So that the CPU has other work meanwhile, one loop multiplies a
 * piece, transposes the products of the last, and adds those of the one before. It prefetches the next LANES rows. */
INLINE void advance(pipeline *stages, matrix A, matrix B, size_t piece, bool multiplies, bool transposes, bool adds,
                    column_sum sum) {
    const size_t row_bytes = DEPTH * bytes_of(B.format);
    uintptr_t ahead = (uintptr_t)B.rows + LANES * (B.stride + piece * row_bytes);
    const float *last = stages->products[(piece + 1) % 2];
    float *next = stages->products[piece % 2];
    vf x[COLUMNS] = {0};
    if (multiplies)
        UNROLL for (int i = 0; i < COLUMNS; i++) x[i] = widened(A.format, from(A, 0, piece * DEPTH + i * LANES).rows);
    for (size_t r = 0, e = 0; r < LANES; r++, e += COLUMNS) {
        if (adds)
            UNROLL for (int i = 0; i < COLUMNS; i++)
                UNROLL for (int p = 0; p < SUM_PARTS; p++) sum[p] += TO_DOUBLES(stages->panel[e + i][p]);
        if (transposes) transpose(last + e, stages->panel + e);
        if (!multiplies) continue;
        const uint8_t *row = from(B, r, piece * DEPTH).rows;
        ahead = prefetch(ahead, row_bytes);
        UNROLL for (int i = 0; i < COLUMNS; i++)
            store_vf(next + r * DEPTH + i * LANES, widened(B.format, row + i * LANES * bytes_of(B.format)) * x[i]);
    }
}

INLINE void add_lone_token(matrix A, matrix B, size_t pieces, column_sum sum) {
    pipeline stages;
    column_sum held = {0};
    for (size_t piece = 0; piece < pieces + 2; piece++) {
        if (piece >= 2 && piece < pieces) advance(&stages, A, B, piece, true, true, true, held);
        else advance(&stages, A, B, piece, piece < pieces, piece >= 1 && piece <= pieces, piece >= 2, held);
    }
    UNROLL for (int p = 0; p < SUM_PARTS; p++) sum[p] = held[p];
}

INLINE void gemm(matrix A, matrix B, const float *bias, float *C, size_t M, size_t N, size_t K) {
    for (size_t m = 0, tokens; (tokens = at_most(MOST_TOKENS, M - m)); m += tokens) {
        for (size_t n = 0, rows; (rows = at_most(LANES, N - n)); n += rows) {
            column_sum sums[MOST_TOKENS];
            size_t pieces = tokens == 1 && rows == LANES ? K / DEPTH : 0;
            if (pieces) add_lone_token(from(A, m, 0), from(B, n, 0), pieces, sums[0]);
            else memset(sums, 0, tokens * sizeof sums[0]);
            if (pieces * DEPTH < K) add_pieces(from(A, m, 0), tokens, from(B, n, 0), rows, pieces * DEPTH, K, sums);
            for (size_t t = 0; t < tokens; t++) {
                double lanes[LANES];
                memcpy(lanes, sums[t], sizeof lanes);
                float *out = C + (m + t) * N + n;
                for (size_t i = 0; i < rows; i++) out[i] = bias ? (float)lanes[i] + bias[n + i] : (float)lanes[i];
            }
        }
    }
}

#define FLOAT_GEMM(name, W, X)                                                                                 \
    void name(const void *A, const void *B, const float *bias, float *C, int M, int N, int K, size_t a_stride, \
              size_t b_stride) {                                                                               \
        gemm((matrix){A, a_stride, X}, (matrix){B, b_stride, W}, bias, C, M, N, K);                            \
    }

FLOAT_GEMM(gemm_nt_f32_f32, F32, F32)
FLOAT_GEMM(gemm_nt_f16_f32, F16, F32)
FLOAT_GEMM(gemm_nt_bf16_bf16, BF16, BF16)
