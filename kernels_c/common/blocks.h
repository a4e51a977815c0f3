/* GGUF's block layouts. Every field is an array of bytes, so a block may lie at any address. */
#ifndef PARITY_BLOCKS_H
#define PARITY_BLOCKS_H

#include <stddef.h>
#include <stdint.h>

#include "common/exact.h"

/* Each weight type, its activation type, and the elements in a block of either. */
#define FOR_EACH_WEIGHT_TYPE(DO) \
    DO(q4_0, q8_0, 32)           \
    DO(q4_1, q8_1, 32)           \
    DO(q5_0, q8_0, 32)           \
    DO(q5_1, q8_1, 32)           \
    DO(q8_0, q8_0, 32)           \
    DO(iq4_nl, q8_0, 32)         \
    DO(mxfp4, q8_0, 32)          \
    DO(q2_k, q8_k, 256)          \
    DO(q3_k, q8_k, 256)          \
    DO(q4_k, q8_k, 256)          \
    DO(q5_k, q8_k, 256)          \
    DO(q6_k, q8_k, 256)          \
    DO(iq4_xs, q8_k, 256)

/* d, dmin, m and sum are halves, except Q8_K's d, a float. `low` and `high` hold a code's low and high bits. */
typedef struct { uint8_t d[2], low[16]; } block_q4_0;
typedef struct { uint8_t d[2], m[2], low[16]; } block_q4_1;
typedef struct { uint8_t d[2], high[4], low[16]; } block_q5_0;
typedef struct { uint8_t d[2], m[2], high[4], low[16]; } block_q5_1;
typedef struct { uint8_t d[2]; int8_t codes[32]; } block_q8_0;
typedef struct { uint8_t d[2], sum[2]; int8_t codes[32]; } block_q8_1;
typedef struct { uint8_t d[2], low[16]; } block_iq4_nl;
typedef struct { uint8_t exponent, low[16]; } block_mxfp4;
typedef struct { uint8_t scales[16], low[64], d[2], dmin[2]; } block_q2_k;
typedef struct { uint8_t high[32], low[64], scales[12], d[2]; } block_q3_k;
typedef struct { uint8_t d[2], dmin[2], scales[12], low[128]; } block_q4_k;
typedef struct { uint8_t d[2], dmin[2], scales[12], high[32], low[128]; } block_q5_k;
typedef struct { uint8_t low[128], high[64]; int8_t scales[16]; uint8_t d[2]; } block_q6_k;
typedef struct { uint8_t d[2], scales_high[2], scales_low[4], low[128]; } block_iq4_xs;
typedef struct { uint8_t d[4]; int8_t codes[256]; uint8_t bsums[16][2]; } block_q8_k;

static const int8_t IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
/* Twice the E2M1 values, to make them integers. The scale is halved to match. */
static const int8_t MXFP4_VALUES[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* The sub-block scales and mins that span bytes. `j` counts sub-blocks. */
static inline int q3_k_scale(const uint8_t *scales, int j) {
    return ((scales[j % 8] >> j / 8 * 4 & 15) | (scales[8 + j % 4] >> j / 4 * 2 & 3) << 4) - 32;
}

static inline int q4_k_scale(const uint8_t *scales, int j) {
    return j < 4 ? scales[j] & 63 : (scales[j + 4] & 15) | scales[j - 4] >> 6 << 4;
}

static inline int q4_k_min(const uint8_t *scales, int j) {
    return j < 4 ? scales[j + 4] & 63 : scales[j + 4] >> 4 | scales[j] >> 6 << 4;
}

static inline int iq4_xs_scale(const block_iq4_xs *b, int j) {
    return ((b->scales_low[j / 2] >> j % 2 * 4 & 15) | (b->scales_high[j / 4] >> j % 4 * 2 & 3) << 4) - 32;
}

#endif
