/* Reading packed panel blocks. */
#ifndef PARITY_PANEL_H
#define PARITY_PANEL_H

#include "vector/tile.h"

#define AT(panel, W, name) ((panel) + offsetof(block_##W, name) * LANES)

INLINE vi word_at(const uint8_t *field, size_t word) { return load_vi(field + word * VECTOR_BYTES); }

/* Four codes' `width`-bit fields, moved up to bit `to` of their bytes, from the word that holds element e.
 * Fields are spread over runs of `run` bytes: first the lowest field of each byte, and so on. */
INLINE vi bit_fields(const uint8_t *field, unsigned width, unsigned run, unsigned e, unsigned to) {
    unsigned per_byte = 8 / width, from = e / run % per_byte * width;
    vi word = word_at(field, (e / (run * per_byte) * run + e % run) / 4);
    word = from >= to ? shift_right(word, from - to) : shift_left(word, to - from);
    return word & each_byte(((1 << width) - 1) << to);
}

INLINE vi subtract_bytes(vi v, uint8_t amount) { return (vi)((vu8)v - amount); }

/* Bytes 2 * pair and 2 * pair + 1 of each word, as two int16. */
INLINE vi int16_pair(vi word, int pair) {
    vi bytes = shift_right(word, 16 * pair);
    return (vi)((vi16)((shift_left(bytes, 8) & 0xff00) | shift_left(bytes, 16)) >> 8);
}

/* Byte `index` of each word, unsigned, in both int16. */
INLINE vi int16_twice(vi word, int index) {
    vi byte = shift_right(word, 8 * index) & 255;
    return byte | byte << 16;
}

/* (dmin * dx) * Z. Strip j of the block holds the sums that go with mins[j]. */
INLINE vf min_term(vf dmin, const vi *mins, int count, const strip *x, size_t tokens) {
    vi dot = {0};
    UNROLL for (int j = 0; j < count; j++) dot = dot2(dot, mins[j], splat(x[j * tokens].start));
    return (dmin * x->d) * to_floats(dot);
}

/* Asks for the weights that will be needed a little after these. */
INLINE void prefetch_weights(const uint8_t *packed, size_t bytes) {
    enum { DISTANCE = 4096 };
    UNROLL for (size_t line = 0; line < bytes; line += 64) PREFETCH(packed, DISTANCE + line, 3);
}

#endif
