/* Online soft_max: each chunk is exponentiated against the largest logit so far, and corrected at the end. */
#include "common.h"

enum { CHUNK = 256, MAX_CHUNKS = 32, LANES = 4 };

static float write_logits(const float *x, const float *mask, float *out, int64_t count, float scale) {
    float top = -INFINITY;
    for (int64_t j = 0; j < count; j++) {
        out[j] = mask ? x[j] * scale + mask[j] : x[j] * scale;
        if (out[j] > top) top = out[j];
    }
    return top;
}

static double exponentiate(float *out, int64_t count, float top) {
    double sum = 0.0;
    int64_t j = 0;
    for (; j + LANES <= count; j += LANES) {
        for (int l = 0; l < LANES; l++) out[j + l] = expf(out[j + l] - top);
        sum += (out[j] + out[j + 2]) + (out[j + 1] + out[j + 3]);
    }
    for (; j < count; j++) {
        out[j] = expf(out[j] - top);
        sum += out[j];
    }
    return sum;
}

static void soft_max_row(const float *x, const float *mask, float *out, int64_t k, float scale) {
    int64_t chunk = MAX(CHUNK, (k + MAX_CHUNKS - 1) / MAX_CHUNKS);
    float tops[MAX_CHUNKS], top = -INFINITY;
    double sum = 0.0;
    for (int64_t first = 0; first < k; first += chunk) {
        int64_t count = MIN(chunk, k - first);
        float local = write_logits(x + first, mask ? mask + first : NULL, out + first, count, scale);
        if (local > top) {
            sum *= exp((double)top - local);
            top = local;
        }
        tops[first / chunk] = top;
        if (top == -INFINITY) memset(out + first, 0, count * sizeof(float));
        else sum += exponentiate(out + first, count, top);
    }
    for (int64_t first = 0; first < k; first += chunk) {
        float factor = exp((double)tops[first / chunk] - top) / sum;
        int64_t end = MIN(first + chunk, k);
        for (int64_t j = first; j < end; j++) out[j] *= factor;
    }
}

void soft_max(const float *x, const float *mask, float *out, int64_t rows, int64_t k, float scale) {
    for (int64_t r = 0; r < rows; r++) soft_max_row(x + r * k, mask ? mask + r * k : NULL, out + r * k, k, scale);
}
