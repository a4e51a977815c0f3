/* 256-bit vectors. */
#define LANES 8
#include "vector/types.h"

#define MM(op) _mm256_##op
#define TO_DOUBLES _mm256_cvtps_pd
typedef __m256i native;

INLINE __m128i low_half(vi v) { return _mm256_castsi256_si128((native)v); }
INLINE __m128i high_half(vi v) { return _mm256_extracti128_si256((native)v, 1); }
INLINE __m128i to_int16(vi v) { return _mm_packs_epi32(low_half(v), high_half(v)); }

/* 16 bytes from each of p, p + step, ... for as many as fill a vector. */
INLINE native load_spaced(const uint8_t *p, size_t step) {
    return _mm256_set_m128i((__m128i)load_16(p + step), (__m128i)load_16(p));
}

INLINE native repeat_16(bytes16 bytes) { return _mm256_broadcastsi128_si256((__m128i)bytes); }
INLINE bool any_lane(vi condition) { return _mm256_movemask_ps((__m256)condition); }
INLINE __m128i largest_four(vi v) { return _mm_max_epi32(low_half(v), high_half(v)); }

/* Lane i of the result is that of from[i]. */
INLINE native diagonal(const native from[8]) {
    native low = _mm256_blend_epi32(_mm256_blend_epi32(from[0], from[1], 0x02),
                                    _mm256_blend_epi32(from[2], from[3], 0x08), 0x0c);
    native high = _mm256_blend_epi32(_mm256_blend_epi32(from[4], from[5], 0x20),
                                     _mm256_blend_epi32(from[6], from[7], 0x80), 0xc0);
    return _mm256_blend_epi32(low, high, 0xf0);
}

/* On Zen 3, broadcasts and blends take a third less time than gathers. */
#define HAS_LOOK_UP_PAIRS
INLINE vi look_up_pairs(const uint16_t *table, int entries, const vi *indices) {
    native first[8], second[8];
    UNROLL for (int i = 0; i < 8; i++) {
        uint32_t pair = load_u32((const uint8_t *)indices + 4 * i);
        first[i] = (native)splat((int32_t)load_u32(table + (pair & 0xffff)));
        second[i] = (native)splat((int32_t)load_u32(table + (pair >> 16)));
    }
    return (void)entries, (vi)_mm256_blend_epi16(diagonal(first), _mm256_slli_epi32(diagonal(second), 16), 0xaa);
}

INLINE vi widen(bytes16 bytes, int part) {
    return (vi)_mm256_cvtepi8_epi32(part ? _mm_unpackhi_epi64((__m128i)bytes, (__m128i)bytes) : (__m128i)bytes);
}

INLINE bytes16 narrow(const vi parts[PARTS]) {
    return (bytes16)_mm_packs_epi16(to_int16(parts[0]), to_int16(parts[1]));
}

INLINE vi load_u16s(const void *p) { return (vi)_mm256_cvtepu16_epi32((__m128i)load_16(p)); }
INLINE void store_u16s(void *p, vi v) { store_16(p, (bytes16)_mm_packus_epi32(low_half(v), high_half(v))); }
INLINE vf load_halves(const void *p) { return _mm256_cvtph_ps((__m128i)load_16(p)); }
INLINE void store_halves(void *p, vf v) { store_16(p, (bytes16)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
