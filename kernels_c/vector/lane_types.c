/* The tile for Q3_K to Q6_K, whose order keeps 8 float sums an output, by element index mod 8. Strip l of a block
 * holds the 32 elements of sum l, and its word j those from elements 32j to 32j + 31. Slot 0 sums the mins, and
 * slot 1 + l is sum l. As in strip_tile.h, a strip of weights stays in registers while all tokens go by. */
#include "vector/panel.h"

/* How a strip's dot gets its sub-blocks' scales. */
typedef enum {
    SCALE_FOURS, /* a scale for every four codes of a strip; these are the types with mins */
    SCALE_PAIRS, /* for every two */
    PRESCALED,   /* a code times its scale still fits a byte */
} scaling;

typedef struct {
    scaling scaling;
    int zero_point;
} lane_rule;

enum { PRESCALED_ZERO_POINT = BYTE_BIAS - 1 };

/* Both hold int16 pairs. For SCALE_FOURS those are of the sub-blocks 0 and 2, 1 and 3, 4 and 6, 5 and 7. */
typedef struct {
    vi scales[8], mins[4];
    vf d, dmin;
} block_scales;

/* `lane` is the panel block moved on by l words, which selects word l of every run. */
INLINE vi codes_q3_k(const uint8_t *lane, int j) {
    return bit_fields(AT(lane, q3_k, low), 2, 32, 32 * j, 0) | bit_fields(AT(lane, q3_k, high), 1, 32, 32 * j, 2);
}

INLINE vi codes_q4_k(const uint8_t *lane, int j) { return bit_fields(AT(lane, q4_k, low), 4, 32, 32 * j, 0); }

INLINE vi codes_q5_k(const uint8_t *lane, int j) {
    return bit_fields(AT(lane, q5_k, low), 4, 32, 32 * j, 0) | bit_fields(AT(lane, q5_k, high), 1, 32, 32 * j, 4);
}

INLINE vi codes_q6_k(const uint8_t *lane, int j) {
    return bit_fields(AT(lane, q6_k, low), 4, 64, 32 * j, 0) | bit_fields(AT(lane, q6_k, high), 2, 32, 32 * j, 4);
}

INLINE void scales_q3_k(const uint8_t *panel, block_scales *s) {
    const uint8_t *low = AT(panel, q3_k, scales), *high = low + 8 * LANES;
    s->d = load_halves(AT(panel, q3_k, d));
    UNROLL for (int j = 0; j < 8; j++) {
        vi four = bit_fields(low, 4, 8, j / 2 * 4, 0) | bit_fields(high, 2, 4, j / 2 * 4, 4);
        s->scales[j] = int16_pair(subtract_bytes(four, 32), j % 2);
    }
}

/* Of 8 six-bit values, four are the low bits of `word`; the rest take its top bits and a nibble of word 2. */
INLINE vi six_bit_values(const uint8_t *field, int word, bool last_four) {
    if (!last_four) return word_at(field, word) & each_byte(63);
    vi nibbles = shift_right(word_at(field, 2), 4 * word) & each_byte(15);
    return nibbles | (shift_right(word_at(field, word), 2) & each_byte(0x30));
}

INLINE void scales_q4_k(const uint8_t *panel, block_scales *s) {
    const uint8_t *field = AT(panel, q4_k, scales);
    s->d = load_halves(AT(panel, q4_k, d));
    s->dmin = load_halves(AT(panel, q4_k, dmin));
    UNROLL for (int j = 0; j < 4; j++) {
        s->scales[j] = shift_right(six_bit_values(field, 0, j / 2), j % 2 * 8) & 0x00ff00ff;
        s->mins[j] = shift_right(six_bit_values(field, 1, j / 2), j % 2 * 8) & 0x00ff00ff;
    }
}

#define scales_q5_k scales_q4_k /* their blocks begin alike */

INLINE void scales_q6_k(const uint8_t *panel, block_scales *s) {
    s->d = load_halves(AT(panel, q6_k, d));
    UNROLL for (int j = 0; j < 8; j++) s->scales[j] = int16_pair(word_at(AT(panel, q6_k, scales), j / 2), j % 2);
}

/* Q3_K's products run from -124 to 128, so with 127 added each int16 holds two of them, and nothing is carried. */
INLINE vi prescale(vi codes, int zero_point, vi scales) {
    vu16 products = ((vu16)codes - (uint16_t)(257 * zero_point)) * (vu16)scales;
    return (vi)(products + 257 * 127) ^ each_byte(128 - BYTE_BIAS);
}

