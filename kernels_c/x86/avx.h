/* AVX without AVX2 has no 256-bit integer instructions, so its vectors are 128 bits. */
#define LANES 4
#define SPLAT_FLOAT _mm_set1_ps /* AVX broadcasts floats from memory, but not integers */
#include "vector/types.h"

#define MM(op) _mm_##op
#define TO_DOUBLES(two) _mm_cvtps_pd((__m128)_mm_cvtsi64_si128((long long)(two)))
typedef __m128i native;

/* 16 bytes from each of p, p + step, ... for as many as fill a vector. */
INLINE native load_spaced(const uint8_t *p, size_t step) { return (void)step, (native)load_16(p); }
INLINE native repeat_16(bytes16 bytes) { return (native)bytes; }
INLINE bool any_lane(vi condition) { return _mm_movemask_ps((__m128)condition); }
INLINE __m128i largest_four(vi v) { return (native)v; }

INLINE vi widen(bytes16 bytes, int part) {
    return (vi)_mm_cvtepi8_epi32(_mm_cvtsi32_si128((int)((words4)bytes)[part]));
}

INLINE bytes16 narrow(const vi parts[PARTS]) {
    return (bytes16)_mm_packs_epi16(_mm_packs_epi32((native)parts[0], (native)parts[1]),
                                    _mm_packs_epi32((native)parts[2], (native)parts[3]));
}

INLINE vi load_u16s(const void *p) { return (vi)_mm_cvtepu16_epi32(_mm_loadu_si64(p)); }
INLINE void store_u16s(void *p, vi v) {
    native packed = _mm_packus_epi32((native)v, (native)v);
    memcpy(p, &packed, 2 * LANES);
}
