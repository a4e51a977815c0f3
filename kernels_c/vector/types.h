/* Vector types, on which C's operators work lane by lane, and what every simd.h builds on them.
 *
 * A simd.h defines these before it includes this file:
 *   LANES          32-bit lanes in a vector: 4, 8 or 16
 *   BYTE_BIAS      128 where a byte product takes one unsigned and one signed operand; 0 where both are signed
 *   HAS_DOT4       whether it defines dot4, or else dot32
 *   HAS_TILES      whether it defines AMX's tile instructions
 * and these after it. In a dot product a lane of `w` is one word of four codes, and `x` is 8 words that all
 * lanes share.
 *   vi dot4(acc, w, x, word)                acc + w . x[word]
 *   vi dot32(acc, w[8], x, max_code)        acc + w[0] . x[0] + ... + w[7] . x[7]; no |code| is above max_code
 *   vi dot2(acc, a, b)                      acc + a . b, where a lane holds two int16
 *   vi scaled_dot(acc, w, x, word, scales, kind)    as dot4, with each two products times their int16 scale
 *   void load_columns(rows, stride, out[4])         lane r of out[i] = word i of the 16 bytes at rows + r * stride
 *   vi look_up(table, indices), bytes16 look_up16   table[index] for each byte, which is below 16
 *   vi widen(bytes, part), bytes16 narrow(parts)    16 signed bytes to and from PARTS vectors
 *   vi load_u16s(p), void store_u16s(p, v)          LANES values below 65,536
 *   vf load_halves(p), void store_halves(p, v), float half_at(p)    or include vector/soft_halves.h
 *   vi max_lanes(a, b), int largest_lane(v), int sum_bytes(bytes)     all signed */
#ifndef PARITY_VECTOR_TYPES_H
#define PARITY_VECTOR_TYPES_H

#include <stdbool.h>

#include "common/numbers.h"

enum { VECTOR_BYTES = 4 * LANES, PARTS = 16 / LANES };

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef int16_t vi16 __attribute__((vector_size(4 * LANES)));
typedef uint16_t vu16 __attribute__((vector_size(4 * LANES)));
typedef uint8_t vu8 __attribute__((vector_size(4 * LANES)));
typedef uint8_t bytes16 __attribute__((vector_size(16)));
typedef uint32_t words4 __attribute__((vector_size(16)));

/* What scaled_dot is given: unsigned codes and one scale held twice, or signed codes, two scales and an x that
 * has BYTE_BIAS added. */
typedef enum { UNSIGNED_ONE_SCALE, SIGNED_TWO_SCALES } scaled_kind;

#ifndef UNROLL
#ifdef __clang__
/* A plain `unroll` acts before inlining has made the count a constant, and leaves a loop. Sanitizers may prevent
 * unrolling altogether, which needs no warning. */
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#endif

#ifdef __clang__
#define SHUFFLE16(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE16(a, b, ...) __builtin_shuffle(a, b, (bytes16){__VA_ARGS__})
#endif

INLINE vi load_vi(const void *p) { vi v; memcpy(&v, p, sizeof v); return v; }
INLINE vf load_vf(const void *p) { vf v; memcpy(&v, p, sizeof v); return v; }
INLINE bytes16 load_16(const void *p) { bytes16 v; memcpy(&v, p, sizeof v); return v; }
INLINE void store_vi(void *p, vi v) { memcpy(p, &v, sizeof v); }
INLINE void store_vf(void *p, vf v) { memcpy(p, &v, sizeof v); }
INLINE void store_16(void *p, bytes16 v) { memcpy(p, &v, sizeof v); }

INLINE vi splat(int32_t value) { return (vi){0} + value; }
INLINE vi splat_word(const int8_t *x, int word) { return splat((int32_t)load_u32(x + 4 * word)); }
INLINE vf to_floats(vi v) { return __builtin_convertvector(v, vf); }
INLINE vi shift_left(vi v, int bits) { return (vi)((vu)v << bits); }
INLINE vi shift_right(vi v, int bits) { return (vi)((vu)v >> bits); }
INLINE vi choose(vi mask, vi if_set, vi if_clear) { return (mask & if_set) | (~mask & if_clear); }
INLINE int32_t each_byte(uint8_t byte) { return (int32_t)(byte * 0x01010101u); }

#endif
