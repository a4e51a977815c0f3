/* llama.cpp's x64 build takes a row four floats at a time through a polynomial exp, and
 * leaves the last k % 4 to libm. Which elements get which is therefore part of the result, at any vector width. */
#ifndef PARITY_DECODER_EXPONENTIAL_H
#define PARITY_DECODER_EXPONENTIAL_H

#include <math.h>

#include "decoder/lanes.h"

enum { GROUP = 4 };

/* e^x = 2^n * (1 + p(r)), where n = round(x / ln 2) and r = x - n ln 2. */
INLINE vf polynomial_exp(vf x) {
    const float rounder = 0x1.8p23f; /* a sum with it holds a whole number in its low bits */
    vf shifted = x * 0x1.715476p+0f + rounder, n = shifted - rounder;
    vf r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f, r2 = r * r;
    vf p = ((r * 0x1.0e4020p-7f + 0x1.573e2ep-5f) * r2 + (r * 0x1.555e66p-3f + 0x1.fffdb6p-2f)) * r2 +
           r * 0x1.ffffecp-1f;
    /* Where 2^n is no normal float, a part of it is held back until the end. */
    vf held = pick(n > 126.0f, every_lane(0x1p127f), pick(n < -126.0f, every_lane(0x1p-125f), every_lane(1)));
    vf power = lane_floats((lane_bits(shifted) << 23) - lane_bits(held) + 2 * bits_of(1));
    vf result = (power * p + power) * held;
    return pick(n > 192.0f, every_lane(INFINITY), pick(n < -192.0f, every_lane(0), result));
}

/* A NaN may or may not be chosen; either way it makes the whole row NaN. */
static inline float largest(const float *x, int64_t k) {
    vf tops = every_lane(-INFINITY);
    int64_t body = k - k % LANES;
    for (int64_t i = 0; i < body; i += LANES) tops = pick(load_vf(x + i) > tops, load_vf(x + i), tops);
    float lanes[LANES], top = -INFINITY;
    store_vf(lanes, tops);
    for (int lane = 0; lane < LANES; lane++) top = lanes[lane] > top ? lanes[lane] : top;
    for (int64_t i = body; i < k; i++) top = x[i] > top ? x[i] : top;
    return top;
}

/* Replaces each x by exp(x - top), and gives their sum. */
static inline double exponentiate(float *x, int64_t k, float top) {
    int64_t body = k - k % GROUP;
    MAP(x, body, polynomial_exp(AT(x) - top));
    double sum = 0;
    for (int64_t i = 0; i < body; i += GROUP) sum += (x[i] + x[i + 1]) + (x[i + 2] + x[i + 3]);
    for (int64_t i = body; i < k; i++) sum += x[i] = expf(x[i] - top);
    return sum;
}

#endif
