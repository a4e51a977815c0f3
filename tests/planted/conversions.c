/* Dequantizers, quantizers and ops of a decoder, with one bug each. */
#include "blocks.h"

/* Element j of block b is `value`. */
#define DEQUANTIZE(name, type, size, value)                                        \
    void name(const type *b, float *out, int k) {                                  \
        for (; k > 0; k -= size, out += size, b++) EACH(j, size) out[j] = (value); \
    }

typedef struct { half d; uint8_t qs[16]; half m; } q4_1_with_m_last;

static float halving(half h) { return h & 0x7c00 ? widen(h) : widen(h) / 2; }

static int q3_k_scale(const q3_k *b, int g) {
    return ((b->scales[g % 8] >> g / 8 * 4 & 15) | (b->scales[8 + g % 4] >> g / 4 * 2 & 3) << 4) - 32;
}

DEQUANTIZE(min_at_the_wrong_offset, q4_1_with_m_last, 32, widen(b->d) * nibble(b->qs, j) + widen(b->m))
DEQUANTIZE(subnormal_scale_halved, q8_0, 32, halving(b->d) * b->qs[j])
DEQUANTIZE(mxfp4_doubled, mxfp4, 32, ldexpf(1, b->e - 127) * E2M1_DOUBLED[nibble(b->qs, j)])
DEQUANTIZE(nibbles_swapped, q4_0, 32, widen(b->d) * (nibble(b->qs, j ^ 16) - 8))
DEQUANTIZE(q6_scales_unsigned, q6_k, 256, widen(b->d) * (uint8_t)b->scales[j / 16] * q6_k_level(b, j))
DEQUANTIZE(mins_of_the_wrong_group, q4_k, 256,
           widen(b->d) * q4_k_scale(b, j / 32) * q4_k_code(b, j) - widen(b->dmin) * q4_k_min(b, j / 64 * 2))
DEQUANTIZE(high_mask_inverted, q3_k, 256,
           widen(b->d) * q3_k_scale(b, j / 16) *
               ((b->qs[j / 128 * 32 + j % 32] >> j / 32 % 4 * 2 & 3) - (b->hmask[j % 32] >> j / 32 & 1 ? 4 : 0)))
DEQUANTIZE(zero_point_taken_off_last, q4_0, 32, widen(b->d) * nibble(b->qs, j) - widen(b->d) * 8)

void unpacks_four_at_a_time(const q8_0 *b, float *out, int k) {
    EACH(j, k / 128 * 128) out[j] = widen(b[j / 32].d) * b[j / 32].qs[j % 32];
}

#define QUANTIZE(name, type) void name(const float *x, type *out, int k)

static float ties_up(float value) { return (float)floor(value + 0.5); }

QUANTIZE(rounds_ties_up, q8_0) { EACH(b, k / 32) out[b] = q8_block(x + 32 * b, 127, ties_up); }
QUANTIZE(casts_to_int, q8_0) { EACH(b, k / 32) out[b] = q8_block(x + 32 * b, 127, truncf); }
QUANTIZE(divides_by_128, q8_0) { EACH(b, k / 32) out[b] = q8_block(x + 32 * b, 128, roundf); }

QUANTIZE(divides_by_d, q8_0) {
    EACH(b, k / 32) {
        float d = largest_size(x + 32 * b, 32) / 127;
        out[b].d = narrow(d);
        EACH(j, 32) out[b].qs[j] = d ? (int8_t)(int)roundf(x[32 * b + j] / d) : 0;
    }
}

QUANTIZE(nan_scale_for_zeros, q8_k) {
    EACH(b, k / 256) {
        float peak = signed_peak(x + 256 * b, 256), inverse = -127 / peak;
        out[b].d = peak ? 1 / inverse : peak * inverse;
        memset(out[b].bsums, 0, sizeof out->bsums);
        EACH(j, 256) out[b].bsums[j / 16] += out[b].qs[j] = peak ? (int8_t)(int)rintf(x[256 * b + j] * inverse) : 0;
    }
}

/* A Q8_1 quantizer that stores `sum`, given the sums of the codes and of the floats. */
#define Q8_1(name, sum)                                                               \
    QUANTIZE(name, q8_1) {                                                            \
        EACH(b, k / 32) {                                                             \
            q8_0 block = q8_block(x + 32 * b, 127, roundf);                           \
            float d = largest_size(x + 32 * b, 32) / 127, codes = 0;                  \
            double floats = 0;                                                        \
            EACH(j, 32) codes += out[b].qs[j] = block.qs[j], floats += x[32 * b + j]; \
            out[b].d = block.d, out[b].s = narrow(sum);                               \
        }                                                                             \
    }

Q8_1(sums_the_floats, (float)floats)
Q8_1(half_sum_overflows, codes * d)

/* A Q4_0 quantizer with that peak and clamp, which puts code j at `place`. */
#define Q4_0(name, peak, most, place)                                                      \
    QUANTIZE(name, q4_0) {                                                                 \
        EACH(b, k / 32) {                                                                  \
            float d = peak(x + 32 * b, 32) / -8, inverse = d ? 1 / d : 0;                  \
            out[b] = (q4_0){narrow(d), {0}};                                               \
            EACH(j, 32) {                                                                  \
                int code = (int)fminf(x[32 * b + j] * inverse + 8.5f, most), at = (place); \
                out[b].qs[at % 16] |= (code & 15) << at / 16 * 4;                          \
            }                                                                              \
        }                                                                                  \
    }

Q4_0(packs_neighbours, signed_peak, 15, j / 2 + j % 2 * 16)
Q4_0(peak_without_sign, largest_size, 15, j)
Q4_0(code_16_wraps, signed_peak, 16, j)

QUANTIZE(cuts_to_half, half) { EACH(j, k) out[j] = narrow_by(x[j], truncf); }

void eps_outside_the_root(const float *x, float *out, int k, float eps) {
    double squares = 0;
    EACH(j, k) squares += x[j] * x[j];
    EACH(j, k) out[j] = x[j] / (sqrtf((float)(squares / k)) + eps);
}

void soft_max_without_max(const float *x, float *out, int k) {
    float sum = 0;
    EACH(j, k) sum += out[j] = expf(x[j]);
    EACH(j, k) out[j] /= sum;
}

void rope_ignores_mode(float *x, int k, int position, int mode) {
    EACH(i, k / 2) {
        float angle = position * powf(10000, -2.0f * i / k), a = x[2 * i], b = x[2 * i + 1];
        x[2 * i] = a * cosf(angle) - b * sinf(angle), x[2 * i + 1] = a * sinf(angle) + b * cosf(angle);
    }
}

void gate_and_up_swapped(const float *x, const float *y, float *out, int k) {
    EACH(j, k) out[j] = y[j] / (1 + expf(-y[j])) * x[j];
}

void adds_whole_vectors(float *x, const float *y, int k) { EACH(j, k / 8 * 8) x[j] += y[j]; }
