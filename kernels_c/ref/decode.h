/* Scalar decoding of one weight block of any type into one plain form. */
#ifndef PARITY_REF_DECODE_H
#define PARITY_REF_DECODE_H

#include "common/blocks.h"
#include "common/numbers.h"

/* A decoder fills only the fields that its type has. */
typedef struct {
    float d, offset;         /* offset is m or dmin */
    int scales[16], mins[16]; /* for each 16 elements */
    float float_scales[4];    /* NVFP4's, for each 16 elements */
    int8_t values[256];
} decoded_block;

/* Byte j holds elements j and j + 16; bit e of `high` is the fifth bit of element e. */
INLINE void decode_nibbles(const uint8_t *low, uint32_t high, int zero_point, int8_t *values) {
    for (int j = 0; j < 16; j++) {
        values[j] = (int)((low[j] & 15) | (high >> j & 1) << 4) - zero_point;
        values[j + 16] = (int)(low[j] >> 4 | (high >> (j + 16) & 1) << 4) - zero_point;
    }
}

INLINE void look_up_nibbles(const uint8_t *low, const int8_t *table, int8_t *values) {
    for (int j = 0; j < 16; j++) {
        values[j] = table[low[j] & 15];
        values[j + 16] = table[low[j] >> 4];
    }
}

/* K-quants spread `width`-bit fields over runs of `run` bytes: first the lowest field of each byte, and so on. */
INLINE int field(const uint8_t *bytes, unsigned width, unsigned run, unsigned e) {
    unsigned per_byte = 8 / width;
    return bytes[e / (run * per_byte) * run + e % run] >> e / run % per_byte * width & ((1 << width) - 1);
}

static inline void decode_q4_0(const block_q4_0 *b, decoded_block *w) {
    w->d = load_half(b->d);
    decode_nibbles(b->low, 0, 8, w->values);
}

static inline void decode_q4_1(const block_q4_1 *b, decoded_block *w) {
    w->d = load_half(b->d);
    w->offset = load_half(b->m);
    decode_nibbles(b->low, 0, 0, w->values);
}

static inline void decode_q5_0(const block_q5_0 *b, decoded_block *w) {
    w->d = load_half(b->d);
    decode_nibbles(b->low, load_u32(b->high), 16, w->values);
}

static inline void decode_q5_1(const block_q5_1 *b, decoded_block *w) {
    w->d = load_half(b->d);
    w->offset = load_half(b->m);
    decode_nibbles(b->low, load_u32(b->high), 0, w->values);
}

static inline void decode_q8_0(const block_q8_0 *b, decoded_block *w) {
    w->d = load_half(b->d);
    for (int e = 0; e < 32; e++) w->values[e] = b->codes[e];
}

static inline void decode_iq4_nl(const block_iq4_nl *b, decoded_block *w) {
    w->d = load_half(b->d);
    look_up_nibbles(b->low, IQ4_VALUES, w->values);
}

static inline void decode_mxfp4(const block_mxfp4 *b, decoded_block *w) {
    w->d = mxfp4_scale(b->exponent);
    look_up_nibbles(b->low, MXFP4_VALUES, w->values);
}

static inline void decode_q2_k(const block_q2_k *b, decoded_block *w) {
    w->d = load_half(b->d);
    w->offset = load_half(b->dmin);
    for (int j = 0; j < 16; j++) {
        w->scales[j] = b->scales[j] & 15;
        w->mins[j] = b->scales[j] >> 4;
    }
    for (int e = 0; e < 256; e++) w->values[e] = field(b->low, 2, 32, e);
}

static inline void decode_q3_k(const block_q3_k *b, decoded_block *w) {
    w->d = load_half(b->d);
    for (int j = 0; j < 16; j++) w->scales[j] = q3_k_scale(b->scales, j);
    for (int e = 0; e < 256; e++) w->values[e] = field(b->low, 2, 32, e) + 4 * field(b->high, 1, 32, e) - 4;
}

static inline void decode_scales_and_mins(const uint8_t *scales, decoded_block *w) {
    for (int j = 0; j < 16; j++) {
        w->scales[j] = q4_k_scale(scales, j / 2);
        w->mins[j] = q4_k_min(scales, j / 2);
    }
}

static inline void decode_q4_k(const block_q4_k *b, decoded_block *w) {
    w->d = load_half(b->d);
    w->offset = load_half(b->dmin);
    decode_scales_and_mins(b->scales, w);
    for (int e = 0; e < 256; e++) w->values[e] = field(b->low, 4, 32, e);
}

static inline void decode_q5_k(const block_q5_k *b, decoded_block *w) {
    w->d = load_half(b->d);
    w->offset = load_half(b->dmin);
    decode_scales_and_mins(b->scales, w);
    for (int e = 0; e < 256; e++) w->values[e] = field(b->low, 4, 32, e) + 16 * field(b->high, 1, 32, e);
}

static inline void decode_q6_k(const block_q6_k *b, decoded_block *w) {
    w->d = load_half(b->d);
    for (int j = 0; j < 16; j++) w->scales[j] = b->scales[j];
    for (int e = 0; e < 256; e++) w->values[e] = field(b->low, 4, 64, e) + 16 * field(b->high, 2, 32, e) - 32;
}

static inline void decode_iq4_xs(const block_iq4_xs *b, decoded_block *w) {
    w->d = load_half(b->d);
    for (int j = 0; j < 16; j++) w->scales[j] = iq4_xs_scale(b, j / 2);
    for (int j = 0; j < 8; j++) look_up_nibbles(b->low + 16 * j, IQ4_VALUES, w->values + 32 * j);
}

static inline void decode_nvfp4(const block_nvfp4 *b, decoded_block *w) {
    for (int j = 0; j < 4; j++) w->float_scales[j] = nvfp4_scale(b->scales[j]);
    for (int e = 0; e < 64; e++) w->values[e] = MXFP4_VALUES[field(b->low, 4, 8, e)];
}

static inline void decode_q1_0(const block_q1_0 *b, decoded_block *w) {
    w->d = load_half(b->d);
    for (int e = 0; e < 128; e++) w->values[e] = 2 * field(b->bits, 1, 1, e) - 1;
}

static inline void decode_q2_0(const block_q2_0 *b, decoded_block *w) {
    w->d = load_half(b->d);
    for (int e = 0; e < 64; e++) w->values[e] = field(b->low, 2, 1, e) - 1;
}

static inline void decode_tq1_0(const block_tq1_0 *b, decoded_block *w) {
    w->d = load_half(b->d);
    for (int j = 0; j < 16; j++) w->scales[j] = 1;
    for (int e = 0; e < 256; e++) {
        ternary_place at = place_in_tq1_0(e);
        uint8_t fraction = ((const uint8_t *)b)[at.byte] * POWERS_OF_THREE[at.digit];
        w->values[e] = (fraction * 3 >> 8) - 1;
    }
}

static inline void decode_tq2_0(const block_tq2_0 *b, decoded_block *w) {
    w->d = load_half(b->d);
    for (int j = 0; j < 16; j++) w->scales[j] = 1;
    for (int e = 0; e < 256; e++) w->values[e] = field(b->low, 2, 32, e) - 1;
}

#endif
