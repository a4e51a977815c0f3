/* The vector dequantizers. Each unpacks 16 bytes at once to 16 signed values, then widens and scales them. */
#include "common/blocks.h"
#include "parity_kernels.h"
#include "ref/decode_grids.h"
#include "simd.h"

/* The `width`-bit fields of 16 elements from e on. They are spread over runs of `run` bytes: first the lowest
 * field of each byte, and so on. */
INLINE bytes16 fields(const uint8_t *bytes, unsigned width, unsigned run, unsigned e) {
    unsigned per_byte = 8 / width;
    words4 words = (words4)load_16(bytes + e / (run * per_byte) * run + e % run);
    return (bytes16)(words >> e / run % per_byte * width) & (uint8_t)((1 << width) - 1);
}

INLINE bytes16 nibbles(const uint8_t *low, unsigned e) { return fields(low, 4, 16, e); }
INLINE bytes16 moved_up(bytes16 small, int bits) { return (bytes16)((words4)small << bits); }

INLINE bytes16 five_bit_codes(const uint8_t *low, const uint8_t *high, unsigned e) {
    const bytes16 byte = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
    const bytes16 bit = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    bytes16 spread = look_up16((bytes16)(words4){load_u32(high)}, byte + (uint8_t)(e / 8));
    return nibbles(low, e) | ((bytes16)((spread & bit) == bit) & 16);
}

INLINE void put(float *dst, bytes16 values, float d) {
    UNROLL for (int p = 0; p < PARTS; p++) store_vf(dst + p * LANES, d * to_floats(widen(values, p)));
}

/* Subtracting a min is adding its negation, in every bit. */
INLINE void put_plus(float *dst, bytes16 values, float d, float offset) {
    UNROLL for (int p = 0; p < PARTS; p++) store_vf(dst + p * LANES, d * to_floats(widen(values, p)) + offset);
}

/* Each of these writes the elements e to e + 15 of block b, whose scale is d. */
INLINE void put_q4_0(const block_q4_0 *b, float d, unsigned e, float *dst) { put(dst, nibbles(b->low, e) - 8, d); }

INLINE void put_q4_1(const block_q4_1 *b, float d, unsigned e, float *dst) {
    put_plus(dst, nibbles(b->low, e), d, half_at(b->m));
}

INLINE void put_q5_0(const block_q5_0 *b, float d, unsigned e, float *dst) {
    put(dst, five_bit_codes(b->low, b->high, e) - 16, d);
}

INLINE void put_q5_1(const block_q5_1 *b, float d, unsigned e, float *dst) {
    put_plus(dst, five_bit_codes(b->low, b->high, e), d, half_at(b->m));
}

INLINE void put_q8_0(const block_q8_0 *b, float d, unsigned e, float *dst) { put(dst, load_16(b->codes + e), d); }

INLINE void put_iq4_nl(const block_iq4_nl *b, float d, unsigned e, float *dst) {
    put(dst, look_up16(load_16(IQ4_VALUES), nibbles(b->low, e)), d);
}

INLINE void put_mxfp4(const block_mxfp4 *b, float d, unsigned e, float *dst) {
    put(dst, look_up16(load_16(MXFP4_VALUES), nibbles(b->low, e)), d);
}

INLINE void put_q2_k(const block_q2_k *b, float d, unsigned e, float *dst) {
    int both = b->scales[e / 16];
    put_plus(dst, fields(b->low, 2, 32, e), d * (float)(both & 15), -(half_at(b->dmin) * (float)(both >> 4)));
}

INLINE void put_q3_k(const block_q3_k *b, float d, unsigned e, float *dst) {
    bytes16 codes = fields(b->low, 2, 32, e) | moved_up(fields(b->high, 1, 32, e), 2);
    put(dst, codes - 4, d * (float)q3_k_scale(b->scales, e / 16));
}

INLINE void put_with_min(float *dst, bytes16 codes, float d, float dmin, const uint8_t *scales, int j) {
    put_plus(dst, codes, d * (float)q4_k_scale(scales, j), -(dmin * (float)q4_k_min(scales, j)));
}

INLINE void put_q4_k(const block_q4_k *b, float d, unsigned e, float *dst) {
    put_with_min(dst, fields(b->low, 4, 32, e), d, half_at(b->dmin), b->scales, e / 32);
}

