/* Block types, and correct pieces for the planted kernels to go wrong around. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint16_t half;
typedef struct { half d; uint8_t qs[16]; } q4_0, iq4_nl;
typedef struct { half d, m; uint8_t qs[16]; } q4_1;
typedef struct { half d; uint8_t qh[4], qs[16]; } q5_0;
typedef struct { half d; int8_t qs[32]; } q8_0;
typedef struct { half d, s; int8_t qs[32]; } q8_1;
typedef struct { uint8_t e, qs[16]; } mxfp4;
typedef struct { uint8_t hmask[32], qs[64], scales[12]; half d; } q3_k;
typedef struct { half d, dmin; uint8_t scales[12], qs[128]; } q4_k;
typedef struct { uint8_t ql[128], qh[64]; int8_t scales[16]; half d; } q6_k;
typedef struct { float d; int8_t qs[256]; int16_t bsums[16]; } q8_k;

#define EACH(i, n) for (int i = 0; i < (n); i++)

static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
static const int8_t E2M1_DOUBLED[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

static inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static inline float widen(half h) {
    uint32_t exponent = h >> 10 & 31, mantissa = h & 1023, rebased = exponent == 31 ? 255 : exponent + 112;
    float size = exponent ? from_bits(rebased << 23 | mantissa << 13) : mantissa * 0x1p-24f;
    return h >> 15 ? -size : size;
}

static inline half narrow_by(float value, float (*whole)(float)) {
    half sign = signbit(value) ? 0x8000 : 0;
    if (isnan(value)) return 0x7e00;
    if (fabsf(value) >= 65536) return sign | 0x7c00;
    int exponent = fabsf(value) < 0x1p-14f ? -14 : ilogbf(value);
    return sign | (((exponent + 14) << 10) + (int)whole(ldexpf(fabsf(value), 10 - exponent)));
}

static inline half narrow(float value) { return narrow_by(value, rintf); }

static inline int nibble(const uint8_t *qs, int j) { return qs[j % 16] >> j / 16 * 4 & 15; }
static inline int fifth_bit(const q5_0 *b, int j) { return (b->qh[j / 8] >> j % 8 & 1) << 4; }
static inline int q5_0_level(const q5_0 *b, int j) { return (nibble(b->qs, j) | fifth_bit(b, j)) - 16; }
static inline int q4_k_code(const q4_k *b, int j) { return b->qs[j / 64 * 32 + j % 32] >> j / 32 % 2 * 4 & 15; }

static inline int q4_k_scale(const q4_k *b, int g) {
    return g < 4 ? b->scales[g] & 63 : (b->scales[g + 4] & 15) | b->scales[g - 4] >> 6 << 4;
}

static inline int q4_k_min(const q4_k *b, int g) {
    return g < 4 ? b->scales[g + 4] & 63 : b->scales[g + 4] >> 4 | b->scales[g] >> 6 << 4;
}

static inline int q6_k_level(const q6_k *b, int j) {
    int low = b->ql[j / 128 * 64 + j % 64] >> j / 64 % 2 * 4 & 15;
    int high = b->qh[j / 128 * 32 + j % 32] >> j / 32 % 4 * 2 & 3;
    return (low | high << 4) - 32;
}

static inline int q8_sum(const q8_0 *w, const q8_0 *x, int from, int count) {
    int sum = 0;
    for (int j = from; j < from + count; j++) sum += w->qs[j] * x->qs[j];
    return sum;
}

static inline int q4_sum(const q4_0 *w, const q8_0 *x) {
    int sum = 0;
    EACH(j, 32) sum += (nibble(w->qs, j) - 8) * x->qs[j];
    return sum;
}

static inline int q4_k_group(const q4_k *w, const q8_k *x, int g) {
    int sum = 0;
    EACH(j, 32) sum += q4_k_code(w, 32 * g + j) * x->qs[32 * g + j];
    return sum;
}

static inline int q4_k_mins(const q4_k *w, const q8_k *x) {
    int sum = 0;
    EACH(g, 16) sum += q4_k_min(w, g / 2) * x->bsums[g];
    return sum;
}

static inline float q8_term(const q8_0 *w, const q8_0 *x) { return widen(w->d) * widen(x->d) * q8_sum(w, x, 0, 32); }

static inline float q8_dot(const q8_0 *w, const q8_0 *x, int k) {
    float sum = 0;
    EACH(b, k / 32) sum += q8_term(w + b, x + b);
    return sum;
}

static inline float largest_size(const float *x, int n) {
    float top = 0;
    EACH(j, n) top = fabsf(x[j]) > top ? fabsf(x[j]) : top;
    return top;
}

static inline float signed_peak(const float *x, int n) {
    float peak = 0;
    EACH(j, n) peak = fabsf(x[j]) > fabsf(peak) ? x[j] : peak;
    return peak;
}

static inline q8_0 q8_block(const float *x, float top, float (*whole)(float)) {
    float d = largest_size(x, 32) / top, inverse = d ? 1 / d : 0;
    q8_0 block = {narrow(d), {0}};
    EACH(j, 32) block.qs[j] = (int8_t)(int)fminf(whole(x[j] * inverse), 127);
    return block;
}
