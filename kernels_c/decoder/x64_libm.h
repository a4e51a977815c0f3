/* tanhf, log1pf and erff as glibc computes them on x86-64. Before 2.41 it follows Sun's fdlibm in float32, and its
 * builds for other CPUs fuse multiplies and adds, which changes last bits. There we take the same steps unfused.
 * From 2.41 it rounds them correctly on every CPU. WebAssembly has musl, which differs from both, and takes the
 * older steps. */
#ifndef PARITY_DECODER_X64_LIBM_H
#define PARITY_DECODER_X64_LIBM_H

#include <math.h>

#include "common/numbers.h"

#if defined(__wasm__) || (!defined(__x86_64__) && defined(__GLIBC__) && __GLIBC__ == 2 && __GLIBC_MINOR__ < 41)
#define X64(function) unfused_##function
#else
#define X64(function) function
#endif

/* c0 + x * (c1 + x * (...)) */
#define POLYNOMIAL(x, ...) horner(x, (const float[]){__VA_ARGS__}, sizeof(float[]){__VA_ARGS__} / sizeof(float))
static inline float horner(float x, const float *coefficients, size_t count) {
    float sum = coefficients[--count];
    while (count) sum = coefficients[--count] + x * sum;
    return sum;
}

/* The first has so few bits that its small multiples are exact. */
static const float LN2_HEAD = 0x1.62e3p-1f, LN2_REST = 0x1.2fefa2p-17f;

static inline float two_to(int n) { return float_of((uint32_t)(127 + n) << 23); }

/* e^x - 1 = 2^n (1 + r - excess) - 1, where r = x - n ln 2. Only for tanh's x: from -2 to 0, and from 2 to 44. */
static inline float exp_less_one(float x) {
    if (fabsf(x) < 0x1p-25f) return x;
    int n = fabsf(x) > 0x1.62e43p-2f ? (int)(0x1.715476p+0f * x + copysignf(0.5f, x)) : 0;
    if (n && fabsf(x) < 0x1.0a2b24p+0f) n = -1;
    float head = x - (float)n * LN2_HEAD, rest = (float)n * LN2_REST, r = head - rest, lost = (head - r) - rest;
    float half_square = r * (0.5f * r);
    float series = POLYNOMIAL(half_square, 1, -3.3333335072e-02f, 1.5873016091e-03f, -7.9365076090e-05f,
                              4.0082177293e-06f, -2.0109921195e-07f);
    float t = 3 - series * (0.5f * r), ratio = half_square * ((series - t) / (6 - r * t));
    float excess = (r * (ratio - lost) - lost) - half_square;
    if (n == 0) return r - excess;
    if (n == -1) return 0.5f * (r - excess) - 0.5f;
    if (n < 0 || n > 56) return (1 - (excess - r)) * two_to(n) - 1;
    if (n < 23) return ((1 - two_to(-n)) - (excess - r)) * two_to(n);
    return (r - (excess + two_to(-n)) + 1) * two_to(n);
}

static inline float unfused_tanhf(float x) {
    float size = fabsf(x);
    if (!(size < 22)) return isnan(x) ? x : copysignf(1, x);
    if (size >= 1) return copysignf(1 - 2 / (exp_less_one(2 * size) + 2), x);
    float t = exp_less_one(-2 * size);
    return copysignf(t / (t + 2), x);
}

