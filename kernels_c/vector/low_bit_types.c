/* The one-bit, two-bit and ternary types. Q1_0 and Q2_0 unpack into the order of prepare's `transposed` strips. */
#include "vector/block_tile.h"

BLOCK_RULE(q1_0, TOKEN_SCALED, 1, 2, false)
HALF_SCALE(q1_0)
NO_GRID(q1_0)

UNPACK(q1_0) {
    UNROLL for (int h = 0; h < 2; h++) {
        vi doubled = shift_left(spread_nibbles(shift_right(word_at(AT(panel, q1_0, bits), j), 16 * h)), 1);
        UNROLL for (int i = 0; i < 4; i++) w->codes[4 * h + i] = shift_right(doubled, i) & each_byte(2);
    }
}

DEFINE_BLOCK_TYPE(q1_0, q8_0, 128, 1, prepare_q8_0_transposed, FIELD(HALF, q1_0, d), FIELD(WORDS, q1_0, bits))

BLOCK_RULE(q2_0, TOKEN_SCALED, 1, 3, false)
HALF_SCALE(q2_0)
NO_GRID(q2_0)

UNPACK(q2_0) {
    UNROLL for (int i = 0; i < 8; i++)
        w->codes[i] = shift_right(word_at(AT(panel, q2_0, low), 2 * j + i / 4), i % 4 * 2) & each_byte(3);
}

DEFINE_BLOCK_TYPE(q2_0, q8_0, 64, 1, prepare_q8_0_transposed, FIELD(HALF, q2_0, d), FIELD(WORDS, q2_0, low))

BLOCK_RULE(tq1_0, SCALED_INTEGER, 1, 2, false)
HALF_SCALE(tq1_0)
NO_GRID(tq1_0)

/* A byte is a fraction of 256, so multiplying by three moves the next digit to the front. */
INLINE vi ternary_digits(vi word, unsigned place) {
    vu16 power = (vu16){0} + POWERS_OF_THREE[place];
    vu16 even = (vu16)word * power & 255, odd = ((vu16)word >> 8) * power & 255;
    return (vi)(even * 3 >> 8 | (odd * 3 & 0x0300));
}

UNPACK(tq1_0) {
    w->scales[0] = splat(1);
    UNROLL for (int i = 0; i < 8; i++) {
        ternary_place at = place_in_tq1_0(32 * j + 4 * i);
        w->codes[i] = ternary_digits(word_at(panel, at.byte / 4), at.digit);
    }
}

DEFINE_BLOCK_TYPE(tq1_0, q8_k, 256, 1, prepare_q8_k, FIELD(WORDS, tq1_0, fives), FIELD(WORDS, tq1_0, fours),
                  FIELD(HALF, tq1_0, d))

BLOCK_RULE(tq2_0, SCALED_INTEGER, 1, 3, false)
HALF_SCALE(tq2_0)
NO_GRID(tq2_0)

UNPACK(tq2_0) {
    w->scales[0] = splat(1);
    UNROLL for (int i = 0; i < 8; i++)
        w->codes[i] = shift_right(word_at(AT(panel, tq2_0, low), j / 4 * 8 + i), j % 4 * 2) & each_byte(3);
}

DEFINE_BLOCK_TYPE(tq2_0, q8_k, 256, 1, prepare_q8_k, FIELD(WORDS, tq2_0, low), FIELD(HALF, tq2_0, d))
