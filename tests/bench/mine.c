/* A user's library: Q8_0 kernels of several shapes, some of them faulty. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { BLOCK = 34 };

static float scale(const uint8_t *block) {
    int half = block[0] | block[1] << 8, exponent = half >> 10 & 31;
    float size = (float)((half & 1023) + (exponent ? 1024 : 0)) * (float)(1u << (exponent ? exponent : 1)) * 0x1p-25f;
    return half & 0x8000 ? -size : size;
}

static float dot(const uint8_t *w, const uint8_t *x, int k, int backwards) {
    float sum = 0;
    for (int i = 0; i < k / 32; i++) {
        int at = BLOCK * (backwards ? k / 32 - 1 - i : i), whole = 0;
        for (int e = 2; e < BLOCK; e++) whole += (int8_t)w[at + e] * (int8_t)x[at + e];
        sum += scale(w + at) * scale(x + at) * (float)whole;
    }
    return sum;
}

float returned(const void *w, const void *x, int k) { return dot(w, x, k, 0); }
void backwards(const void *w, const void *x, float *out, int k) { *out = dot(w, x, k, 1); }
void short_by_a_block(const void *w, const void *x, float *out, int k) { *out = dot(w, x, k - 32, 0); }
void crashes(const void *w, const void *x, float *out, int k) { out[-100000] = dot(w, x, k, 0); }

void many_arguments(float one, int a, int b, int c, int d, int e, int f, double two, const void *w, const void *x,
                    float *out, int k) {
    *out = dot(w, x, k, 0) * one * (float)(two / 2) * (float)(a + b + c + d + e + f == 21);
}

static void part(const uint8_t *w, const void *x, float *out, int rows, int k, int ith, int nth, int backwards) {
    for (int row = ith; row < rows; row += nth) out[row] = dot(w + (size_t)row * k / 32 * BLOCK, x, k, backwards);
}

void split(const void *w, const void *x, float *out, int rows, int k, int ith, int nth) {
    part(w, x, out, rows, k, ith, nth, 0);
}

void second_thread_differs(const void *w, const void *x, float *out, int rows, int k, int ith, int nth) {
    part(w, x, out, rows, k, ith, nth, ith);
}

void skips_last_row(const void *w, const void *x, float *out, int rows, int k) { part(w, x, out, rows - 1, k, 0, 1, 0); }

void bad_quantizer(const float *x, void *out, int k) { (void)x, memset(out, 0, k / 32 * BLOCK); }