/* 1 + x = 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). Only for softplus's x: from 0 to e^20, or NaN. */
static inline float unfused_log1pf(float x) {
    if (!(x >= 0x1p-29f)) return x;
    float n = 0, f = x, lost = 0;
    int is_near_a_power = 0;
    if (x >= 0x1.a827aep-2f) {
        float sum = 1 + x;
        uint32_t fraction = bits_of(sum) & 0x7fffff;
        int power = (int)(bits_of(sum) >> 23) - 127 + (fraction >= 0x3504f7);
        n = (float)power, f = sum * two_to(-power) - 1;
        lost = (sum >= 2 ? 1 - (sum - x) : x - (sum - 1)) / sum;
        is_near_a_power = fraction == 0 || fraction > 0x7ffffc;
    }
    float half_square = 0.5f * f * f, small = n * LN2_REST + lost;
    if (is_near_a_power) return n * LN2_HEAD - ((half_square * (1 - 0.66666667f * f) - small) - f);
    float s = f / (2 + f), z = s * s;
    float series = z * POLYNOMIAL(z, 6.6666668653e-01f, 4.0000000596e-01f, 2.8571429849e-01f, 2.2222198546e-01f,
                                  1.8183572590e-01f, 1.5313838422e-01f, 1.4798198640e-01f);
    float odd_terms = s * (half_square + series);
    return n ? n * LN2_HEAD - ((half_square - (odd_terms + small)) - f) : f - (half_square - odd_terms);
}

/* ln(x erfc(x)) + x^2 + 9/16, for x from 1.25 to 6 */
static inline float erfc_exponent(float x) {
    float s = 1 / (x * x);
    if (x < 0x1.6db6dcp+1f)
        return POLYNOMIAL(s, -9.8649440333e-03f, -6.9385856390e-01f, -1.0558626175e+01f, -6.2375331879e+01f,
                          -1.6239666748e+02f, -1.8460508728e+02f, -8.1287437439e+01f, -9.8143291473e+00f) /
               POLYNOMIAL(s, 1, 1.9651271820e+01f, 1.3765776062e+02f, 4.3456588745e+02f, 6.4538726807e+02f,
                          4.2900814819e+02f, 1.0863500214e+02f, 6.5702495575e+00f, -6.0424413532e-02f);
    return POLYNOMIAL(s, -9.8649431020e-03f, -7.9928326607e-01f, -1.7757955551e+01f, -1.6063638306e+02f,
                      -6.3756646729e+02f, -1.0250950928e+03f, -4.8351919556e+02f) /
           POLYNOMIAL(s, 1, 3.0338060379e+01f, 3.2579251099e+02f, 1.5367296143e+03f, 3.1998581543e+03f,
                      2.5530502930e+03f, 4.7452853394e+02f, -2.2440952301e+01f);
}

static inline float erf_of_size(float x) {
    const float slope_less_one = 1.2837916613e-01f;
    if (x < 0x1p-119f) return 0.0625f * (16 * x + 16 * slope_less_one * x); /* the product stays a normal float */
    if (x < 0.84375f)
        return x + x * (POLYNOMIAL(x * x, slope_less_one, -3.2504209876e-01f, -2.8481749818e-02f, -5.7702702470e-03f,
                                   -2.3763017452e-05f) /
                        POLYNOMIAL(x * x, 1, 3.9791721106e-01f, 6.5022252500e-02f, 5.0813062117e-03f,
                                   1.3249473704e-04f, -3.9602282413e-06f));
    if (x < 1.25f)
        return 8.4506291151e-01f +
               POLYNOMIAL(x - 1, -2.3621185683e-03f, 4.1485610604e-01f, -3.7220788002e-01f, 3.1834661961e-01f,
                          -1.1089469492e-01f, 3.5478305072e-02f, -2.1663755178e-03f) /
                   POLYNOMIAL(x - 1, 1, 1.0642088205e-01f, 5.4039794207e-01f, 7.1828655899e-02f, 1.2617121637e-01f,
                              1.3637083583e-02f, 1.1984500103e-02f);
    if (x >= 6) return 1;
    float head = float_of(bits_of(x) & 0xfffff000); /* its square is exact */
    return 1 - expf(-head * head - 0.5625f) * expf((head - x) * (head + x) + erfc_exponent(x)) / x;
}

static inline float unfused_erff(float x) { return copysignf(erf_of_size(fabsf(x)), x); }

#endif
