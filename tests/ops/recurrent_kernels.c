/* Recurrent kernels as users write them. The last argument plants a fault. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum fault {
    NONE, FUSED, REVERSED_TAPS, STATE_NOT_SHIFTED, ZERO_STATE, NO_SILU, OTHER_GROUPING, NO_THRESHOLD, LOW_THRESHOLD,
    NO_SOFTPLUS, OLD_STATE, IGNORES_IDS, BF16_STATE, COARSE_EXP, STATE_RESET, BORDER_DECAY, LAST_CHUNK_LOST,
    DIVIDED_DECAYS, NO_SCALE, RECALLS_UNDECAYED, TRANSPOSED, LATE_BIAS,
};

#define EACH(i, n) for (long i = 0; i < (n); i++)

void conv_step(const float *x, float *state, const float *w, const float *bias, float *out, int channels, int k,
               int silu, int fault) {
    EACH(c, channels) {
        float *past = state + c * (k - 1), sum = bias[c];
        EACH(i, k) {
            float input = i < k - 1 ? past[i] : x[c], tap = w[c * k + (fault == REVERSED_TAPS ? k - 1 - i : i)];
            sum += input * tap;
        }
        out[c] = silu && fault != NO_SILU ? sum / (1 + expf(-sum)) : sum;
        if (fault == STATE_NOT_SHIFTED) continue;
        memmove(past, past + 1, (k - 2) * sizeof *past);
        past[k - 2] = x[c];
    }
}

void conv_window(const float *window, const float *w, float *out, int tokens, int channels, int k, int fault) {
    EACH(t, tokens) EACH(c, channels) {
        float sum = 0;
        EACH(i, k) {
            float input = fault == ZERO_STATE && t + i < k - 1 ? 0 : window[c * (tokens + k - 1) + t + i];
            sum = fault == FUSED ? fmaf(input, w[c * k + i], sum) : sum + input * w[c * k + i];
        }
        out[t * channels + c] = sum;
    }
}

static float softplus(float dt, int fault) {
    if (fault == NO_SOFTPLUS || (fault == LOW_THRESHOLD && dt > 8)) return dt;
    if (fault == NO_THRESHOLD) return logf(1 + expf(dt));
    return fmaxf(dt, 0) + log1pf(expf(-fabsf(dt)));
}

static float without_low_bits(float value, int count) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    bits = bits >> count << count;
    memcpy(&value, &bits, 4);
    return value;
}

/* In place, in a table of states. */
void scan(const float *x, const float *dt, const float *a, const float *b, const float *c, float *states,
          const int32_t *ids, float *out, int sequences, int tokens, int heads, int dim, int groups, int k, int each,
          int fault) {
    EACH(s, sequences) EACH(t, tokens) EACH(h, heads) {
        long at = (s * tokens + t) * heads + h, slot = ids && fault != IGNORES_IDS ? ids[s] : s;
        long group = ((s * tokens + t) * groups + (fault == OTHER_GROUPING ? h % groups : h / (heads / groups))) * k;
        float step = softplus(dt[at], fault);
        EACH(i, dim) {
            float *row = states + ((slot * heads + h) * dim + i) * k, sum = 0, decay = 0;
            for (int n = k - 1; n >= 0; n--) {
                float old = row[n];
                if (each || n == k - 1) decay = exp2f(step * (a[each ? h * k + n : h] * 1.44269504f));
                if (fault == COARSE_EXP) decay = without_low_bits(decay, 9);
                row[n] = fmaf(old, decay, step * b[group + n] * x[at * dim + i]);
                if (fault == BF16_STATE) row[n] = without_low_bits(row[n], 16);
                sum = fmaf(fault == OLD_STATE ? old : row[n], c[group + n], sum);
            }
            out[at * dim + i] = sum;
        }
    }
}

/* Mamba 1 as llama.cpp computes it, for one token, into another buffer. */
void mamba_step(const float *x, const float *dt, const float *a, const float *b, const float *c,
                const float *restrict state, const float *bias, const float *skip, float *out, float *restrict next,
                int channels, int k, int fault) {
    memset(next, 0, sizeof *next * channels * k);
    EACH(h, channels) {
        float biased = dt[h] + (fault == LATE_BIAS ? 0 : bias[h]), sum = 0;
        float step = (biased > 20 ? biased : logf(1 + expf(biased))) + (fault == LATE_BIAS ? bias[h] : 0);
        EACH(n, k) {
            next[h * k + n] += state[h * k + n] * expf(step * a[h * k + n]) + b[n] * (x[h] * step);
            sum += next[h * k + n] * c[n];
        }
        out[h] = sum + x[h] * skip[h];
    }
}

static float dot(const float *a, const float *b, int k) {
    float sum = 0;
    EACH(n, k) sum += a[n] * b[n];
    return sum;
}

/* From the token `from` of a chunk to the token `to`, given the running sums of the logs. */
static float between(const float *sums, long from, long to, int fault) {
    return fault == DIVIDED_DECAYS ? expf(sums[to]) / expf(sums[from]) : expf(sums[to] - sums[from]);
}

