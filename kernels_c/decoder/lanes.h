/* The vectors of the decoder's kernels. The `scalar` build has no simd.h, and gets one lane of plain C. */
#ifndef PARITY_DECODER_LANES_H
#define PARITY_DECODER_LANES_H

#include <stdbool.h>

#include "parity_kernels.h"

#if __has_include("simd.h")
#include "simd.h"

/* A vector's worth of doubles takes two registers, each of which widens a part of the floats. */
enum { SUM_PARTS = 2 };
typedef double vd __attribute__((vector_size(4 * LANES)));
typedef float float_part __attribute__((vector_size(2 * LANES)));

#ifndef TO_DOUBLES
#define TO_DOUBLES(floats) __builtin_convertvector(floats, vd)
#endif

INLINE vu lane_bits(vf v) { return (vu)v; }
INLINE vf lane_floats(vu bits) { return (vf)bits; }
INLINE vf pick(vi condition, vf if_true, vf if_false) { return (vf)choose(condition, (vi)if_true, (vi)if_false); }

/* Lane i of the result is lane i ^ 1 of x. */
INLINE vf swap_neighbours(vf x) {
    typedef uint64_t pairs __attribute__((vector_size(sizeof x)));
    return (vf)((pairs)x << 32 | (pairs)x >> 32);
}

/* Lane r of out[i] is rows[r * stride + i]. */
INLINE void load_four_columns(const float *rows, size_t stride, vf out[4]) {
    vi columns[4];
    load_columns((const uint8_t *)rows, stride * sizeof *rows, columns);
    UNROLL for (int i = 0; i < 4; i++) out[i] = (vf)columns[i];
}

/* Transposes 8 halves of each of 2 * LANES rows. The strides are in bytes. */
INLINE void transpose_eight_halves(const char *rows, size_t stride, char *out, size_t out_stride) {
    vi even[4], odd[4];
    load_columns((const uint8_t *)rows, 2 * stride, even);
    load_columns((const uint8_t *)rows + stride, 2 * stride, odd);
    UNROLL for (int i = 0; i < 4; i++, out += 2 * out_stride) {
        store_vi(out, (even[i] & 0xffff) | shift_left(odd[i], 16));
        store_vi(out + out_stride, shift_right(even[i], 16) | (odd[i] & ~0xffff));
    }
}
#else
#include "common/numbers.h"

#define LANES 1
#define UNROLL
typedef float vf;
typedef int32_t vi;
typedef uint32_t vu;

enum { SUM_PARTS = 1 };
typedef double vd;
typedef float float_part;
#define TO_DOUBLES(floats) (double)(floats)

INLINE vf load_vf(const void *p) { return load_f32(p); }
INLINE void store_vf(void *p, vf v) { store_f32(p, v); }
INLINE vu lane_bits(vf v) { return bits_of(v); }
INLINE vf lane_floats(vu bits) { return float_of(bits); }
INLINE vf pick(vi condition, vf if_true, vf if_false) { return condition ? if_true : if_false; }
INLINE void load_four_columns(const float *rows, size_t stride, vf out[4]) { (void)stride, memcpy(out, rows, 16); }
INLINE vf load_halves(const void *p) { return load_half(p); }
INLINE bool any_lane(vi condition) { return condition; }

INLINE void transpose_eight_halves(const char *rows, size_t stride, char *out, size_t out_stride) {
    for (int row = 0; row < 2; row++)
        for (int i = 0; i < 8; i++) memcpy(out + i * out_stride + 2 * row, rows + row * stride + 2 * i, 2);
}
#endif

/* Keeps the compiler from delaying x. GCC would put each sum's additions side by side, where each waits for the last. */
INLINE vf settled(vf x) {
#if defined(__AVX__) && LANES > 1
    __asm__ volatile("" : "+v"(x));
#endif
    return x;
}

INLINE int64_t at_most(int64_t limit, int64_t count) { return count < limit ? count : limit; }
INLINE vf every_lane(float value) { return lane_floats((vu){0} + bits_of(value)); }

/* The first `count` lanes, of at most LANES. The others read as 0 and are not written. */
INLINE vf load_first(const float *p, size_t count) {
    if (count >= LANES) return load_vf(p);
    float part[LANES] = {0};
    memcpy(part, p, count * sizeof *p);
    return load_vf(part);
}

INLINE void store_first(float *p, size_t count, vf v) {
    if (count >= LANES) {
        store_vf(p, v);
        return;
    }
    float part[LANES];
    store_vf(part, v);
    memcpy(p, part, count * sizeof *p);
}

/* Sets out[0..n) to `expression`, a vector at a time. In it, AT(array) is the same lanes of another array. */
#define AT(array) load_first((array) + lane_0, lanes_left)
#define MAP(out, n, expression)                                                                \
    for (int64_t lane_0 = 0, lanes_left = (n); lanes_left > 0; lane_0 += LANES, lanes_left -= LANES) \
    store_first((out) + lane_0, lanes_left, expression)

#endif
