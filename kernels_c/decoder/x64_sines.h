/* sinf and cosf as glibc computes them on every CPU: in float64, by polynomials that now and then leave a result
 * rounded the other way. WebAssembly's C library is musl, whose polynomials are others. */
#ifndef PARITY_DECODER_X64_SINES_H
#define PARITY_DECODER_X64_SINES_H

#include <math.h>

#include "common/numbers.h"

#ifdef __wasm__
#define X64_SINE(function) glibc_##function
#else
#define X64_SINE(function) function
#endif

typedef struct {
    unsigned quarters; /* of a turn */
    double rest;       /* in radians */
} reduced_angle;

/* For a finite x of 120 or more: its 24 bits times the 96 bits of 2 / pi that give neither whole turns nor dust. */
static inline reduced_angle reduce_far(float x) {
    static const uint32_t two_over_pi[] = {0,          0xa2f9836e, 0x4e441529, 0xfc2757d1,
                                           0xf534ddc0, 0xdb629599, 0x3c439041, 0xfe5163ab};
    const unsigned first_bit = (bits_of(x) >> 23) - 120;
    const uint64_t digits = (bits_of(x) & 0x7fffff) | 0x800000;
    uint64_t products[3];
    for (unsigned i = 0; i < 3; i++) {
        const uint32_t *pair = two_over_pi + first_bit / 32 + i;
        products[i] = digits * (((uint64_t)pair[0] << 32 | pair[1]) << first_bit % 32 >> 32);
    }
    const uint64_t quarters = (products[0] << 32) + products[1] + (products[2] >> 32); /* with 62 bits of fraction */
    const uint64_t nearest = (quarters + (1ull << 61)) >> 62;
    return (reduced_angle){(unsigned)nearest, (double)(int64_t)(quarters - (nearest << 62)) * 0x1.921fb54442d18p-62};
}

static inline reduced_angle reduce_angle(float x) {
    if (fabsf(x) >= 120) {
        reduced_angle far = reduce_far(fabsf(x));
        return x < 0 ? (reduced_angle){-far.quarters, -far.rest} : far;
    }
    /* pi / 2 is taken in two parts whose multiples are exact, which rounds once as glibc's fused step does. */
    const double quarters = floor(x * 0x1.45f306dc9c883p-1 + 0.5);
    return (reduced_angle){(unsigned)(int)quarters, (x - quarters * 0x1.921fb5p0) - quarters * 0x1.110b46p-26};
}

/* sin(x + quarters * pi / 2) */
static inline float turned_sine(float x, unsigned quarters) {
    if (!isfinite(x)) return x - x;
    const reduced_angle angle = reduce_angle(x);
    const double r = angle.rest, r2 = r * r, r3 = r * r2, r4 = r2 * r2;
    quarters += angle.quarters;
    const double sine = (r + r3 * -0x1.555545995a603p-3) + r3 * r2 * (0x1.1107605230bc4p-7 + r2 * -0x1.994eb3774cf24p-13);
    const double cosine = ((1 + r2 * -0x1.ffffffd0c621cp-2) + r4 * 0x1.55553e1068f19p-5) +
                          r4 * r2 * (-0x1.6c087e89a359dp-10 + r2 * 0x1.99343027bf8c3p-16);
    const float size = (float)(quarters & 1 ? cosine : sine);
    return quarters & 2 ? -size : size;
}

static inline float glibc_sinf(float x) { return fabsf(x) < 0x1p-12f ? x : turned_sine(x, 0); }
static inline float glibc_cosf(float x) { return fabsf(x) < 0x1p-12f ? 1 : turned_sine(x, 1); }

#endif
