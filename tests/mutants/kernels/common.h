/* Block layouts and half-precision conversions. The mutator leaves this file alone. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { QK = 32, QK_K = 256 };

typedef uint16_t half;
typedef struct { half d; uint8_t qs[16]; } block_q4_0;
typedef struct { half d; uint8_t qh[4], qs[16]; } block_q5_0;
typedef struct { half d; int8_t qs[32]; } block_q8_0;
typedef struct { half d, dmin; uint8_t scales[12], qs[128]; } block_q4_k;
typedef struct { uint8_t ql[128], qh[64]; int8_t scales[16]; half d; } block_q6_k;
typedef struct { float d; int8_t qs[256]; int16_t bsums[16]; } block_q8_k;

static inline float half_to_float(half h) {
    uint32_t rest = h & 0x7fff, bits = (rest << 13) + (rest >= 0x7c00 ? 224u << 23 : 112u << 23);
    float size;
    memcpy(&size, &bits, sizeof size);
    if (rest < 0x400) size = rest * 0x1p-24f;
    return h & 0x8000 ? -size : size;
}

static inline half float_to_half(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
    if (rest > 0x7f800000) return sign | 0x7e00;
    if (rest >= 0x47800000) return sign | 0x7c00;
    if (rest < 0x38800000) return sign | (uint32_t)rintf(fabsf(value) * 0x1p24f);
    return sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}
