/* Rotary position embedding. A token's sines and cosines are computed once, for all of its heads. */
#include <math.h>

#include "decoder/lanes.h"
#include "decoder/x64_sines.h"

enum { MOST_PAIRS = 64, COORDINATES = 4 };

/* The factors of `count` pairs, in the order of their elements: out = x * cosine + partner * sine. */
typedef struct {
    float cosine[2 * MOST_PAIRS], sine[2 * MOST_PAIRS];
    int count;
} rotations;

typedef struct {
    const float *x;
    float *out;
    int heads;
} tensor;

/* All that decides the angles. The ramp is YaRN's, and `sections` is NULL where a token has one position. */
typedef struct {
    const int32_t *positions, *sections;
    const float *factors;
    int mode;
    float ratio, freq_scale, magnitude, ext_factor, ramp_start, ramp_length;
    float direction; /* 1, or -1 to rotate back */
} angles;

static void rotate_neighbours(const rotations *by, const float *x, float *out) {
#if LANES > 1
    MAP(out, 2 * by->count, AT(x) * AT(by->cosine) + swap_neighbours(AT(x)) * AT(by->sine));
#else
    for (int i = 0; i < 2 * by->count; i += 2) {
        const float first = x[i], second = x[i + 1];
        out[i] = first * by->cosine[i] + second * by->sine[i];
        out[i + 1] = second * by->cosine[i + 1] + first * by->sine[i + 1];
    }
#endif
}

static void rotate_halves(const rotations *by, const float *x, float *out, int half) {
    for (int i = 0; i < by->count; i += LANES) { /* both halves are read first, since out may be x */
        const int left = by->count - i;
        const vf low = load_first(x + i, left), high = load_first(x + half + i, left);
        const vf cosine = load_first(by->cosine + i, left);
        store_first(out + i, left, low * cosine + high * load_first(by->sine + i, left));
        store_first(out + half + i, left, high * cosine + low * load_first(by->sine + by->count + i, left));
    }
}

/* The pair that makes so many turns in the original context. */
static float pair_that_turns(float turns, int dims, int n_ctx_orig, float freq_base) {
    const float pi = 3.14159265358979f;
    return (float)dims * logf((float)n_ctx_orig / (turns * 2 * pi)) / (2 * logf(freq_base));
}

static angles angles_of(const int32_t *positions, const int32_t *sections, const float *factors, int dims, int mode,
                        float freq_base, float freq_scale, float attn_factor, float ext_factor, int n_ctx_orig,
                        float beta_fast, float beta_slow, int truncate) {
    const float ratio = powf(freq_base, -2.0f / (float)dims);
    angles it = {positions, sections, factors, mode, ratio, freq_scale, attn_factor, ext_factor, 0, 1, 1};
    if (ext_factor == 0) return it;
    float low = pair_that_turns(beta_fast, dims, n_ctx_orig, freq_base);
    float high = pair_that_turns(beta_slow, dims, n_ctx_orig, freq_base);
    it.ramp_start = fmaxf(truncate ? floorf(low) : low, 0);
    it.ramp_length = fmaxf(fminf(truncate ? ceilf(high) : high, (float)(dims - 1)) - it.ramp_start, 0.001f);
    it.magnitude *= 1 + 0.1f * logf(1 / freq_scale);
    return it;
}

static float angle_of(const angles *it, int pair, float theta) {
    if (it->factors) theta /= it->factors[pair];
    if (it->ext_factor == 0) return it->freq_scale * theta;
    float mix = (1 - fminf(fmaxf(((float)pair - it->ramp_start) / it->ramp_length, 0), 1)) * it->ext_factor;
    return it->freq_scale * theta * (1 - mix) + theta * mix;
}

/* Which of a token's positions turns this pair. `restarts` is set if the pair takes that position as it is. */
static int coordinate_of(const angles *it, int pair, int *restarts) {
    const int32_t *lengths = it->sections;
    int place = pair % (lengths[0] + lengths[1] + lengths[2] + lengths[3]), coordinate = 0;
    if (it->mode == PARITY_ROPE_INTERLEAVED) return place < 3 * lengths[place % 3] ? place % 3 : 3;
    while (place >= lengths[coordinate]) place -= lengths[coordinate++];
    *restarts = it->mode == PARITY_ROPE_VISION && place == 0 && (coordinate == 0 || lengths[coordinate - 1] > 0);
    return coordinate;
}

