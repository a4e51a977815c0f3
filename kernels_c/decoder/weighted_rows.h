/* Both products of attention: each query adds rows to its sums, in order, with a factor for each row. */
#ifndef PARITY_DECODER_WEIGHTED_ROWS_H
#define PARITY_DECODER_WEIGHTED_ROWS_H

#include "decoder/lookahead.h"

/* Rows of floats or of halves. The width of halves is a multiple of LANES. */
typedef struct {
    const char *first;
    size_t stride;
    int count, width;
    bool are_halves;
} row_block;

enum { HELD_QUERIES = 4, MOST_HELD_VECTORS = 4, ROWS_AT_ONCE = 8 };

typedef vf held_sums[HELD_QUERIES][MOST_HELD_VECTORS];

INLINE void add_row(int queries, int vectors, bool are_halves, const char *row, const float *const *factors, size_t i,
                    held_sums held) {
    vf lanes[MOST_HELD_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++)
        lanes[v] = are_halves ? load_halves(row + 2 * v * LANES) : load_vf(row + 4 * v * LANES);
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < vectors; v++) held[q][v] = settled(held[q][v] + lanes[v] * factors[q][i]);
}

/* The sums from `at` on stay in registers while all rows go by. */
INLINE void add_to_held(int queries, int vectors, bool are_halves, int at, float *const *sums,
                        const float *const *factors, const row_block *rows, lookahead *ahead) {
    held_sums held;
    const float *own_factors[HELD_QUERIES]; /* a copy that can stay in registers */
    UNROLL for (int q = 0; q < queries; q++) {
        own_factors[q] = factors[q];
        UNROLL for (int v = 0; v < vectors; v++) held[q][v] = load_vf(sums[q] + at + v * LANES);
    }
    const char *row = rows->first + (are_halves ? 2 : 4) * at;
    const size_t count = rows->count, stride = rows->stride;
    size_t i = 0;
    for (; i + ROWS_AT_ONCE <= count; i += ROWS_AT_ONCE) {
        if (are_halves || queries < HELD_QUERIES) fetch_ahead(ahead); /* a prompt does not wait for memory */
        UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++, row += stride)
            add_row(queries, vectors, are_halves, row, own_factors, i + r, held);
    }
    for (; i < count; i++, row += stride) add_row(queries, vectors, are_halves, row, own_factors, i, held);
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < vectors; v++) store_vf(sums[q] + at + v * LANES, held[q][v]);
}

INLINE void add_to_few(int queries, bool are_halves, float *const *sums, const float *const *factors,
                       const row_block *rows, lookahead *ahead) {
    const int vectors = queries <= 2 || LANES == 16 ? MOST_HELD_VECTORS : 2, width = rows->width;
    int at = 0;
    for (; at + vectors * LANES <= width; at += vectors * LANES)
        add_to_held(queries, vectors, are_halves, at, sums, factors, rows, ahead);
    for (; at + LANES <= width; at += LANES) add_to_held(queries, 1, are_halves, at, sums, factors, rows, ahead);
    for (int q = 0; !are_halves && at < width && q < queries; q++) {
        for (int i = 0; i < rows->count; i++) {
            const float *row = (const float *)(rows->first + i * rows->stride);
            MAP(sums[q] + at, width - at, AT(sums[q] + at) + AT(row + at) * factors[q][i]);
        }
    }
}

/* Each count of queries gets loops of its own. */
INLINE void add_to_all(int queries, bool are_halves, float *const *sums, const float *const *factors,
                       const row_block *rows, lookahead *ahead) {
    for (; queries >= HELD_QUERIES; queries -= HELD_QUERIES, sums += HELD_QUERIES, factors += HELD_QUERIES)
        add_to_few(HELD_QUERIES, are_halves, sums, factors, rows, ahead);
    if (queries == 3) add_to_few(3, are_halves, sums, factors, rows, ahead);
    if (queries == 2) add_to_few(2, are_halves, sums, factors, rows, ahead);
    if (queries == 1) add_to_few(1, are_halves, sums, factors, rows, ahead);
}

/* sums[q] += factors[q][i] * row i, for each query q. */
static void add_weighted_rows(int queries, float *const *sums, const float *const *factors, const row_block *rows,
                              lookahead *ahead) {
    if (rows->are_halves) add_to_all(queries, true, sums, factors, rows, ahead);
    else add_to_all(queries, false, sums, factors, rows, ahead);
}

#endif
