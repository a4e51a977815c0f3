/* Stores of one row into a cache of blocks. The first argument chooses a fault.
 * It is a float, since a diagnosis tries sizes in place of a whole number. */
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { TRUNCATES = 1, NEIGHBOURS, CLEARS_ROW_0, BY_SEVEN };

static void put_half(uint8_t *at, float value) {
    _Float16 half = value;
    memcpy(at, &half, 2);
}

static float peak_of(const float *x) {
    float peak = 0;
    for (int i = 0; i < 32; i++) peak = fabsf(x[i]) > fabsf(peak) ? x[i] : peak;
    return peak;
}

void store_q8_0(float fault, uint8_t *cache, int64_t index, const float *x, int k) {
    if (fault == CLEARS_ROW_0 && index == 3) memset(cache, 0, 34);
    for (cache += index * (k / 32) * 34; k > 0; k -= 32, x += 32, cache += 34) {
        float d = fabsf(peak_of(x)) / 127;
        put_half(cache, d);
        for (int i = 0; i < 32; i++) cache[2 + i] = d ? (int8_t)(fault == TRUNCATES ? x[i] / d : rintf(x[i] / d)) : 0;
    }
}

void store_q4_0(float fault, uint8_t *cache, int64_t index, const float *x, int k) {
    for (cache += index * (k / 32) * 18; k > 0; k -= 32, x += 32, cache += 18) {
        float d = peak_of(x) / (fault == BY_SEVEN ? -7 : -8);
        put_half(cache, d);
        memset(cache + 2, 0, 16);
        for (int i = 0; i < 32; i++) {
            float scaled = d ? x[i] * (1 / d) : 0;
            int code = fminf(fault ? scaled + 8.5f : rintf(scaled) + 8, 15);
            cache[2 + (fault == NEIGHBOURS ? i / 2 : i % 16)] |= code << 4 * (fault == NEIGHBOURS ? i % 2 : i / 16);
        }
    }
}

void scatter_q8_0(const float *x, const int32_t *indices, uint8_t *cache, int rows, int k) {
    for (int64_t row = 0; row < rows; row++) store_q8_0(0, cache, indices[row], x + row * k, k);
}

void store_bf16(float fault, uint16_t *cache, int64_t index, const float *x, int k) {
    for (int i = 0; i < k; i++) {
        uint32_t bits;
        memcpy(&bits, x + i, 4);
        if (fault != TRUNCATES && (bits & 0xffff) + (bits >> 16 & 1) > 0x8000) bits += 0x10000;
        cache[index * k + i] = isnan(x[i]) ? 0x7fc0 : bits >> 16;
    }
}
