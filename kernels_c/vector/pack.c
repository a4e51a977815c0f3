/* GGUF rows to packed panels, field by field as the type's table row lists them. */
#include "vector/tile.h"

enum { MAX_BLOCK_BYTES = sizeof(block_q6_k) };

/* One block of each row of a panel. */
typedef struct {
    const uint8_t *first;
    size_t stride, bytes;
} panel_rows;

/* The field of up to 4 bytes at `offset`, in each lane's low bits, read without leaving the block. */
INLINE vi load_column(panel_rows rows, size_t offset, size_t bytes) {
    vi words[4];
    if (offset + 16 <= rows.bytes) {
        load_columns(rows.first + offset, rows.stride, words);
        return words[0];
    }
    load_columns(rows.first + offset + bytes - 16, rows.stride, words);
    return shift_right(words[3], 32 - 8 * bytes);
}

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

/* The even words and the odd words are each a 4 x 4 matrix of bytes to transpose. */
static void pack_run(const uint8_t *first, size_t stride, uint8_t *out) {
    vi words[8];
    load_columns(first, stride, words);
    load_columns(first + 16, stride, words + 4);
    UNROLL for (int odd = 0; odd < 2; odd++) {
        vi *w = words + odd;
        exchange(&w[0], &w[4], 16, 0x0000ffff);
        exchange(&w[2], &w[6], 16, 0x0000ffff);
        exchange(&w[0], &w[2], 8, 0x00ff00ff);
        exchange(&w[4], &w[6], 8, 0x00ff00ff);
        UNROLL for (int i = 0; i < 4; i++) store_vi(out + (4 * odd + i) * VECTOR_BYTES, w[2 * i]);
    }
}

static void pack_block(const field *fields, panel_rows rows, uint8_t *panel) {
    for (const field *f = fields; f->kind != FIELD_END; f++) {
        for (size_t at = f->offset, end = at + f->bytes; at < end;) {
            uint8_t *out = panel + at * LANES;
            if (f->kind == FIELD_RUNS) {
                pack_run(rows.first + at, rows.stride, out);
                at += 32;
            } else if (end - at >= 16) {
                vi words[4];
                load_columns(rows.first + at, rows.stride, words);
                UNROLL for (int i = 0; i < 4; i++) store_vi(out + i * VECTOR_BYTES, words[i]);
                at += 16;
            } else {
                vi column = load_column(rows, at, smaller(f->bytes, 4));
                if (f->kind == FIELD_BYTE) {
                    vi parts[PARTS] = {shift_left(column, 24) >> 24};
                    bytes16 bytes = narrow(parts);
                    memcpy(out, &bytes, LANES);
                } else if (f->kind == FIELD_HALF) {
                    store_u16s(out, column & 0xffff);
                } else {
                    store_vi(out, f->kind == FIELD_BITS ? spread_bits(column) : column);
                }
                at += 4;
            }
        }
    }
}

void pack_group(const tile_type *type, const uint8_t *rows, size_t stride, size_t count, size_t blocks, uint8_t *out) {
    size_t bytes = type->weight_bytes, group_rows = type->panels * LANES;
    uint8_t padded[PANELS * LANES * MAX_BLOCK_BYTES];
    if (count < group_rows) memset(padded, 0, group_rows * bytes);
    for (size_t b = 0, prefetched = 0; b < blocks; b++) {
        /* A group reads too many rows at once for the CPU to see them as streams. */
        for (; prefetched < (b + 1) * bytes; prefetched += 64)
            for (size_t r = 0; r < group_rows; r++) PREFETCH(rows, (group_rows + r) * stride + prefetched, 2);
        panel_rows block = {rows + b * bytes, stride, bytes};
        if (count < group_rows) {
            for (size_t r = 0; r < count; r++) memcpy(padded + r * bytes, block.first + r * stride, bytes);
            block = (panel_rows){padded, bytes, bytes};
        }
        for (size_t r = 0; r < group_rows; r += LANES, out += LANES * bytes)
            pack_block(type->fields, (panel_rows){block.first + r * block.stride, block.stride, bytes}, out);
    }
}
