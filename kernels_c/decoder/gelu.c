/* llama.cpp looks GELU's tanh form up in a table of halves that it fills at start-up. We keep no state, so each entry
 * is computed when it is needed. */
#include <math.h>

#include "common/numbers.h"
#include "decoder/x64_libm.h"
#include "parity_kernels.h"

static float through_half(float x) { return half_to_float(float_to_half(x)); }

static float gelu_times(float x, float factor) {
    if (fabsf(x) >= 10) return x > 0 ? x * factor : 0;
    float h = through_half(x), angle = 0.7978845608f * h * (1 + 0.044715f * h * h);
    return through_half(0.5f * h * (1 + X64(tanhf)(angle))) * factor;
}

void gelu_f32(const float *x, float *out, int64_t k) {
    for (int64_t i = 0; i < k; i++) out[i] = gelu_times(x[i], 1);
}

void geglu_f32(const float *gate, const float *up, float *out, int64_t k) {
    for (int64_t i = 0; i < k; i++) out[i] = gelu_times(gate[i], up[i]);
}

static float gelu_by_erf(float x) { return 0.5f * x * (1 + X64(erff)(x * 0.70710678f)); }

void gelu_erf_f32(const float *x, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = gelu_by_erf(x[i]);
}

void geglu_erf_f32(const float *gate, const float *up, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = gelu_by_erf(gate[i]) * up[i];
}
