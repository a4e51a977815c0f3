/* Scalar decoding of the types whose elements come from a grid. */
#ifndef PARITY_REF_DECODE_GRIDS_H
#define PARITY_REF_DECODE_GRIDS_H

#include "common/grids.h"
#include "ref/decode.h"

/* Eight elements from their `width`-bit levels and their sign bits. */
INLINE void decode_eight(uint32_t levels, int width, unsigned signs, const int8_t *table, int8_t *values) {
    for (int i = 0; i < 8; i++) values[i] = table[(levels >> width * i & ((1 << width) - 1)) | (signs >> i & 1) << 3];
}

/* Seven signs are stored, and the eighth makes the number of set bits even. */
INLINE unsigned eight_signs(uint32_t stored) { return (stored & 127) | __builtin_parity(stored & 127) << 7; }

INLINE int odd_scale(unsigned stored) { return 2 * stored + 1; }
INLINE unsigned nibble(const uint8_t *bytes, int index) { return bytes[index / 2] >> index % 2 * 4 & 15; }

/* In each of these, g counts groups of 8 elements. */
static inline void decode_iq1_s(const block_iq1_s *b, decoded_block *w) {
    w->d = load_half(b->d);
    for (int g = 0; g < 32; g++) {
        unsigned high = load_u16(b->high[g / 4]), entry = b->low[g] | (high >> g % 4 * 3 & 7) << 8;
        w->scales[g / 2] = odd_scale(high >> 12 & 7);
        decode_eight(IQ1_GRID[entry], 2, high >> 15 ? 255 : 0, IQ1_VALUES, w->values + 8 * g);
    }
}

static inline void decode_iq1_m(const block_iq1_m *b, decoded_block *w) {
    unsigned d = 0;
    for (int i = 0; i < 4; i++) d |= load_u16(b->scales[i]) >> 12 << 4 * i;
    w->d = half_to_float(d);
    for (int g = 0; g < 32; g++) {
        unsigned high = nibble(b->high, g), entry = b->low[g] | (high & 7) << 8;
        w->scales[g / 2] = odd_scale(load_u16(b->scales[g / 8]) >> g / 2 % 4 * 3 & 7);
        decode_eight(IQ1_GRID[entry], 2, high >> 3 ? 255 : 0, IQ1_VALUES, w->values + 8 * g);
    }
}

static inline void decode_iq2_xxs(const block_iq2_xxs *b, decoded_block *w) {
    w->d = load_half(b->d);
    for (int g = 0; g < 32; g++) {
        unsigned entry = b->strips[g / 4].entries[g % 4];
        uint32_t signs = load_u32(b->strips[g / 4].signs);
        w->scales[g / 2] = odd_scale(signs >> 28);
        decode_eight(IQ2_XXS_GRID[entry], 2, eight_signs(signs >> g % 4 * 7), IQ2_VALUES, w->values + 8 * g);
    }
}

static inline void decode_iq2_xs(const block_iq2_xs *b, decoded_block *w) {
    w->d = load_half(b->d);
    for (int g = 0; g < 32; g++) {
        unsigned group = load_u16(b->groups[g]);
        w->scales[g / 2] = odd_scale(nibble(b->scales, g / 2));
        decode_eight(IQ2_XS_GRID[group & 511], 2, eight_signs(group >> 9), IQ2_VALUES, w->values + 8 * g);
    }
}

static inline void decode_iq2_s(const block_iq2_s *b, decoded_block *w) {
    w->d = load_half(b->d);
    for (int g = 0; g < 32; g++) {
        unsigned entry = b->low[g] | field(b->high, 2, 1, g) << 8;
        w->scales[g / 2] = odd_scale(nibble(b->scales, g / 2));
        decode_eight(IQ2_S_GRID[entry], 2, b->signs[g], IQ2_VALUES, w->values + 8 * g);
    }
}

static inline void decode_iq3_xxs(const block_iq3_xxs *b, decoded_block *w) {
    w->d = load_half(b->d);
    for (int g = 0; g < 32; g++) {
        uint32_t levels = IQ3_XXS_GRID[b->low[2 * g]] | (uint32_t)IQ3_XXS_GRID[b->low[2 * g + 1]] << 16;
        uint32_t signs = load_u32(b->signs[g / 4]);
        w->scales[g / 2] = odd_scale(signs >> 28);
        decode_eight(levels, 4, eight_signs(signs >> g % 4 * 7), IQ3_XXS_VALUES, w->values + 8 * g);
    }
}

static inline void decode_iq3_s(const block_iq3_s *b, decoded_block *w) {
    w->d = load_half(b->d);
    for (int g = 0; g < 32; g++) {
        uint32_t first = IQ3_S_GRID[b->low[2 * g] | field(b->high, 1, 1, 2 * g) << 8];
        uint32_t second = IQ3_S_GRID[b->low[2 * g + 1] | field(b->high, 1, 1, 2 * g + 1) << 8];
        w->scales[g / 2] = odd_scale(nibble(b->scales, g / 4));
        decode_eight(first | second << 16, 4, b->signs[g], IQ3_S_VALUES, w->values + 8 * g);
    }
}

#endif
