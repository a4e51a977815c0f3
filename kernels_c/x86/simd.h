/* The primitives of vector/types.h for x86. What depends on the vector's width is in the three files below. */
#ifndef PARITY_SIMD_H
#define PARITY_SIMD_H

#include <immintrin.h>

#define BYTE_BIAS 128
#if defined(__AVX512VNNI__) || defined(PARITY_MODEL_VNNI)
#define HAS_DOT4 1
#else
#define HAS_DOT4 0
#endif

#if defined(__AVX512BW__)
#include "x86/avx512.h"
#elif defined(__AVX2__)
#include "x86/avx2.h"
#else
#include "x86/avx.h"
#endif

#if defined(__AMX_INT8__) || defined(__AMXINT8__) /* the second is older Clang's spelling */
#define HAS_TILES 1
#include "x86/amx.h"
#else
#define HAS_TILES 0
#endif

/* In each int16, the sum of two products of an unsigned and a signed byte. It saturates; callers stay below. */
INLINE vi byte_pairs(vi u, vi s) { return (vi)MM(maddubs_epi16)((native)u, (native)s); }
INLINE vi int16_pairs(vi a, vi b) { return (vi)MM(madd_epi16)((native)a, (native)b); }

#ifdef __AVX512VNNI__
/* In assembly because GCC 12 copies the accumulator around each of these intrinsics. */
INLINE vi dot4(vi acc, vi w, const int8_t *x, int word) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(acc) : "v"(w), "v"(splat_word(x, word)));
    return acc;
}

INLINE vi dot2(vi acc, vi a, vi b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
    return acc;
}
#else
INLINE vi dot2(vi acc, vi a, vi b) { return acc + int16_pairs(a, b); }
#endif

#ifdef PARITY_MODEL_VNNI
/* vpdpbusd, from the even and the odd bytes widened to int16. */
INLINE vi dot4(vi acc, vi w, const int8_t *x, int word) {
    vi16 s = (vi16)splat_word(x, word);
    acc = dot2(acc, (vi)((vu16)w & 255), (vi)((vi16)((vu16)s << 8) >> 8));
    return dot2(acc, (vi)((vu16)w >> 8), (vi)(s >> 8));
}
#endif

/* Stops the compiler from regrouping a sum, which would keep all of its terms in registers at once. */
INLINE vi in_order(vi sum) {
    __asm__("" : "+v"(sum));
    return sum;
}

INLINE vi add_pairs(vi sum, vi pairs, bool first) { return first ? pairs : in_order((vi)((vi16)sum + (vi16)pairs)); }

/* Pairs are summed in int16 for as many words as cannot overflow. Whole bytes go as two nibbles. */
INLINE vi dot32(vi acc, const vi w[8], const int8_t *x, int max_code) {
    vi low = {0}, high = {0};
    int words = max_code <= 15 ? 8 : max_code <= 31 ? 4 : 2;
    UNROLL for (int i = 0; i < 8; i++) {
        vi shared = splat_word(x, i);
        if (max_code > 63) {
            low = add_pairs(low, byte_pairs(w[i] & each_byte(15), shared), i == 0);
            high = add_pairs(high, byte_pairs(shift_right(w[i], 4) & each_byte(15), shared), i == 0);
        } else {
            low = add_pairs(low, byte_pairs(w[i], shared), i % words == 0);
            if (i % words == words - 1) acc = dot2(acc, low, splat(0x00010001));
        }
    }
    return max_code > 63 ? dot2(dot2(acc, low, splat(0x00010001)), high, splat(0x00100010)) : acc;
}

INLINE vi scaled_dot(vi acc, vi w, const int8_t *x, int word, vi scales, scaled_kind kind) {
    vi shared = splat_word(x, word);
    return in_order(dot2(acc, kind == SIGNED_TWO_SCALES ? byte_pairs(shared, w) : byte_pairs(w, shared), scales));
}

INLINE void load_columns(const uint8_t *rows, size_t stride, vi out[4]) {
    native r[4];
    UNROLL for (int i = 0; i < 4; i++) r[i] = load_spaced(rows + i * stride, 4 * stride);
    native low01 = MM(unpacklo_epi32)(r[0], r[1]), high01 = MM(unpackhi_epi32)(r[0], r[1]);
    native low23 = MM(unpacklo_epi32)(r[2], r[3]), high23 = MM(unpackhi_epi32)(r[2], r[3]);
    out[0] = (vi)MM(unpacklo_epi64)(low01, low23);
    out[1] = (vi)MM(unpackhi_epi64)(low01, low23);
    out[2] = (vi)MM(unpacklo_epi64)(high01, high23);
    out[3] = (vi)MM(unpackhi_epi64)(high01, high23);
}

INLINE vi look_up(bytes16 table, vi indices) { return (vi)MM(shuffle_epi8)(repeat_16(table), (native)indices); }
INLINE bytes16 look_up16(bytes16 table, bytes16 indices) {
    return (bytes16)_mm_shuffle_epi8((__m128i)table, (__m128i)indices);
}

INLINE vi max_lanes(vi a, vi b) { return (vi)MM(max_epi32)((native)a, (native)b); }

INLINE int largest_lane(vi v) {
    __m128i four = largest_four(v), two = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32(two, 0xb1)));
}

INLINE int sum_bytes(bytes16 bytes) {
    __m128i halves = _mm_sad_epu8((__m128i)(bytes ^ 128), _mm_setzero_si128());
    return _mm_cvtsi128_si32(_mm_add_epi32(halves, _mm_unpackhi_epi64(halves, halves))) - 16 * 128;
}

#ifdef __F16C__
INLINE float half_at(const void *p) { return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(load_u16(p)))); }
#else
#include "vector/soft_halves.h"
#endif

#endif
