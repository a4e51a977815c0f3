/* The primitives of vector/types.h for AArch64 NEON, with or without the dot-product and i8mm extensions. */
#ifndef PARITY_SIMD_H
#define PARITY_SIMD_H

#include <arm_neon.h>

#define LANES 4
#define BYTE_BIAS 0
#define HAS_TILES 0
#ifdef __ARM_FEATURE_DOTPROD
#define HAS_DOT4 1
#else
#define HAS_DOT4 0
#endif
#ifdef __ARM_FEATURE_MATMUL_INT8
#define PAIRS_TOKENS 1
#endif
#define PANELS(max_code) (HAS_DOT4 ? 2 : 1)
#define TOKEN_STEP(max_code) LANE_STEP
#define LANE_STEP (HAS_DOT4 ? 4 : 1)
#define TO_DOUBLES vcvt_f64_f32
#include "vector/types.h"

#if HAS_DOT4
INLINE vi dot4(vi acc, vi w, const int8_t *x, int word) {
    int8x16_t four_words = vld1q_s8(x + word / 4 * 16);
    switch (word % 4) { /* the lane must be a literal */
    case 0: return vdotq_laneq_s32(acc, (int8x16_t)w, four_words, 0);
    case 1: return vdotq_laneq_s32(acc, (int8x16_t)w, four_words, 1);
    case 2: return vdotq_laneq_s32(acc, (int8x16_t)w, four_words, 2);
    default: return vdotq_laneq_s32(acc, (int8x16_t)w, four_words, 3);
    }
}

typedef struct { vi total; } running_dot;

INLINE running_dot add_word(running_dot dot, vi w, const int8_t *x, int word, int last, int max_code) {
    return (void)last, (void)max_code, (running_dot){dot4(dot.total, w, x, word)};
}
#else
/* Products are summed in int16 for as many words as cannot overflow; lanes 0 and 1 in `low`, 2 and 3 in `high`. */
typedef struct {
    vi total, low_total, high_total;
    int16x8_t low, high;
} running_dot;

INLINE running_dot add_word(running_dot dot, vi w, const int8_t *x, int word, int last, int max_code) {
    int words = max_code <= 31 ? 8 : max_code <= 63 ? 4 : 1;
    int8x16_t codes = (int8x16_t)w, shared = (int8x16_t)splat_word(x, word);
    int8x8_t low_codes = vget_low_s8(codes), low_shared = vget_low_s8(shared);
    dot.low = word % words ? vmlal_s8(dot.low, low_codes, low_shared) : vmull_s8(low_codes, low_shared);
    dot.high = word % words ? vmlal_high_s8(dot.high, codes, shared) : vmull_high_s8(codes, shared);
    if (word % words == words - 1 || word == last) {
        dot.low_total = vpadalq_s16(dot.low_total, dot.low);
        dot.high_total = vpadalq_s16(dot.high_total, dot.high);
    }
    if (word == last) dot.total += vpaddq_s32(dot.low_total, dot.high_total);
    return dot;
}

INLINE vi byte_pairs(vi w, const int8_t *x, int word) {
    int8x16_t codes = (int8x16_t)w, shared = (int8x16_t)splat_word(x, word);
    return (vi)vpaddq_s16(vmull_s8(vget_low_s8(codes), vget_low_s8(shared)), vmull_high_s8(codes, shared));
}

INLINE vi dot4(vi acc, vi w, const int8_t *x, int word) { return vpadalq_s16(acc, (int16x8_t)byte_pairs(w, x, word)); }
#endif

#ifdef PAIRS_TOKENS
INLINE vi low_halves(vi a, vi b) { return (vi)vzip1q_s64((int64x2_t)a, (int64x2_t)b); }
INLINE vi high_halves(vi a, vi b) { return (vi)vzip2q_s64((int64x2_t)a, (int64x2_t)b); }

/* One smmla takes eight codes of two tokens and of two rows, and adds to their four dots: the first token's two, and
 * then the second's. So lanes 0 and 1 are summed in one vector, and lanes 2 and 3 in another. */
