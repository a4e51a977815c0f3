/* The KV store for caches of 4-bit and 5-bit blocks. */
#include <math.h>
#include <string.h>

#include "common/blocks.h"
#include "decoder/lanes.h"

enum { BLOCK = 32 };

static float first_largest(const float *x) {
    float largest = 0;
    for (int e = 0; e < BLOCK; e++)
        if (fabsf(x[e]) > fabsf(largest)) largest = x[e];
    return largest;
}

/* Cuts each toward zero. Only input outside the domain is below 0 or NaN; converting that would be undefined. */
static void to_codes(const float *scaled, int top, uint8_t *codes) {
    for (int e = 0; e < BLOCK; e++) codes[e] = scaled[e] >= 0 ? (uint8_t)(scaled[e] < top ? scaled[e] : top) : 0;
}

/* `high` takes the fifth bits, or is NULL. */
static void pack(const uint8_t *codes, uint8_t *low, uint8_t *high) {
    for (int e = 0; e < BLOCK / 2; e++) low[e] = (uint8_t)((codes[e] & 15) | codes[e + BLOCK / 2] << 4);
    if (!high) return;
    memset(high, 0, BLOCK / 8);
    for (int e = 0; e < BLOCK; e++) high[e / 8] |= (uint8_t)(codes[e] >> 4 << e % 8);
}

static void around_zero(const float *x, int zero_point, uint8_t *scale, uint8_t *low, uint8_t *high) {
    float d = first_largest(x) / (float)-zero_point, inverse = d != 0 ? 1 / d : 0, scaled[BLOCK];
    uint8_t codes[BLOCK];
    MAP(scaled, BLOCK, AT(x) * inverse + ((float)zero_point + 0.5f));
    to_codes(scaled, 2 * zero_point - 1, codes);
    store_u16(scale, float_to_half(d));
    pack(codes, low, high);
}

static void from_least(const float *x, int top, uint8_t *scale, uint8_t *start, uint8_t *low, uint8_t *high) {
    float least = x[0], most = x[0], scaled[BLOCK];
    for (int e = 1; e < BLOCK; e++) {
        least = x[e] < least ? x[e] : least;
        most = x[e] > most ? x[e] : most;
    }
    float d = (most - least) / (float)top, inverse = d != 0 ? 1 / d : 0;
    uint8_t codes[BLOCK];
    MAP(scaled, BLOCK, (AT(x) - least) * inverse + 0.5f);
    to_codes(scaled, top, codes);
    store_u16(scale, float_to_half(d));
    store_u16(start, float_to_half(least));
    pack(codes, low, high);
}

static void encode_q4_0(const float *x, block_q4_0 *b) { around_zero(x, 8, b->d, b->low, NULL); }
static void encode_q5_0(const float *x, block_q5_0 *b) { around_zero(x, 16, b->d, b->low, b->high); }
static void encode_q4_1(const float *x, block_q4_1 *b) { from_least(x, 15, b->d, b->m, b->low, NULL); }
static void encode_q5_1(const float *x, block_q5_1 *b) { from_least(x, 31, b->d, b->m, b->low, b->high); }

static void encode_iq4_nl(const float *x, block_iq4_nl *b) {
    float peak = first_largest(x), along = 0, across = 0, scaled[BLOCK];
    uint8_t codes[BLOCK] = {0};
    if (fabsf(peak) >= 1e-15f) {
        const float inverse = 1 / (peak / IQ4_VALUES[0]);
        MAP(scaled, BLOCK, AT(x) * inverse);
        for (int e = 0; e < BLOCK; e++) {
            for (int level = 1; level < 16; level++)
                codes[e] += scaled[e] >= 0.5f * (float)(IQ4_VALUES[level - 1] + IQ4_VALUES[level]);
            float level = IQ4_VALUES[codes[e]], weighted = x[e] * x[e] * level;
            along += weighted * x[e];
            across += weighted * level;
        }
    }
    store_u16(b->d, float_to_half(across > 0 ? along / across : 0));
    pack(codes, b->low, NULL);
}

#define SET_ROWS(type)                                                                                   \
    void set_rows_##type(const float *x, const int64_t *indices, void *cache, int64_t rows, int64_t k) { \
        for (int64_t i = 0; i < rows; i++)                                                               \
            for (int64_t block = 0; block < k / BLOCK; block++, x += BLOCK)                              \
                encode_##type(x, (block_##type *)cache + indices[i] * (k / BLOCK) + block);              \
    }

SET_ROWS(q4_0)
SET_ROWS(q4_1)
SET_ROWS(q5_0)
SET_ROWS(q5_1)
SET_ROWS(iq4_nl)