INLINE void put_q5_k(const block_q5_k *b, float d, unsigned e, float *dst) {
    bytes16 codes = fields(b->low, 4, 32, e) | moved_up(fields(b->high, 1, 32, e), 4);
    put_with_min(dst, codes, d, half_at(b->dmin), b->scales, e / 32);
}

INLINE void put_q6_k(const block_q6_k *b, float d, unsigned e, float *dst) {
    bytes16 codes = fields(b->low, 4, 64, e) | moved_up(fields(b->high, 2, 32, e), 4);
    put(dst, codes - 32, d * (float)b->scales[e / 16]);
}

INLINE void put_iq4_xs(const block_iq4_xs *b, float d, unsigned e, float *dst) {
    put(dst, look_up16(load_16(IQ4_VALUES), nibbles(b->low, e)), d * (float)iq4_xs_scale(b, e / 32));
}

/* `restrict` lets the two halves of 32 elements share their loads and scales. */
#define DEFINE_DEQUANT(W, ELEMENTS, scale)                                       \
    void dequant_##W(const void *restrict src, float *restrict dst, int64_t n) { \
        for (const block_##W *b = src; n >= ELEMENTS; n -= ELEMENTS, b++) {      \
            float d = scale;                                                     \
            for (unsigned j = 0; j < ELEMENTS / 32; j++, dst += 32) {            \
                prefetch(ahead_of(dst), 32 * sizeof *dst);                       \
                put_##W(b, d, 32 * j, dst);                                      \
                put_##W(b, d, 32 * j + 16, dst + 16);                            \
            }                                                                    \
        }                                                                        \
    }
DEFINE_DEQUANT(q4_0, 32, half_at(b->d))
DEFINE_DEQUANT(q4_1, 32, half_at(b->d))
DEFINE_DEQUANT(q5_0, 32, half_at(b->d))
DEFINE_DEQUANT(q5_1, 32, half_at(b->d))
DEFINE_DEQUANT(q8_0, 32, half_at(b->d))
DEFINE_DEQUANT(iq4_nl, 32, half_at(b->d))
DEFINE_DEQUANT(mxfp4, 32, mxfp4_scale(b->exponent))
DEFINE_DEQUANT(q2_k, 256, half_at(b->d))
DEFINE_DEQUANT(q3_k, 256, half_at(b->d))
DEFINE_DEQUANT(q4_k, 256, half_at(b->d))
DEFINE_DEQUANT(q5_k, 256, half_at(b->d))
DEFINE_DEQUANT(q6_k, 256, half_at(b->d))
DEFINE_DEQUANT(iq4_xs, 256, half_at(b->d))

/* These types spend their time on scalar decoding. `scale` is that of the 16 elements from 16 * j on. */
#define DEFINE_AFTER_DECODING(W, ELEMENTS, scale)                                                       \
    void dequant_##W(const void *src, float *dst, int64_t n) {                                          \
        for (const block_##W *b = src; n >= ELEMENTS; n -= ELEMENTS, b++) {                             \
            decoded_block w;                                                                            \
            decode_##W(b, &w);                                                                          \
            for (int j = 0; j < ELEMENTS / 16; j++, dst += 16) put(dst, load_16(w.values + 16 * j), scale); \
        }                                                                                               \
    }
DEFINE_AFTER_DECODING(nvfp4, 64, w.float_scales[j])
DEFINE_AFTER_DECODING(q1_0, 128, w.d)
DEFINE_AFTER_DECODING(q2_0, 64, w.d)
DEFINE_AFTER_DECODING(tq1_0, 256, w.d)
DEFINE_AFTER_DECODING(tq2_0, 256, w.d)
DEFINE_AFTER_DECODING(iq1_s, 256, w.d * (float)w.scales[j] * 0.125f)
DEFINE_AFTER_DECODING(iq1_m, 256, w.d * (float)w.scales[j] * 0.125f)
DEFINE_AFTER_DECODING(iq2_xxs, 256, w.d * (float)w.scales[j] * 0.125f)
DEFINE_AFTER_DECODING(iq2_xs, 256, w.d * (float)w.scales[j] * 0.125f)
DEFINE_AFTER_DECODING(iq2_s, 256, w.d * (float)w.scales[j] * 0.125f)
DEFINE_AFTER_DECODING(iq3_xxs, 256, w.d * (float)w.scales[j] * 0.25f)
DEFINE_AFTER_DECODING(iq3_s, 256, w.d * (float)w.scales[j])
