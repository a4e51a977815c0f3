/* llama.cpp looks GELU up in a table of halves that it fills at start-up. We keep no state, so each entry is computed
 * when it is needed. */
#include <math.h>

#include "common/numbers.h"
#include "parity_kernels.h"

static float through_half(float x) { return half_to_float(float_to_half(x)); }

void gelu_f32(const float *x, float *out, int64_t k) {
    for (int64_t i = 0; i < k; i++) {
        if (fabsf(x[i]) >= 10) {
            out[i] = x[i] > 0 ? x[i] : 0;
            continue;
        }
        float h = through_half(x[i]), angle = 0.7978845608f * h * (1 + 0.044715f * h * h);
        out[i] = through_half(0.5f * h * (1 + tanhf(angle)));
    }
}
