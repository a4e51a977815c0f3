/* GGUF's block layouts. Every field is an array of bytes, so a block may lie at any address. */
#ifndef PARITY_BLOCKS_H
#define PARITY_BLOCKS_H

#include <stddef.h>
#include <stdint.h>

#include "common/exact.h"

/* Each weight type, its activation type, and the elements in a block of the weights. */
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
    DO(iq4_xs, q8_k, 256)        \
    DO(nvfp4, q8_0, 64)          \
    DO(q1_0, q8_0, 128)          \
    DO(q2_0, q8_0, 64)           \
    DO(tq1_0, q8_k, 256)         \
    DO(tq2_0, q8_k, 256)         \
    DO(iq1_s, q8_k, 256)         \
    DO(iq1_m, q8_k, 256)         \
    DO(iq2_xxs, q8_k, 256)       \
    DO(iq2_xs, q8_k, 256)        \
    DO(iq2_s, q8_k, 256)         \
    DO(iq3_xxs, q8_k, 256)       \
    DO(iq3_s, q8_k, 256)

/* The blocks of X that hold so many elements, and their bytes. */
enum { LENGTH_q8_0 = 32, LENGTH_q8_1 = 32, LENGTH_q8_k = 256 };
#define BLOCKS_OF(X, elements) ((elements) / LENGTH_##X)
#define BYTES_OF(X, elements) (BLOCKS_OF(X, elements) * sizeof(block_##X))

/* What a finished sum is multiplied by. */
#define FINAL_FACTOR(W) \
    _Generic((block_##W *)0, block_iq2_xxs *: 0.125f, block_iq2_xs *: 0.125f, block_iq2_s *: 0.125f, \
             block_iq3_xxs *: 0.25f, default: 1.0f)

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
typedef struct { uint8_t scales[4], low[32]; } block_nvfp4;
typedef struct { uint8_t d[2], bits[16]; } block_q1_0;
typedef struct { uint8_t d[2], low[16]; } block_q2_0;
typedef struct { uint8_t fives[48], fours[4], d[2]; } block_tq1_0; /* bytes of five base-3 digits, and of four */
typedef struct { uint8_t low[64], d[2]; } block_tq2_0;
/* In the grid types, `low` and `high` hold an entry's index. Spare bits beside indices and signs hold scales. */
typedef struct { uint8_t d[2], low[32], high[8][2]; } block_iq1_s;
typedef struct { uint8_t low[32], high[16], scales[4][2]; } block_iq1_m;
typedef struct { uint8_t d[2]; struct { uint8_t entries[4], signs[4]; } strips[8]; } block_iq2_xxs;
typedef struct { uint8_t d[2], groups[32][2], scales[8]; } block_iq2_xs; /* a 9-bit index under 7 signs */
typedef struct { uint8_t d[2], low[32], signs[32], high[8], scales[8]; } block_iq2_s;
typedef struct { uint8_t d[2], low[64], signs[8][4]; } block_iq3_xxs;
typedef struct { uint8_t d[2], low[64], high[8], signs[32], scales[4]; } block_iq3_s;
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

static const uint8_t POWERS_OF_THREE[5] = {1, 3, 9, 27, 81};

typedef struct { unsigned byte, digit; } ternary_place;

/* TQ1_0's digits are spread over runs of 32, 16 and 4 bytes: first the leading digit of each byte, and so on. */
static inline ternary_place place_in_tq1_0(unsigned e) {
    if (e < 160) return (ternary_place){e % 32, e / 32};
    if (e < 240) return (ternary_place){32 + e % 16, (e - 160) / 16};
    return (ternary_place){48 + e % 4, (e - 240) / 4};
}

#endif
