/* Activation blocks to strips. */
#include "vector/tile.h"

INLINE int bsums_32(const block_q8_k *b, int j) { return load_i16(b->bsums[2 * j]) + load_i16(b->bsums[2 * j + 1]); }

INLINE int sum_32(const int8_t *codes) { return sum_bytes(load_16(codes), load_16(codes + 16)); }

/* What a strip's dot starts from. `sum` is that of its codes. */
INLINE int32_t dot_start(const int8_t *codes, int sum, int zero_point) {
    if (!STAYS_IN_INT16(zero_point)) return -zero_point * sum;
    const bytes16 first_pairs = (bytes16)((words4){0} + 0xffff);
    const int of_first = sum_bytes(load_16(codes) & first_pairs, load_16(codes + 16) & first_pairs);
    const int16_t starts[2] = {(int16_t)(zero_point * of_first), (int16_t)(zero_point * (sum - of_first))};
    return (int32_t)load_u32(starts);
}

/* Each of these writes one token's block, to strips that are `step` apart. */
INLINE void strips_q8_0(const block_q8_0 *b, int zero_point, strip *out, size_t step) {
    (void)step;
    memcpy(out->codes, b->codes, 32);
    out->d = half_at(b->d);
    out->start = dot_start(b->codes, sum_32(b->codes), zero_point);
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
        out[j * step].start = dot_start(b->codes + 32 * j, bsums_32(b, j), zero_point);
    }
}

INLINE void strips_q8_k_bsums(const block_q8_k *b, int zero_point, strip *out, size_t step) {
    strips_q8_k(b, zero_point, out, step);
    for (int j = 0; j < 8; j++) memcpy(out[j * step].bsums, &b->bsums[2 * j], 4);
}

INLINE void strips_q8_0_halves(const block_q8_0 *b, int zero_point, strip *out, size_t step) {
    strips_q8_0(b, zero_point, out, step);
    for (int half = 0; half < 2; half++)
        out->bsums[half] = (int16_t)sum_bytes(load_16(b->codes + 16 * half), (bytes16){0});
}

