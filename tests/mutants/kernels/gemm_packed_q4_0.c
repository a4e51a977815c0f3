/* Q4_0 x Q8_0 GEMM on weights packed eight rows to a strip. Threads take turns at chunks of strips. */
#include "common.h"

enum { STRIP = 8, TILE_TOKENS = 4, CHUNK_STRIPS = 8, TOKEN_BLOCK = 32 };

typedef struct { float d[STRIP]; uint8_t qs[STRIP][QK / 2]; } packed_block;

static inline int64_t strips_of(int64_t rows) { return (rows + STRIP - 1) / STRIP; }

int64_t gemm_packed_q4_0_size(int64_t rows, int64_t k) { return strips_of(rows) * (k / QK) * sizeof(packed_block); }

void gemm_packed_q4_0_pack(const block_q4_0 *w, packed_block *packed, int64_t rows, int64_t k) {
    int64_t blocks = k / QK;
    if (rows % STRIP != 0) memset(packed + rows / STRIP * blocks, 0, blocks * sizeof(packed_block));
    for (int64_t r = 0; r < rows; r++) {
        packed_block *strip = packed + r / STRIP * blocks;
        for (int64_t b = 0; b < blocks; b++) {
            const block_q4_0 *from = w + r * blocks + b;
            strip[b].d[r % STRIP] = half_to_float(from->d);
            memcpy(strip[b].qs[r % STRIP], from->qs, sizeof from->qs);
        }
    }
}

static inline void unpack(const uint8_t *restrict codes, int8_t *restrict levels) {
    for (int j = 0; j < QK / 2; j++) {
        levels[j] = (codes[j] & 15) - 8;
        levels[j + QK / 2] = (codes[j] >> 4) - 8;
    }
}

static inline void tile(const packed_block *strip, const block_q8_0 *x, float *out, int64_t blocks, int64_t rows,
                        int height, int width) {
    float acc[TILE_TOKENS][STRIP] = {{0.0f}};
    for (int64_t b = 0; b < blocks; b++) {
        int8_t levels[STRIP][QK];
        for (int r = 0; r < STRIP; r++) unpack(strip[b].qs[r], levels[r]);
        for (int t = 0; t < width; t++) {
            const block_q8_0 *block = x + t * blocks + b;
            float dx = half_to_float(block->d);
            for (int r = 0; r < STRIP; r++) {
                int sum = 0;
                for (int j = 0; j < QK; j++) sum += levels[r][j] * block->qs[j];
                acc[t][r] += sum * strip[b].d[r] * dx;
            }
        }
    }
    for (int t = 0; t < width; t++) memcpy(out + t * rows, acc[t], height * sizeof(float));
}

void gemm_packed_q4_0(const packed_block *w, const block_q8_0 *x, float *out, int64_t tokens, int64_t rows, int64_t k,
                      int64_t ith, int64_t nth) {
    int64_t blocks = k / QK, strips = strips_of(rows);
    for (int64_t chunk = ith * CHUNK_STRIPS; chunk < strips; chunk += nth * CHUNK_STRIPS) {
        int64_t chunk_end = MIN(chunk + CHUNK_STRIPS, strips);
        for (int64_t first = 0; first < tokens; first += TOKEN_BLOCK) {
            int64_t last = MIN(first + TOKEN_BLOCK, tokens);
            for (int64_t s = chunk; s < chunk_end; s++) {
                const packed_block *strip = w + s * blocks;
                float *column = out + s * STRIP;
                int height = MIN(STRIP, rows - s * STRIP);
                int64_t t = first;
                for (; t + TILE_TOKENS <= last; t += TILE_TOKENS)
                    tile(strip, x + t * blocks, column + t * rows, blocks, rows, height, TILE_TOKENS);
                if (last - t >= 2) {
                    tile(strip, x + t * blocks, column + t * rows, blocks, rows, height, 2);
                    t += 2;
                }
                if (t < last) tile(strip, x + t * blocks, column + t * rows, blocks, rows, height, 1);
            }
        }
    }
}
