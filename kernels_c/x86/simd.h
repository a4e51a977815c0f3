/* The primitives of vector/types.h for x86. What depends on the vector's width is in the three files below. */
#ifndef PARITY_SIMD_H
#define PARITY_SIMD_H

#include <immintrin.h>

#define BYTE_BIAS 128
#if defined(__AVX512VNNI__)
#define VNNI(instruction) instruction " %2, %1, %0"
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
#define VNNI(instruction) "%{vex%} " instruction " %2, %1, %0" /* the assembler would choose AVX-512's encoding */
#endif
#if defined(VNNI) || defined(PARITY_MODEL_VNNI)
#define HAS_DOT4 1
#else
#define HAS_DOT4 0
#endif

/* With 16 registers, whole bytes stay in memory, which costs nothing: each is an operand of an exclusive or. */
#define PANELS(max_code) (LANES < 16 && !HAS_DOT4 && (max_code) == WHOLE_BYTE ? 4 : 2)
#define TOKEN_STEP(max_code) (HAS_DOT4 ? 4 : 4 / PANELS(max_code))
#define LANE_STEP (HAS_DOT4 ? 8 : LANES < 16 ? 2 : 4)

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

#ifdef VNNI
/* In assembly because GCC 12 copies the accumulator around each of these intrinsics. */
INLINE vi dot4(vi acc, vi w, const int8_t *x, int word) {
    __asm__(VNNI("vpdpbusd") : "+v"(acc) : "v"(w), "v"(splat_word(x, word)));
    return acc;
}

INLINE vi dot2(vi acc, vi a, vi b) {
    __asm__(VNNI("vpdpwssd") : "+v"(acc) : "v"(a), "v"(b));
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

INLINE vi add_int16(vi a, vi b) { return (vi)((vu16)a + (vu16)b); }

typedef struct { vi total, pairs; } running_dot;

/* For whole bytes and x < 0, w * x is ~w * |x| + |x|: unlike -w, that holds for -128. The strip's `start` has the sum
 * of those |x|. */
INLINE vi whole_byte_pairs(vi w, const int8_t *x, int word) {
    return byte_pairs(splat_word(x, word), w ^ splat_word(x, SIGNS_WORD + word));
}

INLINE running_dot with_pairs_added(running_dot dot) {
    dot.total = in_order(dot2(dot.total, dot.pairs, splat(0x00010001)));
    return dot;
}

INLINE running_dot add_word(running_dot dot, vi w, const int8_t *x, int word, int last, int max_code) {
#if HAS_DOT4
    (void)last, (void)max_code;
    dot.total = dot4(dot.total, w, x, word);
#else
    /* Pairs are summed in int16 for as many words as cannot overflow. */
    int words = max_code <= 15 ? 8 : max_code <= 31 ? 4 : max_code <= 63 ? 2 : 1;
    vi pairs = max_code == WHOLE_BYTE ? whole_byte_pairs(w, x, word) : byte_pairs(w, splat_word(x, word));
    dot.pairs = word % words ? in_order(add_int16(dot.pairs, pairs)) : pairs;
    if (word % words == words - 1 || word == last) dot = with_pairs_added(dot);
#endif
    return dot;
}

INLINE running_dot add_two_words(running_dot dot, const vi *w, const int8_t *x, int word) {
    dot.pairs = add_int16(whole_byte_pairs(w[word], x, word), whole_byte_pairs(w[word + 1], x, word + 1));
    return with_pairs_added(dot);
}

INLINE running_dot subtract_word(running_dot dot, vi w, const int8_t *x, int word) {
    dot.total = in_order((vi)((vu16)dot.total - (vu16)byte_pairs(w, splat_word(x, word))));
    return dot;
}

INLINE vi scaled_dot(vi acc, vi w, const int8_t *x, int word, vi scales, int zero_point) {
    vi shared = splat_word(x, word);
    if (!zero_point) return in_order(dot2(acc, byte_pairs(shared, w), scales));
    vi16 excess = (vi16)byte_pairs(splat(each_byte(zero_point)), shared);
    return in_order(dot2(acc, (vi)((vi16)byte_pairs(w, shared) - excess), scales));
}

INLINE vi two_scaled_dots(vi acc, const vi *w, const int8_t *x, int word, vi scales) {
    vi fours = add_int16(byte_pairs(w[word], splat_word(x, word)), byte_pairs(w[word + 2], splat_word(x, word + 2)));
    return in_order(dot2(acc, fours, scales));
}

/* Within each 16 bytes. */
INLINE void transpose_words(const native r[4], vi out[4]) {
    native low01 = MM(unpacklo_epi32)(r[0], r[1]), high01 = MM(unpackhi_epi32)(r[0], r[1]);
    native low23 = MM(unpacklo_epi32)(r[2], r[3]), high23 = MM(unpackhi_epi32)(r[2], r[3]);
    out[0] = (vi)MM(unpacklo_epi64)(low01, low23);
    out[1] = (vi)MM(unpackhi_epi64)(low01, low23);
    out[2] = (vi)MM(unpacklo_epi64)(high01, high23);
    out[3] = (vi)MM(unpackhi_epi64)(high01, high23);
}

INLINE void load_columns(const uint8_t *rows, size_t stride, vi out[4]) {
    native r[4];
    UNROLL for (int i = 0; i < 4; i++) r[i] = load_spaced(rows + i * stride, 4 * stride);
    transpose_words(r, out);
}

INLINE void load_spaced_twice(const uint8_t *first, const uint8_t *second, size_t step, native out[2]) {
#if LANES == 16
    if (second == first + 16) {
        load_spaced_32(first, step, out);
        return;
    }
#endif
    out[0] = load_spaced(first, step);
    out[1] = load_spaced(second, step);
}

#define HAS_LOAD_RUN
INLINE void load_run(const uint8_t *first_half, const uint8_t *second_half, size_t stride, vi out[8]) {
    native low[4], high[4], pair_up = repeat_16((bytes16){0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15});
    UNROLL for (int i = 0; i < 4; i++) {
        native halves[2];
        load_spaced_twice(first_half + i * stride, second_half + i * stride, 4 * stride, halves);
        native first = MM(shuffle_epi8)(halves[0], pair_up), second = MM(shuffle_epi8)(halves[1], pair_up);
        low[i] = MM(unpacklo_epi16)(first, second);
        high[i] = MM(unpackhi_epi16)(first, second);
    }
    transpose_words(low, out);
    transpose_words(high, out + 4);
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

INLINE int sum_bytes(bytes16 a, bytes16 b) {
    __m128i zero = _mm_setzero_si128();
    __m128i halves = _mm_add_epi32(_mm_sad_epu8((__m128i)(a ^ 128), zero), _mm_sad_epu8((__m128i)(b ^ 128), zero));
    return _mm_cvtsi128_si32(_mm_add_epi32(halves, _mm_unpackhi_epi64(halves, halves))) - 32 * 128;
}

#ifdef __F16C__
INLINE float half_at(const void *p) { return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(load_u16(p)))); }
#else
#include "vector/soft_halves.h"
#endif

#endif
