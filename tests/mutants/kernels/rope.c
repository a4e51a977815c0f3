/* RoPE in both modes. A token's sines and cosines are cached, and serve its heads a block at a time. */
#include "common.h"

enum { CACHE_PAIRS = 64, HEAD_BLOCK = 8, NEOX = 2 };

typedef struct { float cos[CACHE_PAIRS], sin[CACHE_PAIRS]; } angles;

static inline void rotate(const float *x, float *out, int64_t a, int64_t b, float cosine, float sine) {
    out[a] = x[a] * cosine - x[b] * sine;
    out[b] = x[a] * sine + x[b] * cosine;
}

static void rotate_heads(const float *x, float *out, const angles *cache, int heads, int64_t k, int64_t first,
                         int count, int64_t pairs, int64_t mode) {
    for (int i = 0; i < count; i++) {
        int64_t pair = first + i;
        for (int h = 0; h < heads; h++) {
            if (mode == NEOX) rotate(x + h * k, out + h * k, pair, pair + pairs, cache->cos[i], cache->sin[i]);
            else rotate(x + h * k, out + h * k, 2 * pair, 2 * pair + 1, cache->cos[i], cache->sin[i]);
        }
    }
}

void rope(const float *x, const int32_t *positions, const float *factors, float *out, int64_t tokens, int64_t heads,
          int64_t k, int64_t dims, int64_t mode, float freq_base, float freq_scale, float attn_factor) {
    float ratio = powf(freq_base, -2.0f / dims);
    int64_t pairs = dims / 2;
    angles cache;
    for (int64_t t = 0; t < tokens; t++) {
        const float *from = x + t * heads * k;
        float *to = out + t * heads * k;
        float theta = positions[t];
        for (int64_t first = 0; first < pairs; first += CACHE_PAIRS) {
            int count = MIN(CACHE_PAIRS, pairs - first);
            for (int i = 0; i < count; i++) {
                float angle = freq_scale * (factors ? theta / factors[first + i] : theta);
                cache.cos[i] = cosf(angle) * attn_factor;
                cache.sin[i] = sinf(angle) * attn_factor;
                theta *= ratio;
            }
            for (int64_t h = 0; h < heads; h += HEAD_BLOCK) {
                int block = MIN(HEAD_BLOCK, heads - h);
                rotate_heads(from + h * k, to + h * k, &cache, block, k, first, count, pairs, mode);
            }
        }
        if (dims < k)
            for (int64_t h = 0; h < heads; h++) memcpy(to + h * k + dims, from + h * k + dims, (k - dims) * sizeof *to);
    }
}
