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

INLINE void encode_16(const float *x, float multiplier, bool ties_away, int8_t *codes) {
    vi parts[PARTS];
    prefetch(ahead_of(x), 16 * sizeof *x);
    UNROLL for (int p = 0; p < PARTS; p++) {
        vf scaled = load_vf(x + p * LANES) * multiplier;
        parts[p] = ties_away ? round_ties_away(scaled) : round_ties_even(scaled);
    }
    store_16(codes, narrow(parts));
}

/* Lane r is the sum of the 16 codes at codes + r * stride. */
INLINE vi sums_of_16(const int8_t *codes, size_t stride) {
    vi words[4];
    vi16 halves = {0};
    load_columns((const uint8_t *)codes, stride, words);
    UNROLL for (int i = 0; i < 4; i++) halves += ((vi16)((vu16)words[i] << 8) >> 8) + ((vi16)words[i] >> 8);
    return low_int16((vi)halves) + ((vi)halves >> 16);
}

INLINE int largest_of_32(const float *x) {
    vi largest = load_vi(x) & INT32_MAX;
    UNROLL for (int e = LANES; e < 32; e += LANES) largest = max_lanes(largest, load_vi(x + e) & INT32_MAX);
    return largest_lane(largest);
}

/* Q8_0 and Q8_1, a batch of blocks at a time: their scales share divisions, and no block waits for its own. */
INLINE void encode_32s(const float *x, uint8_t *out, size_t blocks, bool with_sums) {
    enum { BATCH = 32 };
    size_t bytes = with_sums ? sizeof(block_q8_1) : sizeof(block_q8_0);
    for (size_t count; (count = smaller(blocks, BATCH)); blocks -= count, x += 32 * count, out += bytes * count) {
        int32_t largest[BATCH] = {0}, sums[BATCH] = {0};
        float scales[BATCH], inverses[BATCH];
        uint16_t halves[BATCH];
        for (size_t b = 0; b < count; b++) largest[b] = largest_of_32(x + 32 * b);
        for (size_t b = 0; b < count; b += LANES) {
            vf d = load_vf(largest + b) / 127;
            store_vf(scales + b, d);
            store_vi(inverses + b, (vi)(1 / d) & (d != 0));
            store_halves(halves + b, d);
        }
        for (size_t b = 0; b < count; b++) {
            int8_t *codes = (int8_t *)out + (b + 1) * bytes - 32;
            store_u16(out + b * bytes, halves[b]);
            UNROLL for (int e = 0; e < 32; e += 16) encode_16(x + 32 * b + e, inverses[b], true, codes + e);
            if (with_sums) sums[b] = sum_bytes(load_16(codes), load_16(codes + 16));
        }
        if (!with_sums) continue;
        for (size_t b = 0; b < count; b += LANES)
            store_halves(halves + b, to_floats(load_vi(sums + b)) * load_vf(scales + b));
        for (size_t b = 0; b < count; b++) store_u16(((block_q8_1 *)out)[b].sum, halves[b]);
    }
}

void quant_q8_0(const float *src, void *dst, int64_t n) { encode_32s(src, dst, (size_t)n / 32, false); }
void quant_q8_1(const float *src, void *dst, int64_t n) { encode_32s(src, dst, (size_t)n / 32, true); }

static float first_largest_of_256(const float *x) {
    vi positives[2] = {0}, negatives[2] = {0};
    UNROLL for (int i = 0; i < 256 / LANES; i++) {
        positives[i % 2] = max_lanes(positives[i % 2], load_vi(x + i * LANES));
        negatives[i % 2] = max_lanes(negatives[i % 2], load_vi(x + i * LANES) ^ INT32_MIN);
    }
    uint32_t positive = largest_lane(max_lanes(positives[0], positives[1]));
    uint32_t negative = largest_lane(max_lanes(negatives[0], negatives[1]));
    /* No branch on the sign, which would be a coin toss. */
    uint32_t is_negative = negative > positive;
    if (positive != negative) return float_of((positive ^ ((positive ^ negative) & -is_negative)) | is_negative << 31);
    while ((bits_of(*x) & INT32_MAX) != positive) x++;
    return *x;
}

/* A batch of blocks at a time, so that none waits for its own largest element and division. */
void quant_q8_k(const float *src, void *dst, int64_t n) {
    enum { BATCH = 4 }; /* what encode_16 prefetches */
    block_q8_k *out = dst;
    for (size_t blocks = (size_t)n / 256, count; (count = smaller(blocks, BATCH)); blocks -= count, out += count) {
        float multipliers[BATCH];
        for (size_t b = 0; b < count; b++) {
            float largest = first_largest_of_256(src + 256 * b);
            multipliers[b] = largest != 0 ? -127 / largest : 0;
            store_f32(out[b].d, largest != 0 ? 1 / multipliers[b] : 0);
        }
        for (size_t b = 0; b < count; b++, src += 256)
            UNROLL for (int j = 0; j < 256; j += 16) encode_16(src + j, multipliers[b], false, out[b].codes + j);
        for (size_t b = 0; b < count; b++)
            for (int j = 0; j < 16; j += LANES)
                store_u16s(out[b].bsums[j], sums_of_16(out[b].codes + 16 * j, 16) & 0xffff);
    }
}
