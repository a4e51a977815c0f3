/* Attention as small engines write it. Each function after the two sound ones has one fault. */
#include <math.h>
#include <stdlib.h>

enum {
    SOUND, KV_BY_REMAINDER, LEAK, TOP_LEFT, LONG_WINDOW, SUMS_NOT_RESCALED, DROPPED_TAIL, NO_MAX, NAN_AFTER_HIDDEN,
    CAP_AFTER_MASK, NO_SINKS, PLAIN_SLOPES, SCALE_OFF, KEYS_UP_TO_4096, HALF_SUMS
};

#define ARGUMENTS                                                                                                    \
    const float *q, const float *K, const float *V, const float *sinks, float *out, int tokens, int heads, int kv_heads, \
        int keys, int k, int v_size, float scale, int causal, int window, float max_bias, float softcap
#define NAMES q, K, V, sinks, out, tokens, heads, kv_heads, keys, k, v_size, scale, causal, window, max_bias, softcap

static float slope_of(int fault, float max_bias, int head, int heads) {
    int whole = 1 << (int)log2(heads);
    if (fault == PLAIN_SLOPES) whole = heads;
    return max_bias ? exp2f(-max_bias / whole * (head < whole ? head + 1 : head - whole + 0.5f)) : 0;
}

static float score_of(int fault, const float *q, const float *key, int k, float scale, float softcap, float bias) {
    float dot = 0;
    for (int e = k - 1; e >= 0; e--) dot += q[e] * scale * key[e];
    if (fault == CAP_AFTER_MASK && softcap) return softcap * tanhf((dot + bias) / softcap);
    return (softcap ? softcap * tanhf(dot / softcap) : dot) + bias;
}

static float to_11_bits(float x) {
    int exponent;
    float fraction = frexpf(x, &exponent);
    return ldexpf(rintf(fraction * 2048), exponent - 11);
}

/* Online, 16 keys at a time. */
static void attend(int fault, ARGUMENTS) {
    if (fault == SCALE_OFF) scale = 0.17f;
    int end = fault == DROPPED_TAIL ? keys / 4 * 4 : fault == KEYS_UP_TO_4096 && keys > 4096 ? 4096 : keys;
    for (int t = 0; t < tokens; t++)
        for (int h = 0; h < heads; h++) {
            size_t kv = fault == KV_BY_REMAINDER ? h % kv_heads : h / (heads / kv_heads), line = (size_t)t * heads + h;
            int own = fault == TOP_LEFT ? t : keys - tokens + t;
            float *sums = out + line * v_size, top = -INFINITY, total = 0, scores[16];
            for (int e = 0; e < v_size; e++) sums[e] = 0;
            for (int first = 0; first < end; first += 16) {
                int count = end - first < 16 ? end - first : 16;
                float next = top;
                for (int i = 0; i < count; i++) {
                    int behind = own - first - i;
                    int hidden = (causal && behind < -(fault == LEAK)) || (window && behind >= window + (fault == LONG_WINDOW));
                    float bias = hidden ? -INFINITY : causal ? -behind * slope_of(fault, max_bias, h, heads) : 0;
                    scores[i] = score_of(fault, q + line * k, K + ((size_t)(first + i) * kv_heads + kv) * k, k, scale, softcap, bias);
                    next = fmaxf(next, scores[i]);
                }
                if (next == -INFINITY && fault != NAN_AFTER_HIDDEN) continue;
                if (fault == NO_MAX) next = 0;
                float factor = expf(top - next);
                total *= factor, top = next;
                for (int e = 0; e < v_size && fault != SUMS_NOT_RESCALED; e++) sums[e] *= factor;
                for (int i = 0; i < count; i++) {
                    float weight = expf(scores[i] - top);
                    const float *value = V + ((size_t)(first + i) * kv_heads + kv) * v_size;
                    total += weight;
                    for (int e = 0; e < v_size; e++) sums[e] += weight * value[e];
                    for (int e = 0; e < v_size && fault == HALF_SUMS; e++) sums[e] = to_11_bits(sums[e]);
                }
            }
            if (fault != NO_SINKS) total += expf(sinks[h] - top);
            for (int e = 0; e < v_size; e++) sums[e] /= total;
        }
}

#define KERNEL(name, fault) void name(ARGUMENTS) { attend(fault, NAMES); }
KERNEL(online, SOUND)

/* One head and one query, in three passes. */
void one_query(float *out, const float *q, const float *K, const float *V, int keys, int k) {
    float *weights = malloc(keys * sizeof *weights), top = -INFINITY, total = 0;
    for (int i = 0; i < keys; i++) top = fmaxf(top, weights[i] = score_of(SOUND, q, K + (size_t)i * k, k, 1, 0, 0) / sqrtf(k));
    for (int i = 0; i < keys; i++) total += weights[i] = expf(weights[i] - top);
    for (int e = 0; e < k; e++) {
        out[e] = 0;
        for (int i = 0; i < keys; i++) out[e] += weights[i] / total * V[(size_t)i * k + e];
    }
    free(weights);
}

KERNEL(kv_by_remainder, KV_BY_REMAINDER)
KERNEL(leak, LEAK)
KERNEL(top_left, TOP_LEFT)
KERNEL(long_window, LONG_WINDOW)
KERNEL(sums_not_rescaled, SUMS_NOT_RESCALED)
KERNEL(dropped_tail, DROPPED_TAIL)
KERNEL(no_max, NO_MAX)
KERNEL(nan_after_hidden, NAN_AFTER_HIDDEN)
KERNEL(cap_after_mask, CAP_AFTER_MASK)
KERNEL(no_sinks, NO_SINKS)
KERNEL(plain_slopes, PLAIN_SLOPES)
KERNEL(scale_off, SCALE_OFF)
KERNEL(keys_up_to_4096, KEYS_UP_TO_4096)
KERNEL(half_sums, HALF_SUMS)
