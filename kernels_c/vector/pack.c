/* GGUF rows to packed panels, field by field as the type's table row lists them. */
#include "vector/tile.h"

enum { PIECE_BYTES = 432 }; /* of a row; a panel's worth stays in the L1 cache while its fields take turns */

/* Some blocks of each row of a panel, and where they go: each packed block is `step` bytes after the last. */
typedef struct {
    const uint8_t *first;
    size_t stride, block_bytes, blocks;
    uint8_t *out;
    size_t step;
} piece;

/* Sets `from` and `to` to the byte `at` of each block in turn. */
#define FOR_EACH_BLOCK(p, at)                          \
    const uint8_t *from = (p).first + (at);            \
    uint8_t *to = (p).out + (at) * LANES;              \
    for (size_t left = (p).blocks; left; left--, from += (p).block_bytes, to += (p).step)

/* Exchanges the bits `mask` of b with those `distance` higher in a. */
INLINE void exchange(vi *a, vi *b, int distance, int32_t mask) {
    vi difference = (shift_right(*a, distance) ^ *b) & mask;
    *a ^= shift_left(difference, distance);
    *b ^= difference;
}

/* Rotates each bit's 5-bit position by exchanging its digits 0 and 3, 1 and 4, 0 and 2, 1 and 2. */
INLINE vi spread_bits(vi bits) {
    exchange(&bits, &bits, 7, 0x00aa00aa);
    exchange(&bits, &bits, 14, 0x0000cccc);
    exchange(&bits, &bits, 3, 0x0a0a0a0a);
    exchange(&bits, &bits, 2, 0x0c0c0c0c);
    return bits;
}

/* The even words and the odd words are each a 4 x 4 matrix of bytes to transpose. The run's halves are at the
 * given offsets from `at`. */
static void pack_run(piece p, size_t at, ptrdiff_t first_half, ptrdiff_t second_half, bool mix_bits) {
    FOR_EACH_BLOCK(p, at) {
        vi words[8];
        load_columns(from + first_half, p.stride, words);
        load_columns(from + second_half, p.stride, words + 4);
        if (mix_bits) UNROLL for (int i = 0; i < 4; i++) exchange(&words[i], &words[i + 4], 2, 0x33333333);
        UNROLL for (int odd = 0; odd < 2; odd++) {
            vi *w = words + odd;
            exchange(&w[0], &w[4], 16, 0x0000ffff);
            exchange(&w[2], &w[6], 16, 0x0000ffff);
            exchange(&w[0], &w[2], 8, 0x00ff00ff);
            exchange(&w[4], &w[6], 8, 0x00ff00ff);
            UNROLL for (int i = 0; i < 4; i++) store_vi(to + (4 * odd + i) * VECTOR_BYTES, w[2 * i]);
        }
    }
}

static void pack_four_words(piece p, size_t at) {
    FOR_EACH_BLOCK(p, at) {
        vi words[4];
        load_columns(from, p.stride, words);
        UNROLL for (int i = 0; i < 4; i++) store_vi(to + i * VECTOR_BYTES, words[i]);
    }
}

/* A field of up to 4 bytes, read without leaving its block. */
INLINE void pack_column(piece p, size_t at, field_kind kind) {
    size_t bytes = kind == FIELD_BYTE ? 1 : kind == FIELD_HALF ? 2 : 4;
    FOR_EACH_BLOCK(p, at) {
        vi words[4], column;
        if (at + 16 <= p.block_bytes) {
            load_columns(from, p.stride, words);
            column = words[0];
        } else {
            load_columns(from + bytes - 16, p.stride, words);
            column = shift_right(words[3], 32 - 8 * bytes);
        }
        if (kind == FIELD_BYTE) {
            bytes16 narrowed = narrow((vi[PARTS]){shift_left(column, 24) >> 24});
            memcpy(to, &narrowed, LANES);
        } else if (kind == FIELD_HALF) {
            store_u16s(to, column & 0xffff);
        } else {
            store_vi(to, kind == FIELD_BITS ? spread_bits(column) : column);
        }
    }
}

static void pack_field(field f, piece p) {
    size_t at = f.offset, end = at + f.bytes;
    switch (f.kind) {
    case FIELD_BYTE: pack_column(p, at, FIELD_BYTE); break;
    case FIELD_HALF: pack_column(p, at, FIELD_HALF); break;
    case FIELD_BITS: pack_column(p, at, FIELD_BITS); break;
    case FIELD_WORDS:
        for (; at + 16 <= end; at += 16) pack_four_words(p, at);
        for (; at < end; at += 4) pack_column(p, at, FIELD_WORDS);
        break;
    default:
        for (bool first = true; at < end; at += 32, first = !first) {
            bool mix = MIXES_SUB_BLOCKS && f.kind == FIELD_MIXED_RUNS;
            pack_run(p, at, mix && !first ? -16 : 0, mix && first ? 32 : 16,
                     MIXES_SUB_BLOCKS && f.kind == FIELD_MIXED_BIT_RUN);
        }
    }
}

void pack_group(const tile_type *type, const uint8_t *rows, size_t stride, size_t count, size_t blocks, uint8_t *out) {
    size_t bytes = type->weight_bytes, group_rows = type->panels * LANES, most = PIECE_BYTES / bytes;
    uint8_t padded[LANES][PIECE_BYTES];
    for (size_t b = 0; b < blocks; b += most) {
        for (size_t row = 0; row < group_rows; row += LANES) {
            piece p = {rows + b * bytes, stride, bytes, smaller(most, blocks - b),
                       out + (b * group_rows + row) * bytes, group_rows * bytes};
            if (row + LANES <= count) {
                p.first += row * stride;
            } else {
                memset(padded, 0, sizeof padded);
                for (size_t r = row; r < count; r++) memcpy(padded[r - row], p.first + r * stride, p.blocks * bytes);
                p.first = padded[0], p.stride = PIECE_BYTES;
            }
            for (const field *f = type->fields; f->kind != FIELD_END; f++) pack_field(*f, p);
        }
    }
}
