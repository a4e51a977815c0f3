#include "decoder/exponential.h"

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