INLINE void add_strips_of_two(running_dot *first, running_dot *second, const vi w[8], const int8_t *x, const int8_t *y) {
    int32x4_t low = low_halves(first->total, second->total), high = high_halves(first->total, second->total);
    UNROLL for (int i = 0; i < 8; i += 2) {
        vi from_x = load_vi(x + i / 4 * 16), from_y = load_vi(y + i / 4 * 16);
        int8x16_t tokens = (int8x16_t)(i % 4 ? high_halves(from_x, from_y) : low_halves(from_x, from_y));
        low = vmmlaq_s32(low, tokens, (int8x16_t)vzip1q_s32(w[i], w[i + 1]));
        high = vmmlaq_s32(high, tokens, (int8x16_t)vzip2q_s32(w[i], w[i + 1]));
    }
    first->total = low_halves(low, high), second->total = high_halves(low, high);
}
#endif

INLINE vi dot2(vi acc, vi a, vi b) {
    int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    return acc + vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
}

INLINE vi scaled_dot(vi acc, vi w, const int8_t *x, int word, vi scales, int zero_point) {
    w = subtract_bytes(w, zero_point);
#if HAS_DOT4
    acc += dot4(splat(0), w & 0xffff, x, word) * low_int16(scales);
    return acc + dot4(splat(0), w & ~0xffff, x, word) * (scales >> 16);
#else
    return dot2(acc, byte_pairs(w, x, word), scales);
#endif
}

INLINE vi two_scaled_dots(vi acc, const vi *w, const int8_t *x, int word, vi scales) {
    acc += dot4(splat(0), w[word], x, word) * low_int16(scales);
    return acc + dot4(splat(0), w[word + 2], x, word + 2) * (scales >> 16);
}

INLINE void load_columns(const uint8_t *rows, size_t stride, vi out[4]) {
    int32x4_t r[4];
    UNROLL for (int i = 0; i < 4; i++) r[i] = load_vi(rows + i * stride);
    int32x4x2_t even = vzipq_s32(r[0], r[2]), odd = vzipq_s32(r[1], r[3]);
    UNROLL for (int i = 0; i < 2; i++) {
        out[2 * i] = vzip1q_s32(even.val[i], odd.val[i]);
        out[2 * i + 1] = vzip2q_s32(even.val[i], odd.val[i]);
    }
}

INLINE bytes16 look_up16(bytes16 table, bytes16 indices) { return vqtbl1q_u8(table, indices); }
INLINE vi look_up(bytes16 table, vi indices) { return (vi)look_up16(table, (bytes16)indices); }

INLINE vi widen(bytes16 bytes, int part) {
    int16x8_t half = part < 2 ? vmovl_s8(vget_low_s8((int8x16_t)bytes)) : vmovl_high_s8((int8x16_t)bytes);
    return part % 2 ? vmovl_high_s16(half) : vmovl_s16(vget_low_s16(half));
}

INLINE bytes16 narrow(const vi parts[PARTS]) {
    return vuzp1q_u8((uint8x16_t)vuzp1q_s16((int16x8_t)parts[0], (int16x8_t)parts[1]),
                     (uint8x16_t)vuzp1q_s16((int16x8_t)parts[2], (int16x8_t)parts[3]));
}

INLINE vi load_u16s(const void *p) { return (vi)vmovl_u16((uint16x4_t)vld1_u8(p)); }
INLINE void store_u16s(void *p, vi v) { vst1_u8(p, (uint8x8_t)vmovn_s32(v)); }
INLINE vf load_halves(const void *p) { return vcvt_f32_f16((float16x4_t)vld1_u8(p)); }
INLINE void store_halves(void *p, vf v) { vst1_u8(p, (uint8x8_t)vcvt_f16_f32(v)); }
INLINE float half_at(const void *p) { __fp16 half; memcpy(&half, p, sizeof half); return half; }

INLINE vi max_lanes(vi a, vi b) { return vmaxq_s32(a, b); }
INLINE bool any_lane(vi condition) { return vminvq_s32(condition); }
INLINE int largest_lane(vi v) { return vmaxvq_s32(v); }
INLINE int sum_bytes(bytes16 a, bytes16 b) { return vaddvq_s16(vpadalq_s8(vpaddlq_s8((int8x16_t)a), (int8x16_t)b)); }

#endif
