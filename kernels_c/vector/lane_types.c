/* The tile for Q3_K to Q6_K, whose order keeps 8 float sums an output, by element index mod 8. Strip l of a block
 * holds the 32 elements of sum l, and its word j those from elements 32j to 32j + 31. Slot 0 sums the mins, and
 * slot 1 + l is sum l. As in strip_tile.h, a strip of weights stays in registers while all tokens go by. */
#include "vector/panel.h"

typedef struct {
    vi scales[8]; /* int16 pairs, for the two halves of each word */
    vi mins[4];   /* int16 pairs */
    vf d, dmin;
} block_scales;

/* `lane` is the panel block moved on by l words, which selects word l of every run. */
INLINE vi codes_q3_k(const uint8_t *lane, int j) {
    vi low = bit_fields(AT(lane, q3_k, low), 2, 32, 32 * j, 0);
    return subtract_bytes(low | bit_fields(AT(lane, q3_k, high), 1, 32, 32 * j, 2), 4);
}

INLINE vi codes_q4_k(const uint8_t *lane, int j) { return bit_fields(AT(lane, q4_k, low), 4, 32, 32 * j, 0); }

INLINE vi codes_q5_k(const uint8_t *lane, int j) {
    return bit_fields(AT(lane, q5_k, low), 4, 32, 32 * j, 0) | bit_fields(AT(lane, q5_k, high), 1, 32, 32 * j, 4);
}

INLINE vi codes_q6_k(const uint8_t *lane, int j) {
    vi low = bit_fields(AT(lane, q6_k, low), 4, 64, 32 * j, 0);
    return subtract_bytes(low | bit_fields(AT(lane, q6_k, high), 2, 32, 32 * j, 4), 32);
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
    UNROLL for (int j = 0; j < 8; j++) s->scales[j] = int16_twice(six_bit_values(field, 0, j / 4), j % 4);
    UNROLL for (int j = 0; j < 4; j++) s->mins[j] = int16_pair(six_bit_values(field, 1, j / 2), j % 2);
}

#define scales_q5_k scales_q4_k /* their blocks begin alike */

INLINE void scales_q6_k(const uint8_t *panel, block_scales *s) {
    s->d = load_halves(AT(panel, q6_k, d));
    UNROLL for (int j = 0; j < 8; j++) s->scales[j] = int16_pair(word_at(AT(panel, q6_k, scales), j / 2), j % 2);
}

INLINE void add_tokens(scaled_kind kind, const vi codes[8], const block_scales *s, vi start, const strip *x,
                       int count, vf *sums) {
    vi dots[TOKEN_STEP];
    UNROLL for (int t = 0; t < count; t++) dots[t] = start;
    UNROLL for (int j = 0; j < 8; j++)
        UNROLL for (int t = 0; t < count; t++)
            dots[t] = scaled_dot(dots[t], codes[j], x[t].codes, j, s->scales[j], kind);
    UNROLL for (int t = 0; t < count; t++) sums[t] += (s->d * x[t].d) * to_floats(dots[t]);
}

INLINE void add_lane(scaled_kind kind, const vi codes[8], const block_scales *s, const strip *x, size_t tokens,
                     vf *sums) {
    /* Signed weights make the activations the unsigned operand. What their bias adds is the same for all tokens. */
    vi excess = {0};
    if (kind == SIGNED_TWO_SCALES && BYTE_BIAS != 0) {
        static const int8_t ones[4] = {1, 1, 1, 1};
        UNROLL for (int j = 0; j < 8; j++) excess = scaled_dot(excess, codes[j], ones, 0, s->scales[j], kind);
    }
    vi start = excess * -BYTE_BIAS;
    size_t t = 0;
    if (TOKEN_STEP > 1)
        for (; t + TOKEN_STEP <= tokens; t += TOKEN_STEP)
            add_tokens(kind, codes, s, start, x + t, TOKEN_STEP, sums + t);
    for (; t < tokens; t++) add_tokens(kind, codes, s, start, x + t, 1, sums + t);
}

/* The types with unsigned codes are those with mins. */
#define DEFINE_TYPE(W, kind, prepare, ...)                                                                    \
    static void multiply_##W(const uint8_t *packed, size_t blocks, const strip *x, size_t tokens, vf *sums) { \
        enum { PANEL_BYTES = LANES * sizeof(block_##W) };                                                     \
        for (; blocks; blocks--, packed += PANEL_BYTES) {                                                     \
            block_scales s;                                                                                   \
            scales_##W(packed, &s);                                                                           \
            if (kind == UNSIGNED_ONE_SCALE)                                                                   \
                for (size_t t = 0; t < tokens; t++) sums[t] -= min_term(s.dmin, s.mins, 4, x + t, tokens);    \
            for (size_t l = 0; l < 8; l++, x += tokens) {                                                     \
                vi codes[8];                                                                                  \
                prefetch_weights(packed + l * (PANEL_BYTES / 8), PANEL_BYTES / 8);                            \
                UNROLL for (int j = 0; j < 8; j++) codes[j] = codes_##W(packed + l * VECTOR_BYTES, j);        \
                add_lane(kind, codes, &s, x, tokens, sums + (1 + l) * tokens);                                \
            }                                                                                                 \
        }                                                                                                     \
    }                                                                                                         \
    const tile_type tile_##W = {256, sizeof(block_##W), sizeof(block_q8_k), 1, 9, MAX_LANE_TOKENS,            \
                                0,   prepare,           multiply_##W,       {__VA_ARGS__}};

DEFINE_TYPE(q3_k, SIGNED_TWO_SCALES, prepare_lanes_biased, FIELD(RUNS, q3_k, high), FIELD(RUNS, q3_k, low),
            FIELD(WORDS, q3_k, scales), FIELD(HALF, q3_k, d))
DEFINE_TYPE(q4_k, UNSIGNED_ONE_SCALE, prepare_lanes_bsums, FIELD(HALF, q4_k, d), FIELD(HALF, q4_k, dmin),
            FIELD(WORDS, q4_k, scales), FIELD(RUNS, q4_k, low))
DEFINE_TYPE(q5_k, UNSIGNED_ONE_SCALE, prepare_lanes_bsums, FIELD(HALF, q5_k, d), FIELD(HALF, q5_k, dmin),
            FIELD(WORDS, q5_k, scales), FIELD(RUNS, q5_k, high), FIELD(RUNS, q5_k, low))
DEFINE_TYPE(q6_k, SIGNED_TWO_SCALES, prepare_lanes_biased, FIELD(RUNS, q6_k, low), FIELD(RUNS, q6_k, high),
            FIELD(WORDS, q6_k, scales), FIELD(HALF, q6_k, d))
