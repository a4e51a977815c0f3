/* The scalar quantizers. */
#include <math.h>

#include "common/blocks.h"
#include "common/numbers.h"
#include "parity_kernels.h"

static float first_largest(const float *x, int n) {
    float largest = 0;
    for (int e = 0; e < n; e++)
        if (fabsf(x[e]) > fabsf(largest)) largest = x[e];
    return largest;
}

/* Only input outside the domain fails the test; converting such a value would be undefined. */
static int8_t to_code(float whole) { return fabsf(whole) <= 127 ? (int8_t)whole : 0; }

static int sum_of(const int8_t *codes, int n) {
    int sum = 0;
    for (int e = 0; e < n; e++) sum += codes[e];
    return sum;
}

/* Returns the scale, not yet rounded to a half. */
static float encode_32(const float *x, int8_t *codes) {
    float d = fabsf(first_largest(x, 32)) / 127;
    float inverse = d != 0 ? 1 / d : 0;
    for (int e = 0; e < 32; e++) codes[e] = to_code(roundf(x[e] * inverse));
    return d;
}

void quant_q8_0_ref(const float *src, void *dst, int64_t n) {
    for (block_q8_0 *b = dst; n >= 32; n -= 32, src += 32, b++)
        store_u16(b->d, float_to_half(encode_32(src, b->codes)));
}

void quant_q8_1_ref(const float *src, void *dst, int64_t n) {
    for (block_q8_1 *b = dst; n >= 32; n -= 32, src += 32, b++) {
        float d = encode_32(src, b->codes);
        store_u16(b->d, float_to_half(d));
        store_u16(b->sum, float_to_half((float)sum_of(b->codes, 32) * d));
    }
}

void quant_q8_k_ref(const float *src, void *dst, int64_t n) {
    for (block_q8_k *b = dst; n >= 256; n -= 256, src += 256, b++) {
        float largest = first_largest(src, 256);
        float multiplier = largest != 0 ? -127 / largest : 0;
        store_f32(b->d, largest != 0 ? 1 / multiplier : 0);
        for (int e = 0; e < 256; e++) b->codes[e] = to_code(rintf(multiplier * src[e]));
        for (int j = 0; j < 16; j++) store_u16(b->bsums[j], (uint16_t)sum_of(b->codes + 16 * j, 16));
    }
}

void quant_f16_ref(const float *src, void *dst, int64_t n) {
    for (int64_t e = 0; e < n; e++) store_u16((uint8_t *)dst + 2 * e, float_to_half(src[e]));
}

void quant_bf16_ref(const float *src, void *dst, int64_t n) {
    for (int64_t e = 0; e < n; e++) store_u16((uint8_t *)dst + 2 * e, float_to_bf16(src[e]));
}

void quant_f8_e4m3_ref(const float *src, void *dst, int64_t n) {
    for (int64_t e = 0; e < n; e++) ((uint8_t *)dst)[e] = float_to_f8(src[e]);
}
