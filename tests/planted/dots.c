/* Dot products with one bug each. */
#include "blocks.h"

#define DOT(name, w_type, x_type) float name(const w_type *w, const x_type *x, int k)

/* A dot over 32-wide blocks, with `level` as the weight of element j of block b. */
#define LEVELS_DOT(name, w_type, level)                   \
    DOT(name, w_type, q8_0) {                             \
        float sum = 0;                                    \
        EACH(b, k / 32) {                                 \
            int whole = 0;                                \
            EACH(j, 32) whole += (level) * x[b].qs[j];    \
            sum += widen(w[b].d) * widen(x[b].d) * whole; \
        }                                                 \
        return sum;                                       \
    }

LEVELS_DOT(nibbles_as_neighbours, q4_0, (w[b].qs[j / 2] >> j % 2 * 4 & 15) - 8)
LEVELS_DOT(low_nibble_unmasked, q4_0, (j < 16 ? w[b].qs[j] : w[b].qs[j - 16] >> 4) - 8)
LEVELS_DOT(zero_point_seven, q4_0, nibble(w[b].qs, j) - 7)
LEVELS_DOT(high_bit_shifted, q5_0, (nibble(w[b].qs, j) | fifth_bit(w + b, j < 16 ? j : j - 4)) - 16)
LEVELS_DOT(weights_as_unsigned, q5_0, (uint8_t)q5_0_level(w + b, j))
LEVELS_DOT(table_typo, iq4_nl, nibble(w[b].qs, j) == 11 ? 39 : IQ4_LEVELS[nibble(w[b].qs, j)])

typedef struct { half d; uint32_t qh; uint8_t qs[16]; } q5_0_padded;
LEVELS_DOT(struct_padded, q5_0_padded, (nibble(w[b].qs, j) | (int)(w[b].qh >> j & 1) << 4) - 16)

/* A Q4_0 dot whose block b adds `term`. */
#define TERMS_DOT(name, term)          \
    DOT(name, q4_0, q8_0) {            \
        float sum = 0;                 \
        EACH(b, k / 32) sum += (term); \
        return sum;                    \
    }

static float flushing(half h) { return h & 0x7c00 ? widen(h) : 0; }

TERMS_DOT(scale_flushed, q4_sum(w + b, x + b) * flushing(w[b].d) * widen(x[b].d))
TERMS_DOT(activation_scale_flushed, q4_sum(w + b, x + b) * widen(w[b].d) * flushing(x[b].d))
TERMS_DOT(scale_sign_lost, q4_sum(w + b, x + b) * widen(w[b].d & 0x7fff) * widen(x[b].d))
TERMS_DOT(first_activation_scale, q4_sum(w + b, x + b) * widen(w[b].d) * widen(x->d))
TERMS_DOT(scales_multiplied_as_halves, widen(narrow(widen(w[b].d) * widen(x[b].d))) * q4_sum(w + b, x + b))

DOT(odd_block_dropped, q8_0, q8_0) {
    float sum = 0;
    for (int b = 0; b + 1 < k / 32; b += 2) sum = sum + q8_term(w + b, x + b) + q8_term(w + b + 1, x + b + 1);
    return sum;
}

DOT(sum_overwritten, q8_0, q8_0) {
    float sum = 0;
    EACH(b, k / 32) sum = q8_term(w + b, x + b);
    return sum;
}

DOT(block_count_in_a_byte, q8_0, q8_0) { return q8_dot(w, x, 32 * (k / 32 > 255 ? 255 : k / 32)); }

DOT(activations_as_unsigned, q8_0, q8_0) {
    float sum = 0;
    EACH(b, k / 32) {
        int whole = 0;
        EACH(j, 32) whole += (uint8_t)x[b].qs[j] * w[b].qs[j];
        sum += widen(w[b].d) * widen(x[b].d) * whole;
    }
    return sum;
}

/* maddubs(|a|, sign(b, a)) */
static int by_sign_trick(const int8_t *a, const int8_t *b) {
    int whole = 0;
    EACH(j, 32) whole += abs(a[j]) * (int8_t)(a[j] < 0 ? -b[j] : b[j]);
    return whole;
}

DOT(negates_weights, q8_0, q8_0) {
    float sum = 0;
    EACH(b, k / 32) sum += widen(w[b].d) * widen(x[b].d) * by_sign_trick(x[b].qs, w[b].qs);
    return sum;
}

DOT(negates_activations, q8_0, q8_0) {
    float sum = 0;
    EACH(b, k / 32) sum += widen(w[b].d) * widen(x[b].d) * by_sign_trick(w[b].qs, x[b].qs);
    return sum;
}

