/* add, mul, and the norms. */
#include <math.h>

#include "decoder/lanes.h"

void add_f32(const float *x, const float *y, float *out, int64_t n) { MAP(out, n, AT(x) + AT(y)); }
void mul_f32(const float *x, const float *y, float *out, int64_t n) { MAP(out, n, AT(x) * AT(y)); }

void rms_norm_f32(const float *x, const float *weight, float *out, int64_t rows, int64_t k, float eps) {
    for (int64_t row = 0; row < rows; row++, x += k, out += k) {
        double squares = 0;
        for (int64_t i = 0; i < k; i++) squares += x[i] * x[i];
        float scale = 1 / sqrtf((float)(squares / (double)k) + eps);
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