/* In each half of a strip, byte j of word i becomes element 4j + i. */
INLINE void transpose_halves(strip *out) {
    UNROLL for (int half = 0; half < 2; half++) {
        bytes16 x = load_16(out->codes + 16 * half);
        store_16(out->codes + 16 * half, SHUFFLE16(x, x, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    }
}

INLINE void strips_q8_0_transposed(const block_q8_0 *b, int zero_point, strip *out, size_t step) {
    strips_q8_0(b, 0, out, step);
    transpose_halves(out);
    out->start = dot_start(out->codes, sum_32(b->codes), zero_point);
}

INLINE void strips_q8_k_transposed(const block_q8_k *b, int zero_point, strip *out, size_t step) {
    strips_q8_k(b, 0, out, step);
    for (int j = 0; j < 8; j++, out += step) {
        transpose_halves(out);
        out->start = dot_start(out->codes, bsums_32(b, j), zero_point);
    }
}

INLINE void strips_q8_k_transposed_halves(const block_q8_k *b, int zero_point, strip *out, size_t step) {
    strips_q8_k_bsums(b, zero_point, out, step);
    for (int j = 0; j < 8; j++) transpose_halves(out + j * step);
}

/* Whether, in both eights, the bytes 0, 1, 4 and 5 sum to under 256, and so do the others. */
INLINE bool are_small(bytes16 magnitudes) {
    words4 pairs = ((words4)magnitudes & 0x00ff00ff) + ((words4)magnitudes >> 8 & 0x00ff00ff);
    return !(((pairs[0] + pairs[1]) | (pairs[2] + pairs[3])) & 0xff00ff00);
}

/* Magnitudes in one strip and sign masks in the next; `start` is the sum of the negative codes' magnitudes. */
INLINE void split_signs(const int8_t *codes, float d, strip out[2]) {
    bytes16 negatives[2];
    UNROLL for (int half = 0; half < 2; half++) {
        bytes16 x = load_16(codes + 16 * half), signs = (bytes16)((signed_bytes16)x < 0);
        bytes16 magnitudes = (x ^ signs) - signs;
        store_16(out[0].codes + 16 * half, magnitudes);
        store_16(out[1].codes + 16 * half, signs);
        out[1].is_small[half] = are_small(magnitudes);
        negatives[half] = x & signs;
    }
    out->d = d;
    out->start = -sum_bytes(negatives[0], negatives[1]);
}

INLINE void strips_q8_0_signs(const block_q8_0 *b, int zero_point, strip *out, size_t step) {
    (void)zero_point, (void)step;
    split_signs(b->codes, half_at(b->d), out);
}

INLINE void strips_q8_k_signs(const block_q8_k *b, int zero_point, strip *out, size_t step) {
    (void)zero_point;
    for (int j = 0; j < 8; j++) split_signs(b->codes + 32 * j, load_f32(b->d), out + j * step);
}

/* Strip l gets the elements l, l + 8, ... That rotates an 8-bit index left by 5, and a perfect shuffle by 1.
 * To mix sub-blocks j and j + 2, the second half of one changes places with the first half of the other. */
static void split_by_lane(const block_q8_k *b, uint8_t bias, bool mixed, strip *out, size_t step) {
    bytes16 v[16], next[16];
    int distance = mixed ? 3 : 0;
    UNROLL for (int i = 0; i < 16; i++) v[i] = load_16(b->codes + 16 * (i + (i % 2 - i / 4 % 2) * distance)) ^ bias;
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
    }
    out->d = load_f32(b->d);
}

INLINE void strips_lanes(const block_q8_k *b, int zero_point, strip *out, size_t step) {
    split_by_lane(b, 0, false, out, step);
    for (int l = 0; l < 8; l++) out[l * step].start = -zero_point * sum_32(out[l * step].codes);
}

INLINE void strips_lanes_bsums(const block_q8_k *b, int zero_point, strip *out, size_t step) {
    (void)zero_point;
    split_by_lane(b, 0, MIXES_SUB_BLOCKS, out, step);
    UNROLL for (int j = 0; j < 8; j++) out[(j / 4 * 2 + j % 2) * step].bsums[j / 2 % 2] = (int16_t)bsums_32(b, j);
}

/* A lone token gets no bias: see add_lane. */
INLINE void strips_lanes_biased(const block_q8_k *b, int zero_point, strip *out, size_t step) {
    (void)zero_point;
    split_by_lane(b, step == 1 ? 0 : BYTE_BIAS, false, out, step);
}

#define DEFINE_PREPARE(name, X, STRIPS)                                                                   \
    void prepare_##name(const uint8_t *block, size_t stride, size_t tokens, int zero_point, strip *out) { \
        for (size_t t = 0; t < tokens; t++, block += stride, out += STRIPS)                               \
            strips_##name((const block_##X *)block, zero_point, out, tokens * STRIPS);                    \
    }
DEFINE_PREPARE(q8_0, q8_0, 1)
DEFINE_PREPARE(q8_1, q8_1, 1)
DEFINE_PREPARE(q8_k, q8_k, 1)
DEFINE_PREPARE(q8_k_bsums, q8_k, 1)
DEFINE_PREPARE(q8_0_halves, q8_0, 1)
DEFINE_PREPARE(q8_0_transposed, q8_0, 1)
DEFINE_PREPARE(q8_k_transposed, q8_k, 1)
DEFINE_PREPARE(q8_k_transposed_halves, q8_k, 1)
DEFINE_PREPARE(q8_0_signs, q8_0, 2)
DEFINE_PREPARE(q8_k_signs, q8_k, 2)
DEFINE_PREPARE(lanes, q8_k, 1)
DEFINE_PREPARE(lanes_bsums, q8_k, 1)
DEFINE_PREPARE(lanes_biased, q8_k, 1)
