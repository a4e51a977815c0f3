/* Floats to and from F16 and BF16. */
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
void quant_f16(const float *src, void *dst, int64_t n) { CONVERT(to_f16, 4, 2) }
void quant_bf16(const float *src, void *dst, int64_t n) { CONVERT(to_bf16, 4, 2) }
