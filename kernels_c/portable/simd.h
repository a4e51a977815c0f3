/* The primitives of vector/types.h in plain C, for any CPU. They have the `amx` build's signedness and, as its model,
 * its lanes and tiles. With PARITY_PORT they have four lanes, which Clang turns into WebAssembly's SIMD. */
#ifndef PARITY_SIMD_H
#define PARITY_SIMD_H

#ifdef PARITY_PORT
#define LANES 4
#define HAS_TILES 0
#else
#define LANES 16
#define HAS_TILES 1
#endif
#define BYTE_BIAS 128
#define HAS_DOT4 1
#define PANELS(max_code) 2
#define TOKEN_STEP(max_code) 4
#define LANE_STEP 8
/* Each operation is already several of the host's, so unrolling would only slow the compiler. */
#define UNROLL
#include "vector/types.h"

#define MODEL static __attribute__((noinline, unused))

/* A byte times a byte fits an int16, signed or not. */
INLINE vi16 even_bytes(vi v, bool is_signed) { return is_signed ? (vi16)((vu16)v << 8) >> 8 : (vi16)v & 255; }
INLINE vi16 odd_bytes(vi v, bool is_signed) { return is_signed ? (vi16)v >> 8 : (vi16)((vu16)v >> 8); }

INLINE vi dot_of_bytes(vi w, bool w_is_signed, vi x) {
    vi even = (vi)(even_bytes(w, w_is_signed) * even_bytes(x, true));
    vi odd = (vi)(odd_bytes(w, w_is_signed) * odd_bytes(x, true));
    return low_int16(even) + (even >> 16) + low_int16(odd) + (odd >> 16);
}

MODEL vi dot4(vi acc, vi w, const int8_t *x, int word) { return acc + dot_of_bytes(w, false, splat_word(x, word)); }
MODEL vi dot2(vi acc, vi a, vi b) { return acc + low_int16(a) * low_int16(b) + (a >> 16) * (b >> 16); }

typedef struct { vi total; } running_dot;

INLINE running_dot add_word(running_dot dot, vi w, const int8_t *x, int word, int last, int max_code) {
    return (void)last, (void)max_code, (running_dot){dot4(dot.total, w, x, word)};
}

MODEL vi scaled_dot(vi acc, vi w, const int8_t *x, int word, vi scales, int zero_point) {
    vi s = subtract_bytes(w, zero_point), shared = splat_word(x, word);
    vi16 even = even_bytes(s, true) * even_bytes(shared, zero_point != 0);
    return dot2(acc, (vi)(even + odd_bytes(s, true) * odd_bytes(shared, zero_point != 0)), scales);
}

/* Any zero point selects activations with no bias. */
MODEL vi two_scaled_dots(vi acc, const vi *w, const int8_t *x, int word, vi scales) {
    for (int i = word; i <= word + 2; i += 2) acc = scaled_dot(acc, w[i] + each_byte(1), x, i, scales, 1);
    return acc;
}

MODEL void load_columns(const uint8_t *rows, size_t stride, vi out[4]) {
    for (int i = 0; i < 4; i++)
        for (int r = 0; r < LANES; r++) out[i][r] = (int32_t)load_u32(rows + r * stride + 4 * i);
}

MODEL bytes16 look_up16(bytes16 table, bytes16 indices) {
    for (int i = 0; i < 16; i++) indices[i] = table[indices[i]];
    return indices;
}

MODEL vi look_up(bytes16 table, vi indices) {
    vu8 bytes = (vu8)indices;
    for (int i = 0; i < VECTOR_BYTES; i++) bytes[i] = table[bytes[i]];
    return (vi)bytes;
}

typedef uint16_t u16s __attribute__((vector_size(2 * LANES)));

typedef int32_t all_parts __attribute__((vector_size(64)));

MODEL vi widen(bytes16 bytes, int part) {
    all_parts wide = __builtin_convertvector((signed_bytes16)bytes, all_parts);
    return load_vi((const char *)&wide + part * VECTOR_BYTES);
}

MODEL bytes16 narrow(const vi parts[PARTS]) {
    all_parts wide;
    memcpy(&wide, parts, sizeof wide);
    return __builtin_convertvector(wide, bytes16);
}

MODEL vi load_u16s(const void *p) { u16s v; memcpy(&v, p, sizeof v); return __builtin_convertvector(v, vi); }
MODEL void store_u16s(void *p, vi v) { u16s low = __builtin_convertvector(v, u16s); memcpy(p, &low, sizeof low); }

MODEL vi max_lanes(vi a, vi b) { return choose(a > b, a, b); }

MODEL int largest_lane(vi v) {
    int largest = v[0];
    for (int i = 1; i < LANES; i++) largest = v[i] > largest ? v[i] : largest;
    return largest;
}

MODEL bool any_lane(vi condition) { return largest_lane(-condition); }

MODEL int sum_bytes(bytes16 a, bytes16 b) {
    int sum = 0;
    for (int i = 0; i < 16; i++) sum += (int8_t)a[i] + (int8_t)b[i];
    return sum;
}

#if HAS_TILES
#include "portable/amx_model.h"
#endif
#include "vector/soft_halves.h"

#endif
