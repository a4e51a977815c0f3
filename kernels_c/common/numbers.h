/* Scalar loads, stores and conversions of the small number formats, at any alignment. */
#ifndef PARITY_NUMBERS_H
#define PARITY_NUMBERS_H

#include <stdint.h>
#include <string.h>

#include "common/exact.h"

#define INLINE static inline __attribute__((always_inline))

INLINE uint16_t load_u16(const void *p) { uint16_t v; memcpy(&v, p, sizeof v); return v; }
INLINE int16_t load_i16(const void *p) { int16_t v; memcpy(&v, p, sizeof v); return v; }
INLINE uint32_t load_u32(const void *p) { uint32_t v; memcpy(&v, p, sizeof v); return v; }
INLINE float load_f32(const void *p) { float v; memcpy(&v, p, sizeof v); return v; }
INLINE void store_u16(void *p, uint16_t v) { memcpy(p, &v, sizeof v); }
INLINE void store_u32(void *p, uint32_t v) { memcpy(p, &v, sizeof v); }
INLINE void store_f32(void *p, float v) { memcpy(p, &v, sizeof v); }
INLINE uint32_t bits_of(float v) { return load_u32(&v); }
INLINE float float_of(uint32_t bits) { return load_f32(&bits); }

static inline float half_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
    if (magnitude < 0x0400) return float_of(sign | bits_of((float)magnitude * 0x1p-24f));
    if (magnitude > 0x7c00) magnitude |= 0x0200; /* a NaN comes out quiet */
    uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    return float_of(sign | ((magnitude << 13) + (rebias << 23)));
}

static inline uint16_t float_to_half(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000, magnitude = bits_of(value) & 0x7fffffff;
    if (magnitude > 0x7f800000) return sign | 0x7e00;
    if (magnitude >= bits_of(65520.0f)) return sign | 0x7c00;
    /* Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding. */
    if (magnitude < bits_of(0x1p-14f)) return sign | (bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f));
    return sign | (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

static inline uint16_t float_to_bf16(float value) {
    uint32_t bits = bits_of(value);
    if ((bits & 0x7fffffff) > 0x7f800000) return bits >> 16 | 0x40;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* E4M3 has no infinity: its largest number is 448, and the code above that is a NaN. */
enum { F8_LARGEST = 0x7e, F8_NAN = 0x7f, F8_REBIAS = (127 - 7) << 23 };

static inline float f8_to_float(uint32_t byte) {
    uint32_t sign = (byte & 0x80) << 24, magnitude = byte & 0x7f;
    if (magnitude == F8_NAN) return float_of(0x7fc00000);
    return float_of(sign | (magnitude < 8 ? bits_of((float)magnitude * 0x1p-9f) : (magnitude << 20) + F8_REBIAS));
}

static inline uint8_t float_to_f8(float value) {
    uint32_t sign = bits_of(value) >> 24 & 0x80, magnitude = bits_of(value) & 0x7fffffff;
    if (magnitude > 0x7f800000) return F8_NAN;
    if (magnitude >= bits_of(448.0f)) return sign | F8_LARGEST;
    /* Floats next to 2^14 are 2^-9 apart, as the subnormal codes are. */
    if (magnitude < bits_of(0x1p-6f)) return sign | (bits_of(float_of(magnitude) + 0x1p14f) - bits_of(0x1p14f));
    return sign | (magnitude - F8_REBIAS + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
}

static inline float load_half(const void *p) { return half_to_float(load_u16(p)); }

/* 2^(exponent - 128). Bytes 0 and 1 give subnormals, and 255 is no NaN. */
static inline float mxfp4_scale(uint32_t exponent) {
    return float_of(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
}

/* Half of an unsigned E4M3 number. Bit 7 is ignored, except that only byte 127 stands for a NaN, which is taken as 0. */
static inline float nvfp4_scale(uint32_t byte) {
    uint32_t magnitude = byte & 127;
    if (byte == 127) return 0;
    return magnitude < 8 ? (float)magnitude * 0x1p-10f : float_of((magnitude << 20) + (119u << 23));
}

#endif
