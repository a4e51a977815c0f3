/* Floats to and from F16, BF16 and F8_E4M3. */
#include "parity_kernels.h"
#include "simd.h"

INLINE vi is_nan(vi bits) { return (bits & INT32_MAX) > 0x7f800000; }

INLINE void from_f16(const void *src, void *dst) { store_vf(dst, load_halves(src)); }
INLINE void from_bf16(const void *src, void *dst) { store_vi(dst, shift_left(load_u16s(src), 16)); }

/* The instructions keep a NaN's payload, and llama.cpp's generic code does not. */
INLINE void to_f16(const void *src, void *dst) {
    vi bits = load_vi(src);
    store_halves(dst, (vf)choose(is_nan(bits), (bits & INT32_MIN) | 0x7fc00000, bits));
}

INLINE void to_bf16(const void *src, void *dst) {
    vi bits = load_vi(src);
    vi rounded = (vi)((vu)bits + 0x7fff + ((vu)bits >> 16 & 1));
    store_u16s(dst, shift_right(choose(is_nan(bits), bits | 0x00400000, rounded), 16));
}

/* These two follow f8_to_float and float_to_f8. */
INLINE void from_f8(const void *src, void *dst) {
    bytes16 bytes = {0};
    memcpy(&bytes, src, LANES);
    vi codes = widen(bytes, 0), magnitude = codes & 0x7f;
    vi size = choose(magnitude < 8, (vi)(to_floats(magnitude) * 0x1p-9f), (magnitude << 20) + F8_REBIAS);
    store_vi(dst, choose(magnitude == F8_NAN, splat(0x7fc00000), (codes & INT32_MIN) | size));
}

INLINE void to_f8(const void *src, void *dst) {
    vi bits = load_vi(src), magnitude = bits & INT32_MAX;
    vi subnormal = (vi)((vf)magnitude + 0x1p14f) - (int32_t)bits_of(0x1p14f);
    vi normal = (magnitude - F8_REBIAS + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
    vi size = choose(magnitude < (int32_t)bits_of(0x1p-6f), subnormal, normal);
    size = choose(magnitude >= (int32_t)bits_of(448.0f), splat(F8_LARGEST), size);
    vi codes[PARTS] = {choose(is_nan(bits), splat(F8_NAN), (bits >> 31 & -128) | size)};
    bytes16 bytes = narrow(codes);
    memcpy(dst, &bytes, LANES);
}

/* The last few elements go through a whole vector on the stack. */
#define CONVERT(step, from_bytes, to_bytes)                                                            \
    const char *from = (const char *)src;                                                              \
    char *to = (char *)dst;                                                                            \
    for (; n >= LANES; n -= LANES, from += LANES * from_bytes, to += LANES * to_bytes) {               \
        prefetch(ahead_of(from), 1);                                                                   \
        prefetch(ahead_of(to), 1);                                                                     \
        step(from, to);                                                                                \
    }                                                                                                  \
    if (n > 0) {                                                                                       \
        char rest[VECTOR_BYTES] = {0};                                                                 \
        memcpy(rest, from, n * from_bytes);                                                            \
        step(rest, rest);                                                                              \
        memcpy(to, rest, n * to_bytes);                                                                \
    }

void dequant_f16(const void *src, float *dst, int64_t n) { CONVERT(from_f16, 2, 4) }
void dequant_bf16(const void *src, float *dst, int64_t n) { CONVERT(from_bf16, 2, 4) }
void dequant_f8_e4m3(const void *src, float *dst, int64_t n) { CONVERT(from_f8, 1, 4) }
void quant_f16(const float *src, void *dst, int64_t n) { CONVERT(to_f16, 4, 2) }
void quant_bf16(const float *src, void *dst, int64_t n) { CONVERT(to_bf16, 4, 2) }
void quant_f8_e4m3(const float *src, void *dst, int64_t n) { CONVERT(to_f8, 4, 1) }
