/* The lightning indexer, which scores the keys from which sparse attention picks. A lane holds a key. */
#include "decoder/lanes.h"

enum { KEYS_AT_ONCE = 64, HEADS_AT_ONCE = 64, HALF_BYTES = 2 };

INLINE vf relu_lanes(vf x) { return pick(x > 0.0f, x, every_lane(0)); }

/* One token's scores for up to KEYS_AT_ONCE keys, without the mask. */
static void score_keys(const float *x, const float *k_cache, const float *weights, float *scores, int heads, int keys,
                       int k) {
    const size_t stride = (size_t)k * sizeof(float);
    MAP(scores, keys, every_lane(0));
    for (int64_t first = 0; first < heads; first += HEADS_AT_ONCE) {
        const int count = at_most(HEADS_AT_ONCE, heads - first);
        float dots[HEADS_AT_ONCE * KEYS_AT_ONCE];
        gemm_nt_f32_f32(x + first * k, k_cache, NULL, dots, count, keys, k, stride, stride);
        for (int head = 0; head < count; head++)
            MAP(scores, keys, AT(scores) + relu_lanes(AT(dots + head * keys)) * weights[first + head]);
    }
}

void lightning_indexer_f32(const float *x, const float *k_cache, const float *weights, const void *mask, float *out,
                           int tokens, int heads, int keys, int k) {
    for (int64_t first = 0; first < keys; first += KEYS_AT_ONCE) {
        const int count = at_most(KEYS_AT_ONCE, keys - first);
        for (int64_t token = 0; token < tokens; token++) {
            float *scores = out + token * keys + first, bias[KEYS_AT_ONCE];
            score_keys(x + token * heads * k, k_cache + first * k, weights + token * heads, scores, heads, count, k);
            dequant_f16((const char *)mask + (token * keys + first) * HALF_BYTES, bias, count);
            MAP(scores, count, AT(scores) + AT(bias));
        }
    }
}
