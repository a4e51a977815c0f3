/* The vector quantizers. Magnitudes are compared as integers, which order as the floats do. */
#include "common/blocks.h"
#include "parity_kernels.h"
#include "simd.h"

INLINE vi round_ties_away(vf v) {
    /* With exactly 0.5, the sum for the float just below 0.5 would round up to 1. */
    vf almost_half = (vf)(((vi)v & INT32_MIN) | (int32_t)bits_of(0x1.fffffep-2f));
    return __builtin_convertvector(v + almost_half, vi);
}

/* Floats near 1.5 * 2^23 are whole numbers, so the addition does the rounding. */
INLINE vi round_ties_even(vf v) { return (vi)((vu)(v + 0x1.8p23f) - bits_of(0x1.8p23f)); }

/* Writes 16 codes and returns their sum. */
INLINE int encode_16(const float *x, float multiplier, bool ties_away, int8_t *codes) {
    vi parts[PARTS];
    UNROLL for (int p = 0; p < PARTS; p++) {
        vf scaled = load_vf(x + p * LANES) * multiplier;
        parts[p] = ties_away ? round_ties_away(scaled) : round_ties_even(scaled);
    }
    bytes16 bytes = narrow(parts);
    store_16(codes, bytes);
    return sum_bytes(bytes);
}

/* Writes the codes and the scale, and returns the sum that the block stands for. */
INLINE float encode_32(const float *x, int8_t *codes, uint8_t *scale) {
    vi largest = {0};
    UNROLL for (int e = 0; e < 32; e += LANES) largest = max_lanes(largest, load_vi(x + e) & INT32_MAX);
    float d = float_of(largest_lane(largest)) / 127;
    float inverse = d != 0 ? 1 / d : 0;
    store_u16(scale, float_to_half(d));
    return (float)(encode_16(x, inverse, true, codes) + encode_16(x + 16, inverse, true, codes + 16)) * d;
}

void quant_q8_0(const float *src, void *dst, int64_t n) {
    for (block_q8_0 *b = dst; n >= 32; n -= 32, src += 32, b++) encode_32(src, b->codes, b->d);
}

void quant_q8_1(const float *src, void *dst, int64_t n) {
    for (block_q8_1 *b = dst; n >= 32; n -= 32, src += 32, b++)
        store_u16(b->sum, float_to_half(encode_32(src, b->codes, b->d)));
}

static float first_largest_of_256(const float *x) {
    vi positives = {0}, negatives = {0};
    for (int e = 0; e < 256; e += LANES) {
        positives = max_lanes(positives, load_vi(x + e));
        negatives = max_lanes(negatives, load_vi(x + e) ^ INT32_MIN);
    }
    uint32_t positive = largest_lane(positives), negative = largest_lane(negatives);
    if (positive != negative) return positive > negative ? float_of(positive) : -float_of(negative);
    while ((bits_of(*x) & INT32_MAX) != positive) x++;
    return *x;
}

void quant_q8_k(const float *src, void *dst, int64_t n) {
    for (block_q8_k *b = dst; n >= 256; n -= 256, src += 256, b++) {
        float largest = first_largest_of_256(src);
        float multiplier = largest != 0 ? -127 / largest : 0;
        store_f32(b->d, largest != 0 ? 1 / multiplier : 0);
        for (int j = 0; j < 16; j++)
            store_u16(b->bsums[j], (uint16_t)encode_16(src + 16 * j, multiplier, false, b->codes + 16 * j));
    }
}
