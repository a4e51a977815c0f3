/* Q4_K x Q8_K gemv over a range of rows: eight float lanes, four super-blocks a turn, and a switch for the rest. */
#include "common.h"

enum { LANES = 8, GROUPS = 8, UNROLL = 4 };

typedef struct { float lanes[LANES], offset; } sums;

static inline void unpack_scales(const uint8_t *packed, uint8_t *scales, uint8_t *mins) {
    for (int g = 0; g < 4; g++) {
        scales[g] = packed[g] & 63;
        mins[g] = packed[g + 4] & 63;
        scales[g + 4] = (packed[g + 8] & 15) | (packed[g] >> 6) << 4;
        mins[g + 4] = (packed[g + 8] >> 4) | (packed[g + 4] >> 6) << 4;
    }
}

static void accumulate(sums *acc, const block_q4_k *w, const block_q8_k *x) {
    uint8_t scales[GROUPS], mins[GROUPS];
    int32_t lanes[LANES] = {0}, offset = 0;
    unpack_scales(w->scales, scales, mins);
    for (int g = 0; g < GROUPS; g += 2) {
        const uint8_t *codes = w->qs + g * 16;
        const int8_t *levels = x->qs + g * QK;
        int16_t low[LANES] = {0}, high[LANES] = {0};
        for (int j = 0; j < QK; j += LANES) {
            for (int l = 0; l < LANES; l++) {
                low[l] += (codes[j + l] & 15) * levels[j + l];
                high[l] += (codes[j + l] >> 4) * levels[QK + j + l];
            }
        }
        for (int l = 0; l < LANES; l++) lanes[l] += scales[g] * low[l] + scales[g + 1] * high[l];
    }
    for (int g = 0; g < GROUPS; g++) offset += mins[g] * (x->bsums[2 * g] + x->bsums[2 * g + 1]);
    float d = half_to_float(w->d) * x->d, dmin = half_to_float(w->dmin) * x->d;
    for (int l = 0; l < LANES; l++) acc->lanes[l] += d * lanes[l];
    acc->offset -= dmin * offset;
}

static float dot(const block_q4_k *w, const block_q8_k *x, int64_t blocks) {
    sums acc = {.offset = 0.0f};
    int64_t b = 0;
    for (; b + UNROLL <= blocks; b += UNROLL) {
        accumulate(&acc, w + b, x + b);
        accumulate(&acc, w + b + 1, x + b + 1);
        accumulate(&acc, w + b + 2, x + b + 2);
        accumulate(&acc, w + b + 3, x + b + 3);
    }
    switch (blocks - b) {
    case 3:
        accumulate(&acc, w + blocks - 3, x + blocks - 3); /* fall through */
    case 2:
        accumulate(&acc, w + blocks - 2, x + blocks - 2); /* fall through */
    case 1:
        accumulate(&acc, w + blocks - 1, x + blocks - 1);
    }
    float sum = acc.offset;
    for (int l = 0; l < LANES; l++) sum += acc.lanes[l];
    return sum;
}

void gemv_q4_k(const block_q4_k *w, const block_q8_k *x, float *out, int64_t k, int64_t w_stride_blocks,
               int64_t row_begin, int64_t row_end) {
    for (int64_t r = row_begin; r < row_end; r++) out[r] = dot(w + r * w_stride_blocks, x, k / QK_K);
}
