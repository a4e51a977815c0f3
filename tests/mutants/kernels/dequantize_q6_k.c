/* Q6_K to floats, a chunk at a time: one pass unpacks the levels, and a second scales them. */
#include "common.h"

enum { CHUNK = 16, GROUP = 16 };

static void unpack_half(const uint8_t *restrict low, const uint8_t *restrict high, int8_t *restrict levels) {
    for (int j = 0; j < 32; j++) {
        levels[j] = ((low[j] & 15) | (high[j] & 3) << 4) - 32;
        levels[j + 32] = ((low[j + 32] & 15) | (high[j] >> 2 & 3) << 4) - 32;
        levels[j + 64] = (low[j] >> 4 | (high[j] >> 4 & 3) << 4) - 32;
        levels[j + 96] = (low[j + 32] >> 4 | (high[j] >> 6) << 4) - 32;
    }
}

static void convert_chunk(const block_q6_k *x, float *restrict out, int count) {
    int8_t levels[CHUNK][QK_K];
    for (int b = 0; b < count; b++) {
        unpack_half(x[b].ql, x[b].qh, levels[b]);
        unpack_half(x[b].ql + 64, x[b].qh + 32, levels[b] + QK_K / 2);
    }
    for (int b = 0; b < count; b++) {
        float d = half_to_float(x[b].d);
        for (int g = 0; g < QK_K / GROUP; g++) {
            float scale = d * x[b].scales[g];
            for (int j = 0; j < GROUP; j++) out[b * QK_K + g * GROUP + j] = scale * levels[b][g * GROUP + j];
        }
    }
}

void dequantize_q6_k(const block_q6_k *x, float *out, int64_t k) {
    int64_t left = k / QK_K;
    while (left >= CHUNK) {
        convert_chunk(x, out, CHUNK);
        x += CHUNK;
        out += CHUNK * QK_K;
        left -= CHUNK;
    }
    if (left > 0) convert_chunk(x, out, left);
}
