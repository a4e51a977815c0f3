/* Floats to Q8_0, a batch of blocks at a time: first their scales, then their levels. */
#include "common.h"

enum { BATCH = 64, LANES = 8 };

static inline float largest_size(const float *x) {
    float lanes[LANES];
    for (int l = 0; l < LANES; l++) lanes[l] = fabsf(x[l]);
    for (int j = LANES; j < QK; j += LANES)
        for (int l = 0; l < LANES; l++) lanes[l] = MAX(lanes[l], fabsf(x[j + l]));
    for (int width = LANES / 2; width > 0; width /= 2)
        for (int l = 0; l < width; l++) lanes[l] = MAX(lanes[l], lanes[l + width]);
    return lanes[0];
}

static inline int8_t round_away(float value) {
    int whole = (int)value;
    float rest = value - whole;
    return whole + (rest >= 0.5f) - (rest <= -0.5f);
}

void quantize_q8_0(const float *x, block_q8_0 *out, int64_t k) {
    int64_t blocks = k / QK;
    for (int64_t first = 0; first < blocks; first += BATCH) {
        int count = MIN(BATCH, blocks - first);
        const float *from = x + first * QK;
        float inverse[BATCH];
        for (int b = 0; b < count; b++) {
            float d = largest_size(from + b * QK) / 127.0f;
            inverse[b] = d != 0.0f ? 1.0f / d : 0.0f;
            out[first + b].d = float_to_half(d);
        }
        for (int b = 0; b < count; b++)
            for (int j = 0; j < QK; j++) out[first + b].qs[j] = round_away(from[b * QK + j] * inverse[b]);
    }
}
