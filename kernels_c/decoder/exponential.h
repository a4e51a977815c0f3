/* llama.cpp's x64 build takes a row four floats at a time through a polynomial exp, and
 * leaves the last k % 4 to libm. Which elements get which is therefore part of the result, at any vector width. */
#ifndef PARITY_DECODER_EXPONENTIAL_H
#define PARITY_DECODER_EXPONENTIAL_H

#include <math.h>

#include "decoder/lanes.h"

enum { GROUP = 4, EXPS_AT_ONCE = 4 };

#define EACH_VECTOR UNROLL for (int i = 0; i < count; i++)

/* `shifted` holds n in its low bits. Where 2^n is no normal float, a part of it is held back until the end. */
INLINE vf scale_by_any_power(vf p, vf shifted, vf n) {
    vf held = pick(n > 126.0f, every_lane(0x1p127f), pick(n < -126.0f, every_lane(0x1p-125f), every_lane(1)));
    vf power = lane_floats((lane_bits(shifted) << 23) - lane_bits(held) + 2 * bits_of(1));
    vf result = (power * p + power) * held;
    return pick(n > 192.0f, every_lane(INFINITY), pick(n < -192.0f, every_lane(0), result));
}

/* Replaces each x by e^x = 2^n * (1 + p(r)), where n = round(x / ln 2) and r = x - n ln 2. Each step waits for the
 * last, so up to EXPS_AT_ONCE vectors take it together. */
INLINE void polynomial_exps(vf *x, int count) {
    const float rounder = 0x1.8p23f; /* a sum with it holds a whole number in its low bits */
    vf shifted[EXPS_AT_ONCE], r[EXPS_AT_ONCE], p[EXPS_AT_ONCE];
    vi is_extreme = {0};
    EACH_VECTOR shifted[i] = x[i] * 0x1.715476p+0f + rounder;
    EACH_VECTOR {
        vf n = shifted[i] - rounder;
        r[i] = x[i] - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
        is_extreme |= lane_floats(lane_bits(n) & 0x7fffffff) > 126.0f;
    }
    EACH_VECTOR p[i] = (r[i] * 0x1.0e4020p-7f + 0x1.573e2ep-5f) * (r[i] * r[i]);
    EACH_VECTOR p[i] += r[i] * 0x1.555e66p-3f + 0x1.fffdb6p-2f;
    EACH_VECTOR p[i] = p[i] * (r[i] * r[i]) + r[i] * 0x1.ffffecp-1f;
    if (any_lane(is_extreme)) {
        EACH_VECTOR x[i] = scale_by_any_power(p[i], shifted[i], shifted[i] - rounder);
        return;
    }
    EACH_VECTOR {
        vf power = lane_floats((lane_bits(shifted[i]) << 23) + bits_of(1));
        x[i] = power * p[i] + power;
    }
}

INLINE vf polynomial_exp(vf x) {
    polynomial_exps(&x, 1);
    return x;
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

/* Lane r is the float32 sum of the group that starts at first[r * stride]. */
INLINE vf group_in_each_lane(const float *first, size_t stride) {
    vf columns[GROUP];
    load_four_columns(first, stride, columns);
    return (columns[0] + columns[1]) + (columns[2] + columns[3]);
}

/* Each group is summed in float32, and the groups in double, in order. */
INLINE double sum_of_groups(const float *x, int64_t k) {
    double sum = 0;
    int64_t i = 0;
    for (; i + GROUP * LANES <= k; i += GROUP * LANES) {
        float groups[LANES];
        store_vf(groups, group_in_each_lane(x + i, GROUP));
        UNROLL for (int lane = 0; lane < LANES; lane++) sum += groups[lane];
    }
    for (; i < k; i += GROUP) sum += (x[i] + x[i + 1]) + (x[i + 2] + x[i + 3]);
    return sum;
}

/* The same for LANES rows of k values, one in each lane, so that no addition waits for the last row's. */
INLINE void sum_of_groups_by_row(const float *rows, size_t k, double sums[LANES]) {
    vd totals[SUM_PARTS] = {0};
    for (size_t i = 0; i < k; i += GROUP) {
        const union { vf whole; float_part parts[SUM_PARTS]; } groups = {group_in_each_lane(rows + i, k)};
        UNROLL for (int p = 0; p < SUM_PARTS; p++) totals[p] += TO_DOUBLES(groups.parts[p]);
    }
    memcpy(sums, totals, sizeof totals);
}

/* Replaces each x by exp(x - top), for whole groups. */
INLINE void exponentiate_groups(float *x, int64_t k, float top) {
    int64_t at = 0;
    for (; at + EXPS_AT_ONCE * LANES <= k; at += EXPS_AT_ONCE * LANES) {
        vf several[EXPS_AT_ONCE];
        UNROLL for (int i = 0; i < EXPS_AT_ONCE; i++) several[i] = load_vf(x + at + i * LANES) - top;
        polynomial_exps(several, EXPS_AT_ONCE);
        UNROLL for (int i = 0; i < EXPS_AT_ONCE; i++) store_vf(x + at + i * LANES, several[i]);
    }
    MAP(x + at, k - at, polynomial_exp(AT(x + at) - top));
}

/* The same for any k. It also gives their sum. */
INLINE double exponentiate(float *x, int64_t k, float top) {
    int64_t body = k - k % GROUP;
    exponentiate_groups(x, body, top);
    double sum = sum_of_groups(x, body);
    for (int64_t i = body; i < k; i++) sum += x[i] = expf(x[i] - top);
    return sum;
}

#endif
