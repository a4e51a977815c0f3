/* Packed panels back to GGUF rows: the reverse of pack.h, one lane at a time. It serves a few rows of an embedding
 * table, so it is plain rather than fast. */
#include "parity_kernels.h"
#include "vector/tile.h"

static uint32_t gather_bits(uint32_t spread) {
    uint32_t bits = 0;
    for (int bit = 0; bit < 32; bit++) bits |= (spread >> (bit % 4 * 8 + bit / 8 + (bit & 4)) & 1) << bit;
    return bits;
}

static void unpack_runs(field f, const uint8_t *words, uint8_t *out) {
    for (size_t at = 0; at < f.bytes; at++) {
        size_t word = at / 32 * 8 + at % 8;
        out[at] = words[word * VECTOR_BYTES + at % 32 / 8];
    }
    if (!MIXES_SUB_BLOCKS) return;
    for (size_t at = 0; f.kind == FIELD_MIXED_RUNS && at < f.bytes; at += 64) {
        bytes16 inner = load_16(out + at + 16);
        store_16(out + at + 16, load_16(out + at + 32));
        store_16(out + at + 32, inner);
    }
    for (size_t at = 0; f.kind == FIELD_MIXED_BIT_RUN && at < 16; at++) {
        uint8_t difference = (out[at] >> 2 ^ out[at + 16]) & 0x33;
        out[at] ^= difference << 2;
        out[at + 16] ^= difference;
    }
}

static void unpack_field(field f, const uint8_t *from, size_t lane, uint8_t *out) {
    const uint8_t *words = from + 4 * lane;
    switch (f.kind) {
    case FIELD_BYTE: *out = from[lane]; break;
    case FIELD_HALF: memcpy(out, from + 2 * lane, 2); break;
    case FIELD_BITS: store_u32(out, gather_bits(load_u32(words))); break;
    case FIELD_WORDS:
        for (size_t at = 0; at < f.bytes; at += 4) memcpy(out + at, words + at * LANES, 4);
        break;
    default: unpack_runs(f, words, out);
    }
}

static void unpack(const tile_type *type, const uint8_t *packed, uint8_t *out, size_t K, size_t begin, size_t end) {
    size_t bytes = type->weight_bytes, blocks = K / type->elements, group_rows = type->panels * LANES;
    for (size_t row = begin; row < end; row++) {
        size_t place = row % group_rows, lane = row % LANES;
        for (size_t b = 0; b < blocks; b++, out += bytes) {
            const uint8_t *panel = packed + ((row - place) * blocks + b * group_rows + place - lane) * bytes;
            for (const field *f = type->fields; f->kind != FIELD_END; f++)
                unpack_field(*f, panel + f->offset * LANES, lane, out + f->offset);
        }
    }
}

#define DEFINE_UNPACK(W, X, ELEMENTS)                                                    \
    void unpack_##W(const void *packed, void *rows, int K, int row_begin, int row_end) { \
        unpack(&tile_##W, packed, rows, K, row_begin, row_end);                          \
    }
FOR_EACH_WEIGHT_TYPE(DEFINE_UNPACK)
