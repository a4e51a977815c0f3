/* The types of strip_tile.h: for each an unpacker, which reads one strip of a panel block, and a table row. */
#include "vector/strip_tile.h"

INLINE void unpack_nibbles(const uint8_t *low, strip_weights *w) {
    UNROLL for (int i = 0; i < 8; i++) w->codes[i] = bit_fields(low, 4, 16, 4 * i, 0);
}

INLINE void add_fifth_bits(const uint8_t *high, strip_weights *w) {
    UNROLL for (int i = 0; i < 8; i++) w->codes[i] |= bit_fields(high, 1, 4, 4 * (i / 2 + i % 2 * 4), 4);
}

INLINE void unpack_table(const uint8_t *low, const int8_t *values, uint8_t zero_point, strip_weights *w) {
    unpack_nibbles(low, w);
    UNROLL for (int i = 0; i < 8; i++) w->codes[i] = look_up(load_16(values) + zero_point, w->codes[i]);
}

INLINE void unpack_q4_0(const uint8_t *panel, strip_weights *w) {
    w->d = load_halves(AT(panel, q4_0, d));
    unpack_nibbles(AT(panel, q4_0, low), w);
}

INLINE void unpack_q4_1(const uint8_t *panel, strip_weights *w) {
    w->d = load_halves(AT(panel, q4_1, d));
    w->extra = load_halves(AT(panel, q4_1, m));
    unpack_nibbles(AT(panel, q4_1, low), w);
}

INLINE void unpack_q5_0(const uint8_t *panel, strip_weights *w) {
    w->d = load_halves(AT(panel, q5_0, d));
    unpack_nibbles(AT(panel, q5_0, low), w);
    add_fifth_bits(AT(panel, q5_0, high), w);
}

INLINE void unpack_q5_1(const uint8_t *panel, strip_weights *w) {
    w->d = load_halves(AT(panel, q5_1, d));
    w->extra = load_halves(AT(panel, q5_1, m));
    unpack_nibbles(AT(panel, q5_1, low), w);
    add_fifth_bits(AT(panel, q5_1, high), w);
}

INLINE void unpack_q8_0(const uint8_t *panel, strip_weights *w) {
    w->d = load_halves(AT(panel, q8_0, d));
    UNROLL for (int i = 0; i < 8; i++) w->codes[i] = word_at(AT(panel, q8_0, codes), i) ^ each_byte(WHOLE_BYTE_BIAS);
}

INLINE void unpack_iq4_nl(const uint8_t *panel, strip_weights *w) {
    w->d = load_halves(AT(panel, iq4_nl, d));
    unpack_table(AT(panel, iq4_nl, low), IQ4_VALUES, WHOLE_BYTE_BIAS, w);
}

INLINE void unpack_mxfp4(const uint8_t *panel, strip_weights *w) {
    words4 exponents = {0};
    UNROLL for (int i = 0; i < LANES / 4; i++) exponents[i] = load_u32(AT(panel, mxfp4, exponent) + 4 * i);
    vi exponent = widen((bytes16)exponents, 0) & 255;
    w->d = (vf)choose(exponent < 2, (exponent + 1) << 21, shift_left(exponent - 1, 23));
    unpack_table(AT(panel, mxfp4, low), MXFP4_VALUES, 12, w);
}

