/* Activation blocks to strips. */
#include "vector/tile.h"

INLINE int bsums_32(const block_q8_k *b, int j) { return load_i16(b->bsums[2 * j]) + load_i16(b->bsums[2 * j + 1]); }

#define DEFINE_PREPARE(name, X)                                                                           \
    void prepare_##name(const uint8_t *block, size_t stride, size_t tokens, int zero_point, strip *out) { \
        for (size_t t = 0; t < tokens; t++)                                                               \
            strips_##name((const block_##X *)(block + t * stride), zero_point, out + t, tokens);          \
    }

/* Each of these writes one token's block, to strips that are `step` apart. */
INLINE void strips_q8_0(const block_q8_0 *b, int zero_point, strip *out, size_t step) {
    (void)step;
    memcpy(out->codes, b->codes, 32);
    out->d = half_at(b->d);
    out->start = -zero_point * (sum_bytes(load_16(b->codes)) + sum_bytes(load_16(b->codes + 16)));
}

INLINE void strips_q8_1(const block_q8_1 *b, int zero_point, strip *out, size_t step) {
    (void)zero_point, (void)step;
    memcpy(out->codes, b->codes, 32);
    out->d = half_at(b->d);
    out->sum = half_at(b->sum);
}

INLINE void strips_q8_k(const block_q8_k *b, int zero_point, strip *out, size_t step) {
    for (int j = 0; j < 8; j++) {
        memcpy(out[j * step].codes, b->codes + 32 * j, 32);
        out[j * step].d = load_f32(b->d);
        out[j * step].start = -zero_point * bsums_32(b, j);
    }
}

INLINE void strips_q8_k_bsums(const block_q8_k *b, int zero_point, strip *out, size_t step) {
    strips_q8_k(b, zero_point, out, step);
    for (int j = 0; j < 8; j++) memcpy(out[j * step].bsums, &b->bsums[2 * j], 4);
}

/* Strip l gets the elements l, l + 8, ... That rotates an 8-bit index left by 5, and a perfect shuffle by 1. */
static void split_by_lane(const block_q8_k *b, uint8_t bias, strip *out, size_t step) {
    bytes16 v[16], next[16];
    UNROLL for (int i = 0; i < 16; i++) v[i] = load_16(b->codes + 16 * i) ^ bias;
    UNROLL for (int round = 0; round < 5; round++) {
        UNROLL for (int i = 0; i < 8; i++) {
            next[2 * i] = SHUFFLE16(v[i], v[i + 8], 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            next[2 * i + 1] = SHUFFLE16(v[i], v[i + 8], 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
        UNROLL for (int i = 0; i < 16; i++) v[i] = next[i];
    }
    UNROLL for (int l = 0; l < 8; l++) {
        store_16(out[l * step].codes, v[2 * l]);
        store_16(out[l * step].codes + 16, v[2 * l + 1]);
        out[l * step].d = load_f32(b->d);
    }
}

INLINE void strips_lanes_bsums(const block_q8_k *b, int zero_point, strip *out, size_t step) {
    (void)zero_point;
    split_by_lane(b, 0, out, step);
    UNROLL for (int j = 0; j < 8; j++) out[j / 2 * step].bsums[j % 2] = (int16_t)bsums_32(b, j);
}

INLINE void strips_lanes_biased(const block_q8_k *b, int zero_point, strip *out, size_t step) {
    (void)zero_point;
    split_by_lane(b, BYTE_BIAS, out, step);
}

DEFINE_PREPARE(q8_0, q8_0)
DEFINE_PREPARE(q8_1, q8_1)
DEFINE_PREPARE(q8_k, q8_k)
DEFINE_PREPARE(q8_k_bsums, q8_k)
DEFINE_PREPARE(lanes_bsums, q8_k)
DEFINE_PREPARE(lanes_biased, q8_k)