DOT(pair_sum_saturates, iq4_nl, q8_0) {
    float sum = 0;
    EACH(b, k / 32) {
        int whole = 0;
        for (int j = 0; j < 32; j += 2) {
            int pair = 0;
            EACH(i, 2) pair += (IQ4_LEVELS[nibble(w[b].qs, j + i)] + 128) * x[b].qs[j + i];
            whole += (pair > 32767 ? 32767 : pair < -32768 ? -32768 : pair) - 128 * (x[b].qs[j] + x[b].qs[j + 1]);
        }
        sum += widen(w[b].d) * widen(x[b].d) * whole;
    }
    return sum;
}

DOT(mxfp4_at_half_size, mxfp4, q8_0) {
    float sum = 0;
    EACH(b, k / 32) {
        int whole = 0;
        EACH(j, 32) whole += E2M1_DOUBLED[nibble(w[b].qs, j)] * x[b].qs[j];
        sum += ldexpf(0.5f, w[b].e - 128) * widen(x[b].d) * whole;
    }
    return sum;
}

/* A Q4_1 dot in which `offset` is what block b's m adds. */
#define Q4_1_DOT(name, offset)                                       \
    DOT(name, q4_1, q8_1) {                                          \
        float sum = 0;                                               \
        EACH(b, k / 32) {                                            \
            int whole = 0;                                           \
            EACH(j, 32) whole += nibble(w[b].qs, j) * x[b].qs[j];    \
            sum += widen(w[b].d) * widen(x[b].d) * whole + (offset); \
        }                                                            \
        return sum;                                                  \
    }

Q4_1_DOT(offset_subtracted, -widen(w[b].m) * widen(x[b].s))
Q4_1_DOT(stored_sum_scaled_again, widen(w[b].m) * widen(x[b].s) * widen(x[b].d))

/* A Q4_K dot in which group g of block b has the sum `group` and the scale `scale`. */
#define Q4_K_DOT(name, group, scale)                                                                     \
    DOT(name, q4_k, q8_k) {                                                                              \
        float sum = 0;                                                                                   \
        EACH(b, k / 256) {                                                                               \
            int whole = 0;                                                                               \
            EACH(g, 8) whole += (group) * (scale);                                                       \
            sum += widen(w[b].d) * x[b].d * whole - widen(w[b].dmin) * x[b].d * q4_k_mins(w + b, x + b); \
        }                                                                                                \
        return sum;                                                                                      \
    }

static int flat_group(const q4_k *w, const q8_k *x, int g) {
    int sum = 0;
    EACH(j, 32) sum += nibble(w->qs + 16 * g, j) * x->qs[32 * g + j];
    return sum;
}

Q4_K_DOT(k_quant_read_flat, flat_group(w + b, x + b, g), q4_k_scale(w + b, g))
Q4_K_DOT(six_bit_scales_misread, q4_k_group(w + b, x + b, g),
         g < 4 ? w[b].scales[g] & 63 : (w[b].scales[g + 4] & 15) | w[b].scales[g] >> 6 << 4)
Q4_K_DOT(group_sum_in_16_bits, (int16_t)q4_k_group(w + b, x + b, g), q4_k_scale(w + b, g))

DOT(float_tail_dropped, half, float) {
    float lanes[8] = {0}, sum = 0;
    EACH(j, k / 8 * 8) lanes[j % 8] += widen(w[j]) * x[j];
    EACH(lane, 8) sum += lanes[lane];
    return sum;
}

DOT(half_weights_flushed, half, float) {
    float sum = 0;
    EACH(j, k) sum += flushing(w[j]) * x[j];
    return sum;
}

static float quantizing_dot(const q4_0 *w, const float *x, int k, float top, float (*whole)(float)) {
    float sum = 0;
    EACH(b, k / 32) {
        q8_0 block = q8_block(x + 32 * b, top, whole);
        sum += q4_sum(w + b, &block) * widen(w[b].d) * widen(block.d);
    }
    return sum;
}

DOT(truncates_inside, q4_0, float) { return quantizing_dot(w, x, k, 127, truncf); }
DOT(scales_by_128_inside, q4_0, float) { return quantizing_dot(w, x, k, 128, roundf); }

DOT(never_quantizes, q4_0, float) {
    float sum = 0;
    EACH(j, k) sum += widen(w[j / 32].d) * (nibble(w[j / 32].qs, j % 32) - 8) * x[j];
    return sum;
}

DOT(quantizes_short_rows, q4_0, float) {
    return k <= 4096 ? quantizing_dot(w, x, k, 127, roundf) : never_quantizes(w, x, k);
}

DOT(contracted, q8_0, q8_0) {
    float sum = 0;
    EACH(b, k / 32) sum = fmaf(widen(w[b].d) * widen(x[b].d), q8_sum(w + b, x + b, 0, 32), sum);
    return sum;
}
