/* The ops that carry a state. Products and updates take whole vectors; each sum is then added up in element order. */
#include <math.h>

#include "decoder/lanes.h"

enum { DECAYS_AT_ONCE = 256 };

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE vf load_strided(const float *p, int64_t stride, int64_t count) {
    float part[LANES] = {0};
    for (int64_t lane = 0; lane < least(count, LANES); lane++) part[lane] = p[lane * stride];
    return load_vf(part);
}

/* One sequence. The lanes hold channels. */
static void convolve(const float *x, const float *state, const float *weight, float *out, int64_t tokens,
                     int64_t channels, int64_t k) {
    int64_t past = k - 1;
    for (int64_t first = 0; first < channels; first += LANES) {
        int64_t left = channels - first;
        for (int64_t tap = 0; tap < k; tap++) {
            vf w = load_strided(weight + first * k + tap, k, left);
            for (int64_t t = 0; t < tokens; t++) {
                float *sum = out + t * channels + first;
                vf input = t + tap < past ? load_strided(state + first * past + t + tap, past, left)
                                          : load_first(x + (t + tap - past) * channels + first, left);
                store_first(sum, left, (tap ? load_first(sum, left) : every_lane(0)) + input * w);
            }
        }
    }
}

void ssm_conv_f32(const float *x, const float *state, const float *weight, const float *bias, float *out,
                  float *new_state, int sequences, int tokens, int channels, int k, int activation) {
    int64_t past = k - 1, per_state = channels * past, per_sequence = (int64_t)tokens * channels;
    for (int s = 0; s < sequences; s++) {
        convolve(x, state, weight, out, tokens, channels, k);
        for (int t = 0; t < tokens; t++, out += channels) {
            if (bias) MAP(out, channels, AT(out) + AT(bias));
            if (activation == PARITY_ACTIVATION_SILU) silu_f32(out, out, channels);
        }
        for (int64_t c = 0; c < channels; c++)
            for (int64_t i = 0, from = tokens; i < past; i++, from++)
                new_state[c * past + i] = from < past ? state[c * past + from] : x[(from - past) * channels + c];
        x += per_sequence, state += per_state, new_state += per_state;
    }
}

/* Multiplies element i of each row by exp(factor * logs[i]), or with one log for all, by exp(factor * logs[0]). */
static void decay_rows(float *state, int64_t rows, int64_t k, const float *logs, float factor, int decay) {
    if (decay == PARITY_DECAY_HEAD) {
        vf all = every_lane(expf(factor * logs[0]));
        MAP(state, rows * k, AT(state) * all);
        return;
    }
    for (int64_t first = 0; first < k; first += DECAYS_AT_ONCE) {
        float each[DECAYS_AT_ONCE];
        int64_t count = least(k - first, DECAYS_AT_ONCE);
        for (int64_t i = 0; i < count; i++) each[i] = expf(factor * logs[first + i]);
        for (int64_t row = 0; row < rows; row++) {
            float *part = state + row * k + first;
            MAP(part, count, AT(part) * AT(each));
        }
    }
}

INLINE void add_scaled(float *row, const float *added, float factor, int64_t k) {
    MAP(row, k, AT(row) + AT(added) * every_lane(factor));
}

#define DOT_SUMMED_AS(type)                                                                   \
    INLINE float dot_in_##type(const float *a, const float *b, int64_t k) {                   \
        type sum = 0;                                                                         \
        for (int64_t i = 0; i < k; i += LANES) {                                              \
            float products[LANES];                                                            \
            store_vf(products, load_first(a + i, k - i) * load_first(b + i, k - i));          \
            for (int64_t lane = 0; lane < least(k - i, LANES); lane++) sum += products[lane]; \
        }                                                                                     \
        return (float)sum;                                                                    \
    }
DOT_SUMMED_AS(float)
DOT_SUMMED_AS(double)

void ssm_scan_f32(const float *x, const float *dt, const float *dt_bias, const float *a, const float *b, const float *c,
                  const float *skip, const float *state, const int32_t *ids, float *out, float *new_state,
                  int sequences, int tokens, int heads, int head_dim, int groups, int k, int decay) {
    int64_t per_head = (int64_t)head_dim * k, per_state = heads * per_head, decays = decay == PARITY_DECAY_HEAD ? 1 : k;
    for (int64_t s = 0; s < sequences; s++) {
        memmove(new_state + s * per_state, state + (ids ? ids[s] : s) * per_state, (size_t)per_state * sizeof *state);
        for (int64_t h = 0; h < heads; h++) {
            float *rows = new_state + s * per_state + h * per_head;
            for (int64_t t = s * tokens; t < (s + 1) * tokens; t++) {
                int64_t head = t * heads + h, group = (t * groups + h / (heads / groups)) * k;
                float biased = dt_bias ? dt[head] + dt_bias[h] : dt[head];
                float step = biased > 20 ? biased : logf(1 + expf(biased));
                decay_rows(rows, head_dim, k, a + h * decays, step, decay);
                for (int64_t i = 0; i < head_dim; i++) {
                    float input = x[head * head_dim + i];
                    add_scaled(rows + i * k, b + group, input * step, k);
                    float sum = dot_in_float(rows + i * k, c + group, k);
                    out[head * head_dim + i] = skip ? sum + input * skip[h] : sum;
                }
            }
        }
    }
}

void gated_delta_net_f32(const float *query, const float *key, const float *value, const float *gate, const float *beta,
                         const float *state, float *out, float *new_state, int sequences, int tokens, int heads,
                         int key_heads, int k, int decay, int grouping) {
    int64_t per_head = (int64_t)k * k, decays = decay == PARITY_DECAY_HEAD ? 1 : k;
    float scale = 1 / sqrtf((float)k);
    memmove(new_state, state, (size_t)(per_head * heads * sequences) * sizeof *state);
    for (int64_t s = 0; s < sequences; s++) {
        for (int64_t h = 0; h < heads; h++) {
            float *rows = new_state + (s * heads + h) * per_head;
            int64_t key_head = grouping == PARITY_GROUPING_TILED ? h % key_heads : h / (heads / key_heads);
            for (int64_t t = s * tokens; t < (s + 1) * tokens; t++) {
                int64_t head = t * heads + h, shared = (t * key_heads + key_head) * k;
                decay_rows(rows, k, k, gate + head * decays, 1, decay);
                for (int64_t i = 0; i < k; i++) {
                    float *row = rows + i * k;
                    float change = (value[head * k + i] - dot_in_double(row, key + shared, k)) * beta[head];
                    add_scaled(row, key + shared, change, k);
                    out[head * k + i] = dot_in_double(row, query + shared, k) * scale;
                }
            }
        }
    }
}
