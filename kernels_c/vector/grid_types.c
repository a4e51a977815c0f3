/* The IQ1, IQ2 and IQ3 types. A half of a strip is unpacked at a time, into the order of prepare's `transposed`
 * strips: byte j of word i is element 4j + i. That is how a grid's entries lie when two share a word. */
#include "common/grids.h"
#include "vector/block_tile.h"

#ifndef HAS_LOOK_UP_PAIRS
static inline vi look_up_pairs(const uint16_t *table, int entries, const vi *indices) {
    vu16 found = (vu16)*indices;
    for (int i = 0; i < 2 * LANES; i++) found[i] = table[found[i]];
    return (void)entries, (vi)found;
}
#endif
#define LOOK_UP(name, i) look_up_pairs(name##_GRID, name##_ENTRIES, &indices->pairs[i])

/* The `width` low bits, and those that are `distance` higher, as two int16. */
INLINE vi two_fields(vi bits, int width, int distance) {
    int32_t mask = (1 << width) - 1;
    return (bits & mask) | (shift_left(bits, 16 - distance) & mask << 16);
}

/* From two int16 of seven stored signs to four nibbles. The eighth sign makes the number of set bits even. */
INLINE vi complete_signs(vi sevens) {
    const bytes16 eight_if_odd = {0, 8, 8, 0, 8, 0, 0, 8, 8, 0, 0, 8, 0, 8, 8, 0};
    vi nibbles = (sevens | shift_left(sevens, 4)) & each_byte(15), odd = look_up(eight_if_odd, nibbles);
    return nibbles | ((odd ^ shift_left(odd, 8)) & 0x08000800);
}

INLINE vi odd_scale(vi stored, int width) { return shift_left(stored & ((1 << width) - 1), 1) + 1; }

/* `levels` has a level in the low bits of each byte, and bit i of each byte of `signs` belongs to word i. */
INLINE vi codes_of(vi levels, int width, vi signs, int i, const int8_t *values, uint8_t zero_point) {
    vi indices = (levels & each_byte((1 << width) - 1)) | (shift_left(signs, 3 - i) & each_byte(8));
    return look_up(load_16(values) + zero_point, indices);
}

/* A half from two entries of 8 elements. */
INLINE void unpack_eights(vi entries, vi signs, const int8_t *values, uint8_t zero_point, vi codes[4]) {
    UNROLL for (int i = 0; i < 4; i++) codes[i] = codes_of(shift_right(entries, 2 * i), 2, signs, i, values, zero_point);
}

/* A half from four entries of 4 elements: the first and third in one word, and the second and fourth in the other. */
INLINE void unpack_fours(vi entries[2], vi signs, const int8_t *values, uint8_t zero_point, vi codes[4]) {
    exchange(&entries[0], &entries[1], 8, 0x00ff00ff);
    UNROLL for (int i = 0; i < 4; i++)
        codes[i] = codes_of(shift_right(entries[i / 2], i % 2 * 4), 4, signs, i, values, zero_point);
}

/* The low bytes of the indices of half h's two entries. */
INLINE vi low_indices(const uint8_t *field, unsigned word, int h) {
    return two_fields(shift_right(word_at(field, word), 16 * h), 8, 8);
}

/* The low bytes of two of strip j's eight indices: of half i / 2, the first and third, or the second and fourth. */
INLINE vi alternate_indices(const uint8_t *field, unsigned j, int i) {
    return shift_right(word_at(field, 2 * j + i / 2), i % 2 * 8) & 0x00ff00ff;
}

BLOCK_RULE(iq1_s, SCALED_INTEGER, 9, 18, false)
HALF_SCALE(iq1_s)

INDEX(iq1_s) {
    vi high = from_unit(AT(panel, iq1_s, high), 16, j);
    UNROLL for (int h = 0; h < 2; h++)
        indices->pairs[h] = low_indices(AT(panel, iq1_s, low), j, h) | two_fields(shift_right(high, 6 * h), 3, 3) << 8;
}

UNPACK(iq1_s) {
    vi high = from_unit(AT(panel, iq1_s, high), 16, j), signs = shift_left(high, 16) >> 31;
    w->scales[0] = odd_scale(shift_right(high, 12), 3);
    UNROLL for (int h = 0; h < 2; h++)
        unpack_eights(LOOK_UP(IQ1, h), signs, IQ1_VALUES, ZERO_POINT_iq1_s, w->codes + 4 * h);
}

