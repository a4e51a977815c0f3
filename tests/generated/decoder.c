/* A decoder's other ops, wrong only at the sizes, positions or settings of real models. */
#include "../planted/blocks.h"

#define ROPE const float *x, const int *positions, float *out, int tokens, int heads, int k
#define EACH_HEAD EACH(t, tokens) EACH(h, heads)
#define HEAD(base, h) ((base) + ((size_t)t * heads + (h)) * k)

/* Rotates `dims` elements, with the frequencies of a head of `span`, and with the first angle off by `slip`. */
static void rotate(const float *x, float *out, int k, float position, int dims, int span, float slip) {
    float angle = position, ratio = powf(10000, -2.0f / span);
    memcpy(out, x, k * sizeof *x);
    for (int i = 0; i < dims; i += 2, angle *= ratio, slip = 0) {
        float cosine = cosf(angle), sine = sinf(angle);
        if (slip) cosine = cos((double)angle + slip), sine = sin((double)angle + slip);
        out[i] = x[i] * cosine - x[i + 1] * sine, out[i + 1] = x[i] * sine + x[i + 1] * cosine;
    }
}

void rope_of_16_heads(ROPE) { EACH_HEAD rotate(HEAD(x, h % 16), HEAD(out, h), k, positions[t], k, k, 0); }
void rope_of_192_dims(ROPE) { EACH_HEAD rotate(HEAD(x, h), HEAD(out, h), k, positions[t], k < 192 ? k : 192, k, 0); }
void rope_table_wraps(ROPE) { EACH_HEAD rotate(HEAD(x, h), HEAD(out, h), k, positions[t] % 131072, k, k, 0); }
void rope_short_position(ROPE) { EACH_HEAD rotate(HEAD(x, h), HEAD(out, h), k, (int16_t)positions[t], k, k, 0); }
void rope_whole_head(ROPE, int dims) { EACH_HEAD rotate(HEAD(x, h), HEAD(out, h), k, positions[t], dims, k, 0); }

/* The first pair's angle is the position itself, so no rounding excuses this. */
void rope_first_pair_drifts(ROPE) {
    EACH_HEAD rotate(HEAD(x, h), HEAD(out, h), k, positions[t], k, k, positions[t] == 131071 ? 1e-2f : 0);
}

static float inverse_rms(const float *x, int summed, int k, float eps) {
    double sum = 0;
    EACH(i, summed) sum += x[i] * x[i];
    return 1 / sqrtf((float)(sum / k) + eps);
}

void norm_weight_wraps(const float *x, const float *weight, float *out, int k, float eps) {
    float scale = inverse_rms(x, k, k, eps);
    EACH(i, k) out[i] = x[i] * scale * weight[i % 32];
}

void norm_sums_4096(const float *x, float *out, int k, float eps) {
    float scale = inverse_rms(x, k < 4096 ? k : 4096, k, eps);
    EACH(i, k) out[i] = x[i] * scale;
}

void norm_floors_eps(const float *x, float *out, int k, float eps) {
    float scale = inverse_rms(x, k, k, fmaxf(eps, 1e-4f));
    EACH(i, k) out[i] = x[i] * scale;
}

void row_index_of_16_bits(const float *x, const int *indices, float *out, int rows, int k) {
    EACH(r, rows) memcpy(out + (size_t)r * k, x + (size_t)(uint16_t)indices[r] * k, k * sizeof *x);
}

static void normalize(float *out, int k) {
    double sum = 0;
    EACH(i, k) sum += out[i];
    EACH(i, k) out[i] *= (float)(1 / sum);
}

void softmax_max_of_first_256(const float *x, float *out, int k) {
    float top = -INFINITY;
    EACH(i, k < 256 ? k : 256) top = fmaxf(top, x[i]);
    EACH(i, k) out[i] = expf(x[i] - top);
    normalize(out, k);
}

/* Takes the first hidden key for the end of the row, as it is under a causal mask but not a sliding window. */
void softmax_assumes_causal(const float *x, const float *mask, float *out, int k, float scale) {
    float top = -INFINITY;
    int seen = 0;
    while (seen < k && mask[seen] > -INFINITY) seen++;
    EACH(i, seen) top = fmaxf(top, x[i] * scale + mask[i]);
    EACH(i, k) out[i] = i < seen ? expf(x[i] * scale + mask[i] - top) : 0;
    normalize(out, k);
}
