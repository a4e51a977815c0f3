/* RMS norm, a block of rows at a time, so that a panel of the weight is read once for all of them. */
#include "common.h"

enum { ROW_BLOCK = 8, PANEL = 1024, LANES = 4 };

static double sum_of_squares(const float *x, int64_t k) {
    double lanes[LANES] = {0.0};
    int64_t whole = k - k % LANES;
    for (int64_t j = 0; j < whole; j += LANES)
        for (int l = 0; l < LANES; l++) lanes[l] += x[j + l] * x[j + l];
    double sum = (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
    for (int64_t j = whole; j < k; j++) sum += x[j] * x[j];
    return sum;
}

void rms_norm(const float *x, const float *weight, float *out, int64_t rows, int64_t k, float eps) {
    for (int64_t first = 0; first < rows; first += ROW_BLOCK) {
        int count = MIN(ROW_BLOCK, rows - first);
        float scales[ROW_BLOCK];
        for (int r = 0; r < count; r++) {
            float mean = sum_of_squares(x + (first + r) * k, k) / k;
            scales[r] = 1.0f / sqrtf(mean + eps);
        }
        for (int64_t begin = 0; begin < k; begin += PANEL) {
            int64_t end = MIN(begin + PANEL, k);
            for (int r = 0; r < count; r++) {
                int64_t at = (first + r) * k;
                if (weight)
                    for (int64_t j = begin; j < end; j++) out[at + j] = x[at + j] * scales[r] * weight[j];
                else
                    for (int64_t j = begin; j < end; j++) out[at + j] = x[at + j] * scales[r];
            }
        }
    }
}
