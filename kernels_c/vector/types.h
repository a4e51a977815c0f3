/* Vector types, on which C's operators work lane by lane, and what every simd.h builds on them.
 *
 * A simd.h defines these before it includes this file:
 *   LANES          32-bit lanes in a vector: 4, 8 or 16
 *   BYTE_BIAS      128 where a byte product takes one unsigned and one signed operand; 0 where both are signed
 *   HAS_DOT4       whether one instruction adds a dot of four bytes to a 32-bit lane
 *   HAS_TILES      whether it defines AMX's tile instructions
 *   PANELS(max_code), TOKEN_STEP(max_code)    the panels and tokens that strip_tile.h multiplies at once. Panels
 *                  share each load of activations, and both give sums that do not wait for each other
 *   LANE_STEP      the tokens that lane_types.c multiplies at once
 *   PAIRS_TOKENS   optional: it has add_strips_of_two(dot, other_dot, w[8], x, other_x), for all 8 words at once
 *   SPLAT_FLOAT    optional: a broadcast of a float, where that is quicker than one of an integer
 *   TO_DOUBLES     optional: widens half a vector of floats, where GCC would do so in pieces
 * and these after it. In a dot product a lane of `w` is one word of four codes, and `x` is words that all
 * lanes share.
 *   running_dot                             a struct whose first member is `vi total`; the others start as 0
 *   running_dot add_word(dot, w, x, word, last, max_code)    adds w . x[word]. A dot takes the words from 0 or 4
 *                                           to `last`, which is 3 or 7, and `total` is right only then
 *   running_dot add_two_words(dot, w[8], x, word)    with SUMS_BYTE_PAIRS: add_word twice, for whole bytes, if the
 *                                           four magnitudes of x that meet in each int16 sum to under 256
 *   running_dot subtract_word(dot, w, x, word)    with SUMS_BYTE_PAIRS: takes each pair from its int16 of `total`
 *   vi dot2(acc, a, b)                      acc + a . b, where a lane holds two int16
 *   vi scaled_dot(acc, w, x, word, scales, zero_point)    acc + (w - zero_point) . x[word], each two products times
 *                                           their int16 scale. With no zero point w is signed, and x has BYTE_BIAS
 *   vi two_scaled_dots(acc, w, x, word, scales)    the same for two sub-blocks of unsigned codes, in `word` and
 *                                           word + 2 of w and x: one in each, or see MIXES_SUB_BLOCKS
 *   void load_columns(rows, stride, out[4])         lane r of out[i] = word i of the 16 bytes at rows + r * stride
 *   void load_run(first, second, stride, out[8])    optional, with HAS_LOAD_RUN: see FIELD_RUNS in vector/pack.h
 *   vi look_up(table, indices), bytes16 look_up16   table[index] for each byte, which is below 16
 *   vi look_up_pairs(table, entries, indices)    optional, with HAS_LOOK_UP_PAIRS: the same for each uint16 of *indices
 *   vi widen(bytes, part), bytes16 narrow(parts)    16 signed bytes to and from PARTS vectors
 *   vi load_u16s(p), void store_u16s(p, v)          LANES values below 65,536
 *   vf load_halves(p), void store_halves(p, v), float half_at(p)    or include vector/soft_halves.h
 *   bool any_lane(condition)                        for the result of a comparison
 *   vi max_lanes(a, b), int largest_lane(v), int sum_bytes(a, b)    all signed */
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
typedef int8_t signed_bytes16 __attribute__((vector_size(16)));
typedef uint32_t words4 __attribute__((vector_size(16)));

/* Bytes are multiplied in pairs, into int16, and widening those sums takes another multiplication. */
#define SUMS_BYTE_PAIRS (BYTE_BIAS != 0 && !HAS_DOT4)

enum {
    /* Products are summed in pairs, so two sub-blocks share two words: one has their low halves, one the high. */
    MIXES_SUB_BLOCKS = BYTE_BIAS != 0,
    /* Such a pair of whole bytes would saturate, unless the activations come as magnitudes and sign masks. */
    SPLITS_SIGNS = SUMS_BYTE_PAIRS,
    WHOLE_BYTE = 255, /* the max_code of codes that take all 8 bits */
    WHOLE_BYTE_BIAS = SPLITS_SIGNS ? 0 : BYTE_BIAS,
    SIGNS_WORD = 10, /* the word of x at which the sign masks begin */
};

#ifndef UNROLL
#ifdef __clang__
/* A plain `unroll` acts before inlining has made the count a constant, and leaves a loop. Sanitizers may prevent
 * unrolling altogether, which needs no warning. */
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif
#endif

#ifdef __clang__
#define SHUFFLE16(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE16(a, b, ...) __builtin_shuffle(a, b, (bytes16){__VA_ARGS__})
#endif

INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

INLINE vi load_vi(const void *p) { vi v; memcpy(&v, p, sizeof v); return v; }
INLINE vf load_vf(const void *p) { vf v; memcpy(&v, p, sizeof v); return v; }
INLINE bytes16 load_16(const void *p) { bytes16 v; memcpy(&v, p, sizeof v); return v; }
INLINE void store_vi(void *p, vi v) { memcpy(p, &v, sizeof v); }
INLINE void store_vf(void *p, vf v) { memcpy(p, &v, sizeof v); }
INLINE void store_16(void *p, bytes16 v) { memcpy(p, &v, sizeof v); }

/* Memory that streams by is asked for this far ahead. A prefetch never faults, so it may run past a buffer; its
 * address is an integer because a pointer may not. */
INLINE uintptr_t ahead_of(const void *p) { return (uintptr_t)p + 4096; }

/* Returns the address after the bytes. */
INLINE uintptr_t prefetch(uintptr_t address, size_t bytes) {
    UNROLL for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch((const void *)(address + line));
    return address + bytes;
}

/* Asks for the start of a page well beyond `address`, so that its translation is ready when a stream gets there.
 * That helps on Zen 5, but slows a stream from memory by a quarter on Zen 3, so narrower builds leave it out. */
INLINE void prefetch_page(uintptr_t address) {
    if (LANES == 16) prefetch((address + 7 * 4096) / 4096 * 4096, 1);
}

INLINE vi splat(int32_t value) { return (vi){0} + value; }
INLINE vi splat_word(const int8_t *x, int word) {
#ifdef SPLAT_FLOAT
    return (vi)SPLAT_FLOAT(load_f32(x + 4 * word));
#else
    return splat((int32_t)load_u32(x + 4 * word));
#endif
}

INLINE vf to_floats(vi v) { return __builtin_convertvector(v, vf); }
INLINE vi shift_left(vi v, int bits) { return (vi)((vu)v << bits); }
INLINE vi shift_right(vi v, int bits) { return (vi)((vu)v >> bits); }
INLINE vi choose(vi mask, vi if_set, vi if_clear) { return (mask & if_set) | (~mask & if_clear); }
INLINE vi low_int16(vi v) { return shift_left(v, 16) >> 16; }
INLINE vi subtract_bytes(vi v, uint8_t amount) { return (vi)((vu8)v - amount); }
INLINE int32_t each_byte(uint8_t byte) { return (int32_t)(byte * 0x01010101u); }

#endif