/* Mamba 2 by chunks of at most 256: attention inside each, and a state between them. */
void chunked_scan(const float *x, const float *dt, const float *a, const float *b, const float *c, float *state,
                  float *out, int tokens, int heads, int dim, int groups, int k, int chunk, int fault) {
    EACH(h, heads) for (long first = 0; first < tokens; first += chunk) {
        long count = tokens - first < chunk ? tokens - first : chunk, row = (long)groups * k;
        const float *bs = b + first * row + h / (heads / groups) * k, *cs = c + (bs - b);
        float steps[256], sums[256], weights[256], total = 0, *rows = state + h * dim * k;
        EACH(t, count) sums[t] = total += (steps[t] = softplus(dt[(first + t) * heads + h], NONE)) * a[h];
        if (first && fault == STATE_RESET) memset(rows, 0, sizeof *rows * dim * k);
        EACH(t, count) {
            EACH(u, t + 1) weights[u] = dot(cs + t * row, bs + u * row, k) * between(sums, u, t, fault) * steps[u];
            EACH(i, dim) {
                float sum = dot(rows + i * k, cs + t * row, k) * expf(sums[t]);
                EACH(u, t + 1) sum += weights[u] * x[((first + u) * heads + h) * dim + i];
                out[((first + t) * heads + h) * dim + i] = sum;
            }
        }
        if (count < chunk && fault == LAST_CHUNK_LOST) continue;
        EACH(u, count) weights[u] = between(sums, u, count - 1, fault) * steps[u];
        EACH(i, dim) EACH(n, k) {
            float sum = 0;
            EACH(u, count) sum += weights[u] * x[((first + u) * heads + h) * dim + i] * bs[u * row + n];
            rows[i * k + n] = rows[i * k + n] * expf(total) + sum;
        }
        if (first + count < tokens && fault == BORDER_DECAY) EACH(n, dim * k) rows[n] *= expf(steps[count - 1] * a[h]);
    }
}

void delta_rule(const float *q, const float *key, const float *v, const float *g, const float *beta, float *state,
                float *out, int tokens, int heads, int key_heads, int k, int each, float scale, int fault) {
    long across = fault == TRANSPOSED ? 1 : k, along = fault == TRANSPOSED ? k : 1;
    EACH(t, tokens) EACH(h, heads) EACH(i, k) {
        long own = fault == OTHER_GROUPING ? h / (heads / key_heads) : h % key_heads;
        long at = t * heads + h, shared = (t * key_heads + own) * k;
        float *row = state + h * k * k + i * across, recalled = 0, sum = 0, decay = 0;
        EACH(n, k) {
            float old = row[n * along];
            if (each || n == 0) decay = expf(g[each ? at * k + n : at]);
            row[n * along] *= decay;
            recalled = fmaf(fault == RECALLS_UNDECAYED ? old : row[n * along], key[shared + n], recalled);
        }
        float change = beta[at] * v[at * k + i] - beta[at] * recalled;
        EACH(n, k) {
            row[n * along] = fmaf(change, key[shared + n], row[n * along]);
            sum = fmaf(row[n * along], q[shared + n] * (fault == NO_SCALE ? 1 : scale), sum);
        }
        out[at * k + i] = sum;
    }
}

void delta_rule_by_keys(const float *q, const float *key, const float *v, const float *g, const float *beta,
                        float *state, float *out, int tokens, int heads, int key_heads, int k, int fault) {
    delta_rule(q, key, v, g, beta, state, out, tokens, heads, key_heads, k, 0, 1 / sqrtf(k), TRANSPOSED);
}

/* By chunks of 64, each of which inverts a triangular matrix to find all its changes at once. */
void chunked_delta_rule(const float *q, const float *key, const float *v, const float *g, const float *beta,
                        float *state, float *out, int tokens, int heads, int key_heads, int k, int fault) {
    EACH(h, heads) for (long first = 0; first < tokens; first += 64) {
        long count = tokens - first < 64 ? tokens - first : 64, row = (long)key_heads * k, at = first * heads + h;
        const float *keys = key + first * row + h / (heads / key_heads) * k, *qs = q + (keys - key);
        float sums[64], inverse[64][64] = {{0}}, scores[64][64], total = 0, *rows = state + h * k * k;
        float *mixed_keys = calloc(count * k, sizeof *mixed_keys);
        EACH(t, count) sums[t] = total += g[at + t * heads];
        if (first && fault == STATE_RESET) memset(rows, 0, sizeof *rows * k * k);
        EACH(t, count) {
            inverse[t][t] = 1;
            EACH(u, t) {
                float overlap = beta[at + t * heads] * dot(keys + t * row, keys + u * row, k) * between(sums, u, t, fault);
                EACH(w, u + 1) inverse[t][w] -= overlap * inverse[u][w];
            }
            EACH(u, t + 1) {
                float share = inverse[t][u] * beta[at + u * heads] * expf(sums[u]);
                EACH(n, k) mixed_keys[t * k + n] += share * keys[u * row + n];
                scores[t][u] = dot(qs + t * row, keys + u * row, k) * between(sums, u, t, fault);
            }
        }
        EACH(i, k) {
            float changes[64];
            EACH(t, count) {
                float mixed = 0, sum = dot(rows + i * k, qs + t * row, k) * expf(sums[t]);
                EACH(u, t + 1) mixed += inverse[t][u] * beta[at + u * heads] * v[(at + u * heads) * k + i];
                changes[t] = mixed - dot(rows + i * k, mixed_keys + t * k, k);
                EACH(u, t + 1) sum += scores[t][u] * changes[u];
                out[(at + t * heads) * k + i] = sum / sqrtf(k);
            }
            EACH(t, count) changes[t] *= between(sums, t, count - 1, fault);
            EACH(n, k) {
                float sum = 0;
                EACH(t, count) sum += changes[t] * keys[t * row + n];
                rows[i * k + n] = rows[i * k + n] * expf(total) + sum;
            }
        }
        free(mixed_keys);
    }
}
