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

void reglu_f32(const float *gate, const float *up, float *out, int64_t n) {
    MAP(out, n, pick(AT(gate) > 0.0f, AT(gate) * AT(up), every_lane(0)));
}

void sqrt_f32(const float *x, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = sqrtf(x[i]);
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

static double sum_of_squares(const float *x, int64_t k) {
    double squares = 0;
    for (int64_t i = 0; i < k; i++) squares += x[i] * x[i];
    return squares;
}

void l2_norm_f32(const float *x, float *out, int64_t rows, int64_t k, float eps) {
    for (int64_t row = 0; row < rows; row++, x += k, out += k) {
        float scale = 1 / fmaxf(sqrtf((float)sum_of_squares(x, k)), eps);
        MAP(out, k, AT(x) * scale);
    }
}

void rms_norm_f32(const float *x, const float *weight, float *out, int64_t rows, int64_t k, float eps) {
    for (int64_t row = 0; row < rows; row++, x += k, out += k) {
        float scale = 1 / sqrtf((float)(sum_of_squares(x, k) / (double)k) + eps);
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
