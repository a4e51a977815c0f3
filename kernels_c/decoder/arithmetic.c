/* The ops that are one or two IEEE 754 operations, and the norms. */
#include <math.h>

#include "decoder/lanes.h"

void add_f32(const float *x, const float *y, float *out, int64_t n) { MAP(out, n, AT(x) + AT(y)); }
void mul_f32(const float *x, const float *y, float *out, int64_t n) { MAP(out, n, AT(x) * AT(y)); }
void sub_f32(const float *x, const float *y, float *out, int64_t n) { MAP(out, n, AT(x) - AT(y)); }
void div_f32(const float *x, const float *y, float *out, int64_t n) { MAP(out, n, AT(x) / AT(y)); }
void neg_f32(const float *x, float *out, int64_t n) { MAP(out, n, -AT(x)); }
void sqr_f32(const float *x, float *out, int64_t n) { MAP(out, n, AT(x) * AT(x)); }
void relu_f32(const float *x, float *out, int64_t n) { MAP(out, n, pick(AT(x) > 0.0f, AT(x), every_lane(0))); }
void abs_f32(const float *x, float *out, int64_t n) { MAP(out, n, lane_floats(lane_bits(AT(x)) & 0x7fffffffu)); }

INLINE vf above_zero(vf x) { return pick(x > 0.0f, every_lane(1), every_lane(0)); }
void step_f32(const float *x, float *out, int64_t n) { MAP(out, n, above_zero(AT(x))); }
void sgn_f32(const float *x, float *out, int64_t n) { MAP(out, n, above_zero(AT(x)) - above_zero(-AT(x))); }

void reglu_f32(const float *gate, const float *up, float *out, int64_t n) {
    MAP(out, n, pick(AT(gate) > 0.0f, AT(gate) * AT(up), every_lane(0)));
}

void sqrt_f32(const float *x, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = sqrtf(x[i]);
}

void ceil_f32(const float *x, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = ceilf(x[i]);
}

void round_f32(const float *x, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = roundf(x[i]);
}

void i32_to_f32(const int32_t *x, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = (float)x[i];
}

void f32_to_i32(const float *x, int32_t *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = fabsf(x[i]) < 0x1p31f ? (int32_t)x[i] : INT32_MIN;
}

void scale_f32(const float *x, float *out, int64_t n, float scale, float shift) {
    float added = shift == 0 ? -0.0f : shift; /* +0 would turn a product of -0 into +0 */
    MAP(out, n, AT(x) * scale + added);
}

INLINE vf clamped(vf x, float min, float max) {
    vf capped = pick(x < max, x, every_lane(max));
    return pick(capped > min, capped, every_lane(min));
}

void clamp_f32(const float *x, float *out, int64_t n, float min, float max) { MAP(out, n, clamped(AT(x), min, max)); }

enum { ROWS_AT_ONCE = 8 };

/* Each row's sum waits on itself, so several rows take turns. */
INLINE void add_squares(const float *x, int rows, int64_t k, double *sums) {
    double held[ROWS_AT_ONCE] = {0};
    int64_t i = 0;
    for (; i + LANES <= k; i += LANES) {
        float squares[ROWS_AT_ONCE][LANES];
        UNROLL for (int r = 0; r < rows; r++) store_vf(squares[r], load_vf(x + r * k + i) * load_vf(x + r * k + i));
        for (int lane = 0; lane < LANES; lane++) UNROLL for (int r = 0; r < rows; r++) held[r] += squares[r][lane];
    }
    for (; i < k; i++) UNROLL for (int r = 0; r < rows; r++) held[r] += x[r * k + i] * x[r * k + i];
    UNROLL for (int r = 0; r < rows; r++) sums[r] = held[r];
}

/* Of as many of the rows as suit it. Returns how many. */
static int sums_of_squares(const float *x, int64_t rows, int64_t k, double sums[ROWS_AT_ONCE]) {
    if (rows < ROWS_AT_ONCE) return add_squares(x, 1, k, sums), 1;
    return add_squares(x, ROWS_AT_ONCE, k, sums), ROWS_AT_ONCE;
}

void l2_norm_f32(const float *x, float *out, int64_t rows, int64_t k, float eps) {
    for (double sums[ROWS_AT_ONCE]; rows;)
        for (int r = 0, count = sums_of_squares(x, rows, k, sums); r < count; r++, rows--, x += k, out += k) {
            float scale = 1 / fmaxf(sqrtf((float)sums[r]), eps);
            MAP(out, k, AT(x) * scale);
        }
}

void rms_norm_f32(const float *x, const float *weight, float *out, int64_t rows, int64_t k, float eps) {
    for (double sums[ROWS_AT_ONCE]; rows;)
        for (int r = 0, count = sums_of_squares(x, rows, k, sums); r < count; r++, rows--, x += k, out += k) {
            float scale = 1 / sqrtf((float)(sums[r] / (double)k) + eps);
            MAP(out, k, weight ? AT(x) * scale * AT(weight) : AT(x) * scale);
        }
}

void layer_norm_f32(const float *x, const float *weight, const float *bias, float *out, int64_t rows, int64_t k,
                    float eps) {
    for (int64_t row = 0; row < rows; row++, x += k, out += k) {
        double sum = 0, squares = 0;
        for (int64_t i = 0; i < k; i++) sum += x[i];
        float mean = (float)sum / (float)k;
        MAP(out, k, AT(x) - mean);
        const float *d = out;
        for (; out + k - d >= 4; d += 4) squares += (d[0] * d[0] + d[1] * d[1]) + (d[2] * d[2] + d[3] * d[3]);
        for (; d < out + k; d++) squares += *d * *d;
        float scale = 1 / sqrtf((float)(squares / (double)k) + eps);
        MAP(out, k, weight ? AT(out) * scale * AT(weight) : AT(out) * scale);
        if (bias) MAP(out, k, AT(out) + AT(bias));
    }
}