DEFINE_BLOCK_TYPE(iq1_s, q8_k, 256, 0.125f, prepare_q8_k_transposed, FIELD(HALF, iq1_s, d), FIELD(WORDS, iq1_s, low),
                  FIELD(WORDS, iq1_s, high))

BLOCK_RULE(iq1_m, SCALED_INTEGER, 9, 18, true)

INLINE vf scale_iq1_m(const uint8_t *panel) {
    vi d = {0};
    UNROLL for (int i = 0; i < 4; i++) d |= (shift_right(from_unit(AT(panel, iq1_m, scales), 16, i), 12) & 15) << 4 * i;
    uint16_t halves[LANES];
    store_u16s(halves, d);
    return load_halves(halves);
}

/* For each of a half's two entries, three bits of its index and a sign. */
INLINE vi high_iq1_m(const uint8_t *panel, unsigned j, int h) {
    return two_fields(from_unit(AT(panel, iq1_m, high), 8, 2 * j + h), 4, 4);
}

INDEX(iq1_m) {
    UNROLL for (int h = 0; h < 2; h++)
        indices->pairs[h] = low_indices(AT(panel, iq1_m, low), j, h) | (high_iq1_m(panel, j, h) & 0x00070007) << 8;
}

UNPACK(iq1_m) {
    UNROLL for (int h = 0; h < 2; h++) {
        vi signs = (vi)((vi16)high_iq1_m(panel, j, h) > 7);
        w->scales[h] = odd_scale(shift_right(from_unit(AT(panel, iq1_m, scales), 16, j / 2), j % 2 * 6 + 3 * h), 3);
        unpack_eights(LOOK_UP(IQ1, h), signs, IQ1_VALUES, ZERO_POINT_iq1_m, w->codes + 4 * h);
    }
}

DEFINE_BLOCK_TYPE(iq1_m, q8_k, 256, 0.125f, prepare_q8_k_transposed_halves, FIELD(WORDS, iq1_m, low),
                  FIELD(WORDS, iq1_m, high), FIELD(WORDS, iq1_m, scales))

BLOCK_RULE(iq2_xxs, SCALED_INTEGER, 43, 86, false)
HALF_SCALE(iq2_xxs)

INDEX(iq2_xxs) {
    UNROLL for (int h = 0; h < 2; h++) indices->pairs[h] = low_indices(AT(panel, iq2_xxs, strips), 2 * j, h);
}

UNPACK(iq2_xxs) {
    vi stored = word_at(AT(panel, iq2_xxs, strips), 2 * j + 1);
    w->scales[0] = odd_scale(shift_right(stored, 28), 4);
    UNROLL for (int h = 0; h < 2; h++) {
        vi signs = complete_signs(two_fields(shift_right(stored, 14 * h), 7, 7));
        unpack_eights(LOOK_UP(IQ2_XXS, h), signs, IQ2_VALUES, ZERO_POINT_iq2_xxs, w->codes + 4 * h);
    }
}

DEFINE_BLOCK_TYPE(iq2_xxs, q8_k, 256, 1, prepare_q8_k_transposed, FIELD(HALF, iq2_xxs, d),
                  FIELD(WORDS, iq2_xxs, strips))

BLOCK_RULE(iq2_xs, SCALED_INTEGER, 43, 86, true)
HALF_SCALE(iq2_xs)

INDEX(iq2_xs) {
    UNROLL for (int h = 0; h < 2; h++) indices->pairs[h] = word_at(AT(panel, iq2_xs, groups), 2 * j + h) & 0x01ff01ff;
}

UNPACK(iq2_xs) {
    UNROLL for (int h = 0; h < 2; h++) {
        vi signs = complete_signs((vi)((vu16)word_at(AT(panel, iq2_xs, groups), 2 * j + h) >> 9));
        w->scales[h] = odd_scale(from_unit(AT(panel, iq2_xs, scales), 4, 2 * j + h), 4);
        unpack_eights(LOOK_UP(IQ2_XS, h), signs, IQ2_VALUES, ZERO_POINT_iq2_xs, w->codes + 4 * h);
    }
}

DEFINE_BLOCK_TYPE(iq2_xs, q8_k, 256, 1, prepare_q8_k_transposed_halves, FIELD(HALF, iq2_xs, d),
                  FIELD(WORDS, iq2_xs, groups), FIELD(WORDS, iq2_xs, scales))

