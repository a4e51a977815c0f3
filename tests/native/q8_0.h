/* Q8_0 arithmetic with llama.cpp's generic bits, for test libraries that differ only in how they are called. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>

typedef struct { uint16_t d; int8_t qs[32]; } block;

static inline float half(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
               : exponent       ? (1024 + fraction) * 0x1p-25f * (1 << exponent)
                                : fraction * 0x1p-24f;
    return bits >> 15 ? -size : size;
}

static inline float dot(const block *w, const block *x, int64_t blocks) {
    float sum = 0;
    for (; blocks > 0; blocks--, w++, x++) {
        int codes = 0;
        for (int i = 0; i < 32; i++) codes += w->qs[i] * x->qs[i];
        sum += half(w->d) * half(x->d) * codes;
    }
    return sum;
}

static inline void decode(const block *x, float *out, int64_t k) {
    for (int64_t i = 0; i < k; i++) out[i] = half(x[i / 32].d) * x[i / 32].qs[i % 32];
}