/* `d` holds each token's dw * dx. */
INLINE void add_tokens(lane_rule rule, const vi codes[8], const vi *scales, vi start, const strip *x, const vf *d,
                       int count, vf *sums) {
    running_dot dots[LANE_STEP];
    UNROLL for (int t = 0; t < count; t++)
        dots[t] = (running_dot){.total = rule.scaling == PRESCALED ? splat(x[t].start) : start};
    UNROLL for (int j = 0; j < 8; j++) {
        UNROLL for (int t = 0; t < count; t++) {
            const int8_t *words = x[t].codes;
            vi *dot = &dots[t].total;
            if (rule.scaling == PRESCALED) dots[t] = add_word(dots[t], codes[j], words, j, 7, WHOLE_BYTE);
            if (rule.scaling == SCALE_PAIRS) *dot = scaled_dot(*dot, codes[j], words, j, scales[j], rule.zero_point);
            if (rule.scaling == SCALE_FOURS && j < 4)
                *dot = two_scaled_dots(*dot, codes, words, j + (j & 2), scales[j]);
        }
    }
    UNROLL for (int t = 0; t < count; t++) sums[t] += d[t] * to_floats(dots[t].total);
}

INLINE void add_lane(lane_rule rule, vi codes[8], const vi *scales, const strip *x, const vf *d, size_t tokens,
                     vf *sums) {
    vi excess = {0};
    if (rule.scaling == PRESCALED)
        UNROLL for (int j = 0; j < 8; j++) codes[j] = prescale(codes[j], rule.zero_point, scales[j]);
    /* Signed weights make the activations the unsigned operand. What their bias adds is the same for all tokens, but
     * costs as much as one, so a lone token has none and pays for the zero point instead. */
    if (rule.scaling == SCALE_PAIRS && tokens != 1) {
        static const int8_t ones[4] = {1, 1, 1, 1};
        UNROLL for (int j = 0; j < 8; j++) {
            codes[j] = subtract_bytes(codes[j], rule.zero_point);
            if (BYTE_BIAS != 0) excess = scaled_dot(excess, codes[j], ones, 0, scales[j], 0);
        }
        rule.zero_point = 0;
    }
    vi start = excess * -BYTE_BIAS;
    size_t t = 0;
    if (LANE_STEP > 1)
        for (; t + LANE_STEP <= tokens; t += LANE_STEP)
            add_tokens(rule, codes, scales, start, x + t, d + t, LANE_STEP, sums + t);
    for (; t < tokens; t++) add_tokens(rule, codes, scales, start, x + t, d + t, 1, sums + t);
}

#define DEFINE_TYPE(W, scaling, zero, prepare, ...)                                                           \
    INLINE MULTIPLY(add_blocks_##W) {                                                                         \
        enum { PANEL_BYTES = LANES * sizeof(block_##W) };                                                     \
        for (; blocks; blocks--, packed += PANEL_BYTES) {                                                     \
            block_scales s;                                                                                   \
            vf d[MAX_LANE_TOKENS];                                                                            \
            scales_##W(packed, &s);                                                                           \
            for (size_t t = 0; t < tokens; t++) {                                                             \
                d[t] = s.d * x[t].d;                                                                          \
                if (scaling == SCALE_FOURS) sums[t] -= min_term(s.dmin, s.mins, 4, x + t, tokens);            \
            }                                                                                                 \
            for (size_t l = 0; l < 8; l++, x += tokens) {                                                     \
                vi codes[8];                                                                                  \
                ahead = prefetch(ahead, PANEL_BYTES / 8);                                                     \
                UNROLL for (int j = 0; j < 8; j++) codes[j] = codes_##W(packed + l * VECTOR_BYTES, j);        \
                add_lane((lane_rule){scaling, zero}, codes, s.scales, x, d, tokens, sums + (1 + l) * tokens); \
            }                                                                                                 \
        }                                                                                                     \
    }                                                                                                         \
    ADD_LONE(W) { add_blocks_##W(panel, 1, x, 1, sums, ahead); }                                              \
    DEFINE_TILE(W, q8_k, 256, 8, 1, LANE_SLOTS, PRESCALED_ZERO_POINT, prepare, __VA_ARGS__)

DEFINE_TYPE(q3_k, (HAS_DOT4 ? PRESCALED : SCALE_PAIRS), 4, (HAS_DOT4 ? prepare_lanes : prepare_lanes_biased),
            FIELD(RUNS, q3_k, high), FIELD(RUNS, q3_k, low), FIELD(WORDS, q3_k, scales), FIELD(HALF, q3_k, d))
DEFINE_TYPE(q4_k, SCALE_FOURS, 0, prepare_lanes_bsums, FIELD(HALF, q4_k, d), FIELD(HALF, q4_k, dmin),
            FIELD(WORDS, q4_k, scales), FIELD(MIXED_RUNS, q4_k, low))
DEFINE_TYPE(q5_k, SCALE_FOURS, 0, prepare_lanes_bsums, FIELD(HALF, q5_k, d), FIELD(HALF, q5_k, dmin),
            FIELD(WORDS, q5_k, scales), FIELD(MIXED_BIT_RUN, q5_k, high), FIELD(MIXED_RUNS, q5_k, low))
DEFINE_TYPE(q6_k, SCALE_PAIRS, 32, prepare_lanes_biased, FIELD(RUNS, q6_k, low), FIELD(RUNS, q6_k, high),
            FIELD(WORDS, q6_k, scales), FIELD(HALF, q6_k, d))