/* `theta` has each position of the token, multiplied once by the ratio for each pair before `first`. */
static void next_rotations(const angles *it, const float *position, float *theta, int first, rotations *by) {
    const int halves = it->mode != PARITY_ROPE_NORMAL;
    for (int i = 0; i < by->count; i++) {
        int restarts = 0, coordinate = it->sections ? coordinate_of(it, first + i, &restarts) : 0;
        if (restarts) theta[coordinate] = position[coordinate];
        float angle = angle_of(it, first + i, theta[coordinate]);
        int lower = halves ? i : 2 * i, upper = halves ? i + by->count : lower + 1;
        by->cosine[lower] = by->cosine[upper] = X64_SINE(cosf)(angle) * it->magnitude;
        by->sine[upper] = X64_SINE(sinf)(angle) * it->magnitude * it->direction;
        by->sine[lower] = -by->sine[upper];
        for (int c = 0; c < COORDINATES; c++) theta[c] *= it->ratio;
    }
}

static void rotate(const angles *it, const tensor *tensors, int count, int tokens, int k, int offset, int pairs) {
    for (size_t token = 0; token < (size_t)tokens; token++) {
        float position[COORDINATES] = {0}, theta[COORDINATES];
        for (int c = 0; c < (it->sections ? COORDINATES : 1); c++)
            position[c] = (float)it->positions[(size_t)c * tokens + token];
        memcpy(theta, position, sizeof theta);
        int first = 0;
        do { /* once even with no pairs, for the copies */
            rotations by;
            by.count = pairs - first < MOST_PAIRS ? pairs - first : MOST_PAIRS;
            next_rotations(it, position, theta, first, &by);
            for (const tensor *t = tensors; t < tensors + count; t++)
                for (size_t head = token * t->heads; head < (token + 1) * t->heads; head++) {
                    const float *x = t->x + head * k + offset;
                    float *out = t->out + head * k + offset;
                    if (it->mode == PARITY_ROPE_NORMAL) rotate_neighbours(&by, x + 2 * first, out + 2 * first);
                    else rotate_halves(&by, x + first, out + first, pairs);
                    if (first > 0 || out == x) continue;
                    memcpy(out - offset, x - offset, (size_t)offset * sizeof *x);
                    memcpy(out + 2 * pairs, x + 2 * pairs, (size_t)(k - offset - 2 * pairs) * sizeof *x);
                }
        } while ((first += MOST_PAIRS) < pairs);
    }
}

#define YARN_PARAMETERS float ext_factor, int n_ctx_orig, float beta_fast, float beta_slow, int truncate
#define ANGLES(sections)                                                                                         \
    angles_of(positions, sections, factors, dims, mode, freq_base, freq_scale, attn_factor, ext_factor, n_ctx_orig, \
              beta_fast, beta_slow, truncate)

void rope_ext_f32(const float *x, const int32_t *positions, const float *factors, float *out, int tokens, int heads,
                  int k, int dims, int offset, int mode, float freq_base, float freq_scale, float attn_factor,
                  YARN_PARAMETERS) {
    const angles it = ANGLES(NULL);
    rotate(&it, &(tensor){x, out, heads}, 1, tokens, k, offset, dims / 2);
}

void rope_back_f32(const float *x, const int32_t *positions, const float *factors, float *out, int tokens, int heads,
                   int k, int dims, int offset, int mode, float freq_base, float freq_scale, float attn_factor,
                   YARN_PARAMETERS) {
    angles it = ANGLES(NULL);
    it.direction = -1;
    rotate(&it, &(tensor){x, out, heads}, 1, tokens, k, offset, dims / 2);
}

void rope_f32(const float *x, const int32_t *positions, const float *factors, float *out, int tokens, int heads,
              int k, int dims, int mode, float freq_base, float freq_scale, float attn_factor) {
    const int known_mode = mode == PARITY_ROPE_NEOX ? mode : PARITY_ROPE_NORMAL;
    const angles it =
        angles_of(positions, NULL, factors, dims, known_mode, freq_base, freq_scale, attn_factor, 0, 0, 0, 0, 0);
    rotate(&it, &(tensor){x, out, heads}, 1, tokens, k, 0, dims / 2);
}

void rope_qk_f32(const float *x, const float *y, const int32_t *positions, const float *factors, float *out,
                 float *y_out, int tokens, int heads, int kv_heads, int k, int dims, int offset, int mode,
                 float freq_base, float freq_scale, float attn_factor, YARN_PARAMETERS) {
    const angles it = ANGLES(NULL);
    rotate(&it, (tensor[]){{x, out, heads}, {y, y_out, kv_heads}}, 2, tokens, k, offset, dims / 2);
}

void rope_multi_f32(const float *x, const int32_t *positions, const int32_t *sections, const float *factors,
                    float *out, int tokens, int heads, int k, int dims, int offset, int mode, float freq_base,
                    float freq_scale, float attn_factor, YARN_PARAMETERS) {
    const angles it = ANGLES(sections);
    rotate(&it, &(tensor){x, out, heads}, 1, tokens, k, offset, mode == PARITY_ROPE_VISION ? dims : dims / 2);
}
