/* SwiGLU over the flattened rows, in chunks: the exponentials first, so that the second pass vectorizes. */
#include "common.h"

enum { CHUNK = 512, LANES = 8 };

static void gate(const float *restrict x, const float *restrict y, float *restrict out, int count) {
    float decay[CHUNK];
    for (int j = 0; j < count; j++) decay[j] = expf(-x[j]);
    int j = 0;
    for (; j + LANES <= count; j += LANES)
        for (int l = 0; l < LANES; l++) out[j + l] = x[j + l] / (1.0f + decay[j + l]) * y[j + l];
    for (; j < count; j++) out[j] = x[j] / (1.0f + decay[j]) * y[j];
}

void swiglu(const float *x, const float *y, float *out, int64_t rows, int64_t k) {
    int64_t total = rows * k;
    for (int64_t at = 0; at < total; at += CHUNK) gate(x + at, y + at, out + at, MIN(CHUNK, total - at));
}
