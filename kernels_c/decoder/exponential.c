/* silu, swiglu and soft_max. llama.cpp's x64 build takes a row four floats at a time through a polynomial exp, and
 * leaves the last k % 4 to libm. Which elements get which is therefore part of the result, at any vector width. */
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

INLINE vf silu_lanes(vf x) { return x / (1.0f + polynomial_exp(0.0f - x)); }
INLINE float silu_tail(float x) { return x / (1 + expf(-x)); }

void silu_f32(const float *x, float *out, int64_t k) {
    int64_t body = k - k % GROUP;
    MAP(out, body, silu_lanes(AT(x)));
    for (int64_t i = body; i < k; i++) out[i] = silu_tail(x[i]);
}

void swiglu_f32(const float *gate, const float *up, float *out, int64_t k) {
    int64_t body = k - k % GROUP;
    MAP(out, body, silu_lanes(AT(gate)) * AT(up));
    for (int64_t i = body; i < k; i++) out[i] = silu_tail(gate[i]) * up[i];
}

/* A NaN may or may not be chosen; either way it makes the whole row NaN. */
static float largest(const float *x, int64_t k) {
    vf tops = every_lane(-INFINITY);
    int64_t i = 0;
    for (; i + LANES <= k; i += LANES) tops = pick(load_vf(x + i) > tops, load_vf(x + i), tops);
    float lanes[LANES], top = -INFINITY;
    store_vf(lanes, tops);
    for (int lane = 0; lane < LANES; lane++) top = lanes[lane] > top ? lanes[lane] : top;
    for (; i < k; i++) top = x[i] > top ? x[i] : top;
    return top;
}

void soft_max_f32(const float *x, const float *mask, float *out, int64_t k, float scale) {
    int64_t body = k - k % GROUP;
    MAP(out, k, mask ? AT(x) * scale + AT(mask) : AT(x) * scale);
    float top = largest(out, k);
    MAP(out, body, polynomial_exp(AT(out) - top));
    double sum = 0;
    for (int64_t i = 0; i < body; i += GROUP) sum += (out[i] + out[i + 1]) + (out[i + 2] + out[i + 3]);
    for (int64_t i = body; i < k; i++) sum += out[i] = expf(out[i] - top);
    float reciprocal = (float)(1 / sum);
    MAP(out, k, AT(out) * reciprocal);
}
