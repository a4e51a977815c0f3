/* The activations that are made from an exp. */
#include "decoder/exponential.h"
#include "decoder/x64_libm.h"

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

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
INLINE vf quick_lanes(vf x) { return x / (1.0f + polynomial_exp(x * -1.702f)); }
INLINE float quick_tail(float x) { return x * sigmoid(1.702f * x); }

void gelu_quick_f32(const float *x, float *out, int64_t k) {
    int64_t body = k - k % GROUP;
    MAP(out, body, quick_lanes(AT(x)));
    for (int64_t i = body; i < k; i++) out[i] = quick_tail(x[i]);
}

void geglu_quick_f32(const float *gate, const float *up, float *out, int64_t k) {
    int64_t body = k - k % GROUP;
    MAP(out, body, quick_lanes(AT(gate)) * AT(up));
    for (int64_t i = body; i < k; i++) out[i] = quick_tail(gate[i]) * up[i];
}

/* Both keep a NaN. */
INLINE float capped(float x, float limit) { return x > limit ? limit : x; }
INLINE float within(float x, float limit) { return x < -limit ? -limit : capped(x, limit); }

void swiglu_clamp_f32(const float *gate, const float *up, float *out, int64_t n, float limit) {
    for (int64_t i = 0; i < n; i++) out[i] = silu_tail(capped(gate[i], limit)) * within(up[i], limit);
}

void swiglu_oai_f32(const float *gate, const float *up, float *out, int64_t n, float alpha, float limit) {
    for (int64_t i = 0; i < n; i++) {
        float g = capped(gate[i], limit);
        out[i] = g / (1 + expf(alpha * -g)) * (within(up[i], limit) + 1);
    }
}

void exp_f32(const float *x, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = expf(x[i]);
}

void log_f32(const float *x, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = logf(x[i]);
}

void sigmoid_f32(const float *x, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = sigmoid(x[i]);
}

void tanh_f32(const float *x, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = X64(tanhf)(x[i]);
}

void softplus_f32(const float *x, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = x[i] > 20 ? x[i] : X64(log1pf)(expf(x[i]));
}
