#include "decoder/alibi.h"
#include "decoder/exponential.h"

enum { STRETCH = 256 };

static void normalize(float *scores, int64_t k, const float *sink) {
    float top = largest(scores, k);
    if (sink && *sink > top) top = *sink;
    double sum = exponentiate(scores, k, top);
    float reciprocal = (float)(1 / (sink ? sum + expf(*sink - top) : sum));
    MAP(scores, k, AT(scores) * reciprocal);
}

void soft_max_f32(const float *x, const float *mask, float *out, int64_t k, float scale) {
    MAP(out, k, mask ? AT(x) * scale + AT(mask) : AT(x) * scale);
    normalize(out, k, NULL);
}

/* k keys of the mask that llama.cpp would make, for the query whose own key is `own` counting from the first. */
static void make_mask(const float *mask, float *row, int k, int own, int causal, int window, int has_distances) {
    for (int key = 0; key < k; key++) {
        int behind = own - key, is_hidden = (causal && behind < 0) || (window && behind >= window);
        row[key] = is_hidden ? -INFINITY : (mask ? mask[key] : 0) - (float)(has_distances ? behind : 0);
    }
}

void soft_max_ext_f32(const float *x, const float *mask, const float *sinks, float *out, int heads, int tokens, int k,
                      float scale, float max_bias, int causal, int window, int n_past) {
    causal = causal || window;
    for (int head = 0; head < heads; head++) {
        const float slope = alibi_slope(max_bias, head, heads);
        for (int token = 0; token < tokens; token++, x += k, out += k) {
            for (int64_t first = 0; first < k; first += STRETCH) {
                float bias[STRETCH]; /* not made in out, which may be x */
                const int count = k - first < STRETCH ? (int)(k - first) : STRETCH;
                const float *given = mask ? mask + (size_t)token * k + first : NULL;
                make_mask(given, bias, count, n_past + token - (int)first, causal, window, causal && max_bias > 0);
                MAP(out + first, count, AT(x + first) * scale + AT(bias) * slope);
            }
            normalize(out, k, sinks ? sinks + head : NULL);
        }
    }
}
