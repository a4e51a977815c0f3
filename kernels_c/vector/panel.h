/* Reading packed panel blocks. */
#ifndef PARITY_PANEL_H
#define PARITY_PANEL_H

#include "vector/pack.h"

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

/* The four low nibbles, each in a byte. */
INLINE vi spread_nibbles(vi nibbles) {
    vi pairs = (nibbles & 255) | (shift_left(nibbles, 8) & 0x00ff0000);
    return (pairs | shift_left(pairs, 4)) & each_byte(15);
}

/* (dmin * dx) * Z. Strip j of the block holds the sums that go with mins[j]. */
INLINE vf min_term(vf dmin, const vi *mins, int count, const strip *x, size_t tokens) {
    vi dot = {0};
    UNROLL for (int j = 0; j < count; j++) dot = dot2(dot, mins[j], splat(x[j * tokens].start));
    return (dmin * x->d) * to_floats(dot);
}

/* Adds one panel block to a lone token's sums, and prefetches as many bytes from `ahead` on. */
#define ADD_LONE(W) INLINE void add_lone_##W(const uint8_t *panel, const strip *x, vf *sums, uintptr_t ahead)

#define LONE_SUMS(slots) ((slots) == LANE_SLOTS ? LANE_SLOTS : 1) /* of a panel */

INLINE void copy_sums(vf *to, const vf *from, int count) { UNROLL for (int i = 0; i < count; i++) to[i] = from[i]; }

/* Defines tile_W around add_blocks_W, add_lone_W and the fields of W. A lone token's GGUF rows are packed as they are
 * multiplied, mostly in registers. */
#define DEFINE_TILE(W, X, elements, strips, panels, slots, zero_point, prepare, ...)                           \
    enum { BYTES_##W = LANES * sizeof(block_##W) };                                                            \
    static const field fields_##W[5] = {__VA_ARGS__};                                                          \
    static void pack_panel_##W(const uint8_t *rows, size_t stride, size_t blocks, uint8_t *out) {              \
        for (; blocks; blocks--, rows += sizeof(block_##W), out += (panels) * BYTES_##W)                       \
            pack_block(fields_##W, sizeof(block_##W), rows, stride, out);                                      \
    }                                                                                                          \
    static void multiply_rows_##W(const uint8_t *rows, size_t stride, size_t blocks, const strip *x, vf *sums, \
                                  uintptr_t ahead) {                                                           \
        vf held[LONE_SUMS(slots)];                                                                             \
        copy_sums(held, sums, LONE_SUMS(slots));                                                               \
        for (; blocks; blocks--, rows += sizeof(block_##W), x += (strips), ahead += BYTES_##W) {               \
            _Alignas(vi) uint8_t panel[BYTES_##W];                                                             \
            prefetch_page(ahead);                                                                              \
            pack_block(fields_##W, sizeof(block_##W), rows, stride, panel);                                    \
            add_lone_##W(panel, x, held, ahead);                                                               \
        }                                                                                                      \
        copy_sums(sums, held, LONE_SUMS(slots));                                                               \
    }                                                                                                          \
    static MULTIPLY(multiply_##W) { add_blocks_##W(packed, blocks, x, tokens, sums, ahead); }                  \
    static MULTIPLY_STREAMS(multiply_streams_##W) {                                                            \
        for (; blocks; blocks--, x += (strips), packed += (panels) * BYTES_##W) {                              \
            for (size_t s = 0; s < streams; s++) {                                                             \
                const uint8_t *panel = packed + s * distance;                                                  \
                uintptr_t ahead = (uintptr_t)panel + BYTES_##W + STREAM_LEAD;                                  \
                prefetch_page(ahead);                                                                          \
                UNROLL for (int p = 0; p < (panels); p++, panel += BYTES_##W, ahead += BYTES_##W)              \
                    add_lone_##W(panel, x, sums + s * (panels) * (slots) + p, ahead);                          \
            }                                                                                                  \
        }                                                                                                      \
    }                                                                                                          \
    _Static_assert((panels) * (slots) <= LANE_SLOTS, "a lone token's sums must fit the stack");                \
    _Static_assert((int)(panels) <= MAX_PANELS && MOST_TOKENS(slots) * (panels) * (slots) <= MAX_GROUP_SUMS && \
                       MOST_TOKENS(slots) * (strips) <= STACK_STRIPS &&                                        \
                       (panels) * LANES * sizeof(block_##W) <= STACK_PACKED_BYTES,                             \
                   "one block of a group must fit the stack's buffers");                                       \
    const tile_type tile_##W = {elements, strips, sizeof(block_##W), BLOCKS_OF(X, elements), sizeof(block_##X), \
                                panels, slots, MOST_TOKENS(slots), zero_point, FINAL_FACTOR(W), prepare,       \
                                pack_panel_##W, multiply_##W, multiply_streams_##W, multiply_rows_##W, {__VA_ARGS__}};

#endif
