/* The Walsh-Hadamard transform. A stage's butterflies are independent, so lanes change no bit. */
#include <math.h>

#include "decoder/lanes.h"

void hadamard_f32(const float *x, float *out, int64_t rows, int64_t k) {
    float scale = 1 / sqrtf((float)k);
    for (int64_t row = 0; row < rows; row++, x += k, out += k) {
        MAP(out, k, AT(x) * scale);
        for (int64_t distance = 1; distance < k; distance *= 2) {
            for (float *low = out; low < out + k; low += 2 * distance) {
                float *high = low + distance;
                int64_t i = 0;
                for (; i + LANES <= distance; i += LANES) {
                    vf u = load_vf(low + i), v = load_vf(high + i);
                    store_vf(low + i, u + v);
                    store_vf(high + i, u - v);
                }
                for (; i < distance; i++) {
                    float u = low[i], v = high[i];
                    low[i] = u + v;
                    high[i] = u - v;
                }
            }
        }
    }
}