BLOCK_RULE(iq2_s, SCALED_INTEGER, 43, 86, true)
HALF_SCALE(iq2_s)

INDEX(iq2_s) {
    UNROLL for (int h = 0; h < 2; h++) {
        vi high = two_fields(from_unit(AT(panel, iq2_s, high), 4, 2 * j + h), 2, 2);
        indices->pairs[h] = low_indices(AT(panel, iq2_s, low), j, h) | high << 8;
    }
}

UNPACK(iq2_s) {
    UNROLL for (int h = 0; h < 2; h++) {
        vi signs = spread_nibbles(shift_right(word_at(AT(panel, iq2_s, signs), j), 16 * h));
        w->scales[h] = odd_scale(from_unit(AT(panel, iq2_s, scales), 4, 2 * j + h), 4);
        unpack_eights(LOOK_UP(IQ2_S, h), signs, IQ2_VALUES, ZERO_POINT_iq2_s, w->codes + 4 * h);
    }
}

DEFINE_BLOCK_TYPE(iq2_s, q8_k, 256, 1, prepare_q8_k_transposed_halves, FIELD(HALF, iq2_s, d), FIELD(WORDS, iq2_s, low),
                  FIELD(WORDS, iq2_s, signs), FIELD(WORDS, iq2_s, high), FIELD(WORDS, iq2_s, scales))

BLOCK_RULE(iq3_xxs, SCALED_INTEGER, 62, 124, false)
HALF_SCALE(iq3_xxs)

INDEX(iq3_xxs) {
    UNROLL for (int i = 0; i < 4; i++) indices->pairs[i] = alternate_indices(AT(panel, iq3_xxs, low), j, i);
}

UNPACK(iq3_xxs) {
    vi stored = word_at(AT(panel, iq3_xxs, signs), j);
    w->scales[0] = odd_scale(shift_right(stored, 28), 4);
    UNROLL for (int h = 0; h < 2; h++) {
        vi entries[2] = {LOOK_UP(IQ3_XXS, 2 * h), LOOK_UP(IQ3_XXS, 2 * h + 1)};
        vi signs = complete_signs(two_fields(shift_right(stored, 14 * h), 7, 7));
        unpack_fours(entries, signs, IQ3_XXS_VALUES, ZERO_POINT_iq3_xxs, w->codes + 4 * h);
    }
}

DEFINE_BLOCK_TYPE(iq3_xxs, q8_k, 256, 1, prepare_q8_k_transposed, FIELD(HALF, iq3_xxs, d), FIELD(WORDS, iq3_xxs, low),
                  FIELD(WORDS, iq3_xxs, signs))

BLOCK_RULE(iq3_s, SCALED_INTEGER, 15, 30, false)
HALF_SCALE(iq3_s)

INDEX(iq3_s) {
    /* The ninth bits of the indices, with each second one's 16 bits above. */
    vi high = from_unit(AT(panel, iq3_s, high), 8, j) & 255;
    high |= high << 14;
    UNROLL for (int i = 0; i < 4; i++) {
        vi ninth_bits = shift_left(high, 8 - i / 2 * 4 - i % 2) & 0x01000100;
        indices->pairs[i] = alternate_indices(AT(panel, iq3_s, low), j, i) | ninth_bits;
    }
}

UNPACK(iq3_s) {
    w->scales[0] = odd_scale(from_unit(AT(panel, iq3_s, scales), 4, j), 4);
    UNROLL for (int h = 0; h < 2; h++) {
        vi entries[2] = {LOOK_UP(IQ3_S, 2 * h), LOOK_UP(IQ3_S, 2 * h + 1)};
        vi signs = spread_nibbles(shift_right(word_at(AT(panel, iq3_s, signs), j), 16 * h));
        unpack_fours(entries, signs, IQ3_S_VALUES, ZERO_POINT_iq3_s, w->codes + 4 * h);
    }
}

DEFINE_BLOCK_TYPE(iq3_s, q8_k, 256, 1, prepare_q8_k_transposed, FIELD(HALF, iq3_s, d), FIELD(WORDS, iq3_s, low),
                  FIELD(WORDS, iq3_s, high), FIELD(WORDS, iq3_s, signs), FIELD(WORDS, iq3_s, scales))
