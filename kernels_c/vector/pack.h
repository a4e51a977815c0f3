/* One block of LANES GGUF rows to a packed panel block, field by field as the type's table row lists them. */
#ifndef PARITY_PACK_H
#define PARITY_PACK_H

#include "vector/tile.h"

/* Exchanges the bits `mask` of b with those `distance` higher in a. */
INLINE void exchange(vi *a, vi *b, int distance, int32_t mask) {
    vi difference = (shift_right(*a, distance) ^ *b) & mask;
    *a ^= shift_left(difference, distance);
    *b ^= difference;
}

/* Exchanges the digits 0 and 3, and 1 and 4, of each bit's position. */
INLINE vi spread_bits(vi bits) {
    exchange(&bits, &bits, 7, 0x00aa00aa);
    exchange(&bits, &bits, 14, 0x0000cccc);
    return bits;
}

#ifndef HAS_LOAD_RUN
/* The even words and the odd words are each a 4 x 4 matrix of bytes to transpose. */
INLINE void load_run(const uint8_t *first_half, const uint8_t *second_half, size_t stride, vi out[8]) {
    vi words[8];
    load_columns(first_half, stride, words);
    load_columns(second_half, stride, words + 4);
    UNROLL for (int odd = 0; odd < 2; odd++) {
        vi *w = words + odd;
        exchange(&w[0], &w[4], 16, 0x0000ffff);
        exchange(&w[2], &w[6], 16, 0x0000ffff);
        exchange(&w[0], &w[2], 8, 0x00ff00ff);
        exchange(&w[4], &w[6], 8, 0x00ff00ff);
        UNROLL for (int i = 0; i < 4; i++) out[4 * odd + i] = w[2 * i];
    }
}
#endif

INLINE void pack_runs(field_kind kind, size_t bytes, const uint8_t *from, size_t stride, uint8_t *to) {
    bool mix = MIXES_SUB_BLOCKS && kind == FIELD_MIXED_RUNS;
    for (size_t run = 0; run < bytes / 32; run++, to += 8 * VECTOR_BYTES) {
        const uint8_t *first_half = from + (mix ? run / 2 * 64 + run % 2 * 16 : run * 32);
        vi words[8];
        load_run(first_half, first_half + (mix ? 32 : 16), stride, words);
        UNROLL for (int l = 0; l < 8; l++) {
            if (MIXES_SUB_BLOCKS && kind == FIELD_MIXED_BIT_RUN) exchange(&words[l], &words[l], 14, 0x0000cccc);
            store_vi(to + l * VECTOR_BYTES, words[l]);
        }
    }
}

/* Up to 4 bytes from `at` on, and whatever follows. They come from the block's first or last 16 bytes if they
 * can, so that nothing beyond it is read and the compiler can share one transposition among small fields. */
INLINE vi load_column(size_t at, size_t bytes, size_t block_bytes, const uint8_t *block, size_t stride) {
    size_t start = at + bytes <= 16 ? 0 : smaller(at, block_bytes - 16);
    size_t word = (at - start) / 4, skipped = (at - start) % 4;
    vi words[4];
    load_columns(block + start, stride, words);
    vi column = shift_right(words[word], 8 * skipped);
    return skipped + bytes > 4 ? column | shift_left(words[word + 1], 32 - 8 * skipped) : column;
}

INLINE void pack_field(field f, size_t block_bytes, const uint8_t *block, size_t stride, uint8_t *panel) {
    const field_kind kind = f.kind;
    const size_t at = f.offset, bytes = f.bytes;
    uint8_t *to = panel + at * LANES;
    if (kind == FIELD_BYTE) {
        bytes16 narrowed = narrow((vi[PARTS]){shift_left(load_column(at, 1, block_bytes, block, stride), 24) >> 24});
        memcpy(to, &narrowed, LANES);
    } else if (kind == FIELD_HALF) {
        store_u16s(to, load_column(at, 2, block_bytes, block, stride) & 0xffff);
    } else if (kind == FIELD_BITS) {
        store_vi(to, spread_bits(load_column(at, 4, block_bytes, block, stride)));
    } else if (kind == FIELD_WORDS && bytes < 16) {
        UNROLL for (size_t i = 0; i < bytes; i += 4)
            store_vi(to + i * LANES, load_column(at + i, 4, block_bytes, block, stride));
    } else if (kind == FIELD_WORDS) {
        UNROLL for (size_t i = 0; i < bytes; i += 16) {
            vi words[4];
            load_columns(block + at + i, stride, words);
            UNROLL for (size_t j = 0; j < 4; j++) store_vi(to + (i + 4 * j) * LANES, words[j]);
        }
    } else if (kind != FIELD_END) {
        pack_runs(kind, bytes, block + at, stride, to);
    }
}

/* Not a loop, so that each field is a constant by the time that its own loops are unrolled. */
INLINE void pack_block(const field fields[5], size_t block_bytes, const uint8_t *block, size_t stride, uint8_t *panel) {
    pack_field(fields[0], block_bytes, block, stride, panel);
    pack_field(fields[1], block_bytes, block, stride, panel);
    pack_field(fields[2], block_bytes, block, stride, panel);
    pack_field(fields[3], block_bytes, block, stride, panel);
    pack_field(fields[4], block_bytes, block, stride, panel);
}

#endif
