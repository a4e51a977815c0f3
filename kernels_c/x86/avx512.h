/* 512-bit vectors. */
#define LANES 16
#include "vector/types.h"

#define MM(op) _mm512_##op
#define TO_DOUBLES _mm512_cvtps_pd
typedef __m512i native;

/* 16 bytes from each of p, p + step, ... for as many as fill a vector. */
INLINE native load_spaced(const uint8_t *p, size_t step) {
    native v = _mm512_castsi128_si512((__m128i)load_16(p));
    v = _mm512_inserti32x4(v, (__m128i)load_16(p + step), 1);
    v = _mm512_inserti32x4(v, (__m128i)load_16(p + 2 * step), 2);
    return _mm512_inserti32x4(v, (__m128i)load_16(p + 3 * step), 3);
}

/* The same for p and for p + 16, with half as many loads. */
INLINE void load_spaced_32(const uint8_t *p, size_t step, native out[2]) {
    native pairs[2];
    UNROLL for (int i = 0; i < 2; i++)
        pairs[i] = _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256((const void *)(p + 2 * i * step))),
                                      _mm256_loadu_si256((const void *)(p + (2 * i + 1) * step)), 1);
    out[0] = _mm512_shuffle_i32x4(pairs[0], pairs[1], 0x88);
    out[1] = _mm512_shuffle_i32x4(pairs[0], pairs[1], 0xdd);
}

INLINE native repeat_16(bytes16 bytes) { return _mm512_broadcast_i32x4((__m128i)bytes); }
INLINE bool any_lane(vi condition) { return _mm512_test_epi32_mask((native)condition, (native)condition); }

INLINE __m128i largest_four(vi v) {
    __m256i eight = _mm256_max_epi32(_mm512_castsi512_si256((native)v), _mm512_extracti64x4_epi64((native)v, 1));
    return _mm_max_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
}

/* A permutation looks up 64 entries, and the higher bits of the indices choose among the results. That is several
 * times as fast as a gather. */
#define HAS_LOOK_UP_PAIRS
INLINE vi look_up_pairs(const uint16_t *table, int entries, const vi *stored_indices) {
    const vi indices = *stored_indices;
    native found[32];
    UNROLL for (int i = 0; i < entries / 64; i++) {
        native low = _mm512_load_si512(table + 64 * i), high = _mm512_load_si512(table + 64 * i + 32);
        found[i] = _mm512_permutex2var_epi16(low, (native)indices, high);
        UNROLL for (int step = 1; step < 32; step *= 2) {
            if ((i + 1) % (2 * step)) break;
            __mmask32 is_later = _mm512_test_epi16_mask((native)indices, _mm512_set1_epi16(64 * step));
            found[i] = _mm512_mask_blend_epi16(is_later, found[i - step], found[i]);
        }
    }
    return (vi)found[entries / 64 - 1];
}

INLINE vi widen(bytes16 bytes, int part) { return (void)part, (vi)_mm512_cvtepi8_epi32((__m128i)bytes); }
INLINE bytes16 narrow(const vi parts[PARTS]) { return (bytes16)_mm512_cvtepi32_epi8((native)parts[0]); }

INLINE vi load_u16s(const void *p) { return (vi)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)); }
INLINE void store_u16s(void *p, vi v) { _mm256_storeu_si256(p, _mm512_cvtepi32_epi16((native)v)); }
INLINE vf load_halves(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE void store_halves(void *p, vf v) { _mm256_storeu_si256(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
