/* Rows of a Q5_0 table, in batches. An index that its batch has already seen is copied, not decoded again. */
#include "common.h"

enum { BATCH = 16 };

static inline void decode(const block_q5_0 *restrict block, float *restrict out) {
    float d = half_to_float(block->d);
    uint32_t fifth = 0;
    for (int i = 0; i < 4; i++) fifth |= (uint32_t)block->qh[i] << 8 * i;
    for (int j = 0; j < QK / 2; j++) {
        int low = (block->qs[j] & 15) | (fifth >> j & 1) << 4;
        int high = (block->qs[j] >> 4) | (fifth >> (j + 16) & 1) << 4;
        out[j] = (low - 16) * d;
        out[j + QK / 2] = (high - 16) * d;
    }
}

static void decode_row(const block_q5_0 *row, float *out, int64_t blocks) {
    for (int64_t b = 0; b + 1 < blocks; b += 2) {
        decode(row + b, out + b * QK);
        decode(row + b + 1, out + (b + 1) * QK);
    }
    if (blocks & 1) decode(row + blocks - 1, out + (blocks - 1) * QK);
}

void get_rows_q5_0(const block_q5_0 *table, const int32_t *indices, float *out, int64_t rows, int64_t k) {
    int64_t blocks = k / QK;
    for (int64_t first = 0; first < rows; first += BATCH) {
        int64_t end = MIN(first + BATCH, rows);
        for (int64_t r = first; r < end; r++) {
            int64_t seen = first;
            while (seen < r && indices[seen] != indices[r]) seen++;
            if (seen < r) memcpy(out + r * k, out + seen * k, k * sizeof(float));
            else decode_row(table + indices[r] * blocks, out + r * k, blocks);
        }
    }
}