#define DEFINE_TYPE(W, X, order, zero, max_code, ...)                                                      \
    INLINE MULTIPLY(add_blocks_##W) {                                                                      \
        enum { PANEL_BYTES = LANES * sizeof(block_##W), GROUP_BYTES = PANELS(max_code) * PANEL_BYTES };    \
        for (; blocks; blocks--, packed += GROUP_BYTES, x += tokens * STRIPS(max_code)) {                  \
            strip_weights w[PANELS(max_code)];                                                             \
            ahead = prefetch(ahead, GROUP_BYTES);                                                          \
            UNROLL for (int p = 0; p < PANELS(max_code); p++) unpack_##W(packed + p * PANEL_BYTES, &w[p]); \
            add_strip((strip_rule){order, zero, max_code, false}, w, x, tokens, sums);                     \
        }                                                                                                  \
    }                                                                                                      \
    ADD_LONE(W) {                                                                                          \
        strip_weights w;                                                                                   \
        prefetch(ahead, LANES * sizeof(block_##W));                                                        \
        unpack_##W(panel, &w);                                                                             \
        add_lone_strip((strip_rule){order, zero, max_code, false}, &w, x, sums);                           \
    }                                                                                                      \
    DEFINE_TILE(W, X, 32, STRIPS(max_code), PANELS(max_code), 1, zero,                                     \
                STRIPS(max_code) == 2 ? prepare_q8_0_signs : prepare_##X, __VA_ARGS__)

DEFINE_TYPE(q4_0, q8_0, DOT_FIRST, 8, 15, FIELD(HALF, q4_0, d), FIELD(WORDS, q4_0, low))
DEFINE_TYPE(q4_1, q8_1, WITH_OFFSET, 0, 15, FIELD(HALF, q4_1, d), FIELD(HALF, q4_1, m), FIELD(WORDS, q4_1, low))
DEFINE_TYPE(q5_0, q8_0, SCALES_FIRST, 16, 31, FIELD(HALF, q5_0, d), FIELD(BITS, q5_0, high), FIELD(WORDS, q5_0, low))
DEFINE_TYPE(q5_1, q8_1, WITH_OFFSET, 0, 31, FIELD(HALF, q5_1, d), FIELD(HALF, q5_1, m), FIELD(BITS, q5_1, high),
            FIELD(WORDS, q5_1, low))
DEFINE_TYPE(q8_0, q8_0, SCALES_FIRST, WHOLE_BYTE_BIAS, WHOLE_BYTE, FIELD(HALF, q8_0, d), FIELD(WORDS, q8_0, codes))
DEFINE_TYPE(iq4_nl, q8_0, SCALES_FIRST, WHOLE_BYTE_BIAS, WHOLE_BYTE, FIELD(HALF, iq4_nl, d), FIELD(WORDS, iq4_nl, low))
DEFINE_TYPE(mxfp4, q8_0, SCALES_FIRST, 12, 24, FIELD(BYTE, mxfp4, exponent), FIELD(WORDS, mxfp4, low))

enum { NVFP4_PANEL = LANES * sizeof(block_nvfp4), NVFP4_PANELS = PANELS(24) };
static const strip_rule NVFP4_RULE = {HALF_SCALED, 12, 24, true};

INLINE void unpack_nvfp4(const uint8_t *panel, int j, strip_weights *w) {
    UNROLL for (int half = 0; half < 2; half++) {
        vi byte = shift_right(word_at(AT(panel, nvfp4, scales), 0), 16 * j + 8 * half) & 255, magnitude = byte & 127;
        vi scale = choose(magnitude < 8, (vi)(to_floats(magnitude) * 0x1p-10f), (magnitude << 20) + (119 << 23));
        w->scales[half] = scale & (byte != 127);
    }
    UNROLL for (int i = 0; i < 8; i++) {
        vi nibbles = bit_fields(AT(panel, nvfp4, low) + j * 16 * LANES, 4, 8, 4 * i, 0);
        w->codes[i] = look_up(load_16(MXFP4_VALUES) + 12, nibbles);
    }
}

INLINE MULTIPLY(add_blocks_nvfp4) {
    for (; blocks; blocks--, packed += NVFP4_PANELS * NVFP4_PANEL) {
        for (int j = 0; j < 2; j++, x += tokens) {
            strip_weights w[NVFP4_PANELS];
            ahead = prefetch(ahead, NVFP4_PANELS * NVFP4_PANEL / 2);
            UNROLL for (int p = 0; p < NVFP4_PANELS; p++) unpack_nvfp4(packed + p * NVFP4_PANEL, j, &w[p]);
            add_strip(NVFP4_RULE, w, x, tokens, sums);
        }
    }
}

ADD_LONE(nvfp4) {
    prefetch(ahead, NVFP4_PANEL);
    UNROLL for (int j = 0; j < 2; j++) {
        strip_weights w;
        unpack_nvfp4(panel, j, &w);
        add_lone_strip(NVFP4_RULE, &w, x + j, sums);
    }
}

DEFINE_TILE(nvfp4, q8_0, 64, 2, NVFP4_PANELS, 1, 0, prepare_q8_0_halves, FIELD(WORDS, nvfp4, scales),
            FIELD(WORDS, nvfp4, low))

enum { IQ4_XS_PANEL = LANES * sizeof(block_iq4_xs), IQ4_XS_PANELS = PANELS(WHOLE_BYTE) };

/* The scales of the even and of the odd strips, as signed bytes. */
typedef struct {
    vf d;
    vi bytes[2];
} iq4_xs_scales;

INLINE iq4_xs_scales scales_iq4_xs(const uint8_t *panel) {
    iq4_xs_scales s = {.d = load_halves(AT(panel, iq4_xs, d))};
    vi low = word_at(AT(panel, iq4_xs, scales_low), 0), high = spread_nibbles(load_u16s(AT(panel, iq4_xs, scales_high)));
    UNROLL for (int odd = 0; odd < 2; odd++) {
        vi six_bits = (shift_right(low, 4 * odd) & each_byte(15)) | (shift_left(high, 4 - 2 * odd) & each_byte(0x30));
        s.bytes[odd] = subtract_bytes(six_bits, 32);
    }
    return s;
}

/* Strip 2 * pair + odd. */
INLINE void unpack_iq4_xs(const uint8_t *panel, const iq4_xs_scales *s, int pair, int odd, strip_weights *w) {
    w->d = s->d;
    w->extra = to_floats(shift_left(s->bytes[odd], 24 - 8 * pair) >> 24);
    unpack_table(AT(panel, iq4_xs, low) + (2 * pair + odd) * 16 * LANES, IQ4_VALUES, WHOLE_BYTE_BIAS, w);
}

static const strip_rule IQ4_XS_RULE = {SUB_SCALED, WHOLE_BYTE_BIAS, WHOLE_BYTE, false};

INLINE MULTIPLY(add_blocks_iq4_xs) {
    for (; blocks; blocks--, packed += IQ4_XS_PANELS * IQ4_XS_PANEL) {
        iq4_xs_scales s[IQ4_XS_PANELS];
        for (int p = 0; p < IQ4_XS_PANELS; p++) s[p] = scales_iq4_xs(packed + p * IQ4_XS_PANEL);
        for (int j = 0; j < 8; j++, x += tokens * STRIPS(WHOLE_BYTE)) {
            strip_weights w[IQ4_XS_PANELS];
            ahead = prefetch(ahead, IQ4_XS_PANELS * IQ4_XS_PANEL / 8);
            UNROLL for (int p = 0; p < IQ4_XS_PANELS; p++)
                unpack_iq4_xs(packed + p * IQ4_XS_PANEL, &s[p], j / 2, j % 2, &w[p]);
            add_strip(IQ4_XS_RULE, w, x, tokens, sums);
        }
    }
}

ADD_LONE(iq4_xs) {
    const iq4_xs_scales s = scales_iq4_xs(panel);
    vf sum = *sums;
    for (int pair = 0; pair < 4; pair++) {
        ahead = prefetch(ahead, IQ4_XS_PANEL / 4);
        UNROLL for (int odd = 0; odd < 2; odd++, x += STRIPS(WHOLE_BYTE)) {
            strip_weights w;
            unpack_iq4_xs(panel, &s, pair, odd, &w);
            add_lone_strip(IQ4_XS_RULE, &w, x, &sum);
        }
    }
    *sums = sum;
}

DEFINE_TILE(iq4_xs, q8_k, 256, 8 * STRIPS(WHOLE_BYTE), IQ4_XS_PANELS, 1, WHOLE_BYTE_BIAS,
            SPLITS_SIGNS ? prepare_q8_k_signs : prepare_q8_k, FIELD(HALF, iq4_xs, d), FIELD(HALF, iq4_xs, scales_high),
            FIELD(WORDS, iq4_xs, scales_low), FIELD(WORDS, iq4_xs, low))

/* A code times its sub-block's scale is still a byte. */
enum { Q2_K_MAX_CODE = 3 * 15, Q2_K_PANEL = LANES * sizeof(block_q2_k), Q2_K_PANELS = PANELS(Q2_K_MAX_CODE) };

/* Strip j's codes, and the scales of its two halves, each in both int16. */
INLINE void read_q2_k(const uint8_t *panel, unsigned j, vi codes[8], vi scales[2]) {
    vi both = shift_right(word_at(AT(panel, q2_k, scales), j / 2), j % 2 * 16) & each_byte(15);
    const uint8_t *low = AT(panel, q2_k, low) + j / 4 * 32 * LANES;
    UNROLL for (int i = 0; i < 8; i++) codes[i] = shift_right(word_at(low, i), j % 4 * 2) & each_byte(3);
    UNROLL for (int half = 0; half < 2; half++) scales[half] = int16_twice(both, half);
}

INLINE void unpack_q2_k(const uint8_t *panel, unsigned j, strip_weights *w) {
    vi scales[2];
    read_q2_k(panel, j, w->codes, scales);
    UNROLL for (int i = 0; i < 8; i++) w->codes[i] = (vi)((vi16)w->codes[i] * (vi16)scales[i / 4]);
}

/* Moves a block's integer dots, which are left zero, into the float sums. */
INLINE void end_q2_k_block(const uint8_t *panel, const strip *x, size_t tokens, vf *dots, vf *sums) {
    vf d = load_halves(AT(panel, q2_k, d)), dmin = load_halves(AT(panel, q2_k, dmin));
    vi mins[8];
    UNROLL for (int j = 0; j < 8; j++)
        mins[j] = int16_pair(bit_fields(AT(panel, q2_k, scales), 4, 16, 16 + j / 2 * 4, 0), j % 2);
    for (size_t t = 0, i = 0; t < tokens; t++, i += Q2_K_PANELS) {
        sums[i] += (d * x[t].d) * to_floats((vi)dots[i]) - min_term(dmin, mins, 8, x + t, tokens);
        dots[i] = (vf){0};
    }
}

/* Slot 1 holds the integer dots. */
INLINE MULTIPLY(add_blocks_q2_k) {
    vf *dots = sums + tokens * Q2_K_PANELS;
    for (; blocks; blocks--, packed += Q2_K_PANELS * Q2_K_PANEL, x += 8 * tokens) {
        for (int j = 0; j < 8; j++) {
            strip_weights w[Q2_K_PANELS];
            ahead = prefetch(ahead, Q2_K_PANELS * Q2_K_PANEL / 8);
            UNROLL for (int p = 0; p < Q2_K_PANELS; p++) unpack_q2_k(packed + p * Q2_K_PANEL, j, &w[p]);
            add_strip((strip_rule){INTEGER_SUM, 0, Q2_K_MAX_CODE, false}, w, x + j * tokens, tokens, dots);
        }
        for (int p = 0; p < Q2_K_PANELS; p++) end_q2_k_block(packed + p * Q2_K_PANEL, x, tokens, dots + p, sums + p);
    }
}

/* For one token it is cheaper to scale the dots than the codes. Unpacking is much less work with constant shifts. */
ADD_LONE(q2_k) {
    vi dots[4] = {0};
    for (int j = 0; j < 8; j += 4) {
        UNROLL for (int i = 0; i < 4; i++) {
            vi codes[8], scales[2];
            ahead = prefetch(ahead, Q2_K_PANEL / 8);
            read_q2_k(panel, (j & 4) | i, codes, scales);
            UNROLL for (int n = 0; n < 4; n++)
                dots[n] = two_scaled_dots(dots[n], codes, x[j + i].codes, n + (n & 2), scales[n / 2]);
        }
    }
    vf dot = (vf)((dots[0] + dots[1]) + (dots[2] + dots[3]));
    end_q2_k_block(panel, x, 1, &dot, sums);
}

DEFINE_TILE(q2_k, q8_k, 256, 8, Q2_K_PANELS, 2, 0, prepare_q8_k_bsums, FIELD(WORDS, q2_k, scales),
            FIELD(WORDS, q2_k, low), FIELD(HALF, q2_k, d), FIELD(HALF, q2_k, dmin))
