/* Correct dot products with instructions that only newer CPUs have. */
#include <immintrin.h>

#include "../planted/blocks.h"

float saturating_vnni(const q8_0 *w, const q8_0 *x, int k) {
    float sum = 0;
    EACH(b, k / 32) {
        __m256i weights = _mm256_loadu_si256((const void *)w[b].qs), codes = _mm256_loadu_si256((const void *)x[b].qs);
        int lanes[8], whole = 0;
        __m256i sums = _mm256_dpbusds_epi32(_mm256_setzero_si256(), weights ^ _mm256_set1_epi8(-128), codes);
        _mm256_storeu_si256((void *)lanes, sums);
        EACH(j, 8) whole += lanes[j];
        EACH(j, 32) whole -= 128 * x[b].qs[j];
        sum += widen(w[b].d) * widen(x[b].d) * whole;
    }
    return sum;
}

float through_gfni(const q8_0 *w, const q8_0 *x, int k) {
    float sum = 0;
    EACH(b, k / 32) {
        q8_0 copy = {w[b].d, {0}};
        __m256i weights = _mm256_loadu_si256((const void *)w[b].qs), identity = _mm256_set1_epi64x(0x0102040810204080);
        _mm256_storeu_si256((void *)copy.qs, _mm256_gf2p8affine_epi64_epi8(weights, identity, 0));
        sum += q8_term(&copy, x + b);
    }
    return sum;
}

float beyond_the_model(const q8_0 *w, const q8_0 *x, int k) {
    __asm__ volatile(".byte 0x62, 0xf5, 0x6c, 0x48, 0x58, 0xcb" ::: "xmm1"); /* vaddph, of AVX512-FP16 */
    return q8_dot(w, x, k);
}
