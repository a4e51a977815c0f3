/* Rotary position embedding. A token's sines and cosines are computed once, for all of its heads. */
#include <math.h>

#include "decoder/lanes.h"

enum { MOST_PAIRS = 64 };

/* The factors of `count` pairs, in the order of their elements: out = x * cosine + partner * sine. */
typedef struct {
    float cosine[2 * MOST_PAIRS], sine[2 * MOST_PAIRS];
    int count;
} rotations;

static void rotate_neighbours(const rotations *by, const float *x, float *out) {
    float partners[2 * MOST_PAIRS];
    for (int i = 0; i < 2 * by->count; i++) partners[i] = x[i ^ 1];
    MAP(out, 2 * by->count, AT(x) * AT(by->cosine) + AT(partners) * AT(by->sine));
}

static void rotate_halves(const rotations *by, const float *x, float *out, int half) {
    MAP(out, by->count, AT(x) * AT(by->cosine) + AT(x + half) * AT(by->sine));
    MAP(out + half, by->count, AT(x + half) * AT(by->cosine) + AT(x) * AT(by->sine + by->count));
}

void rope_f32(const float *x, const int32_t *positions, const float *factors, float *out, int tokens, int heads,
              int k, int dims, int mode, float freq_base, float freq_scale, float attn_factor) {
    const int pairs = dims / 2, neox = mode == PARITY_ROPE_NEOX;
    const float ratio = powf(freq_base, -2.0f / (float)dims);
    for (int token = 0; token < tokens; token++, x += (size_t)heads * k, out += (size_t)heads * k) {
        float theta = (float)positions[token];
        for (int first = 0; first < pairs; first += MOST_PAIRS) {
            rotations by;
            by.count = pairs - first < MOST_PAIRS ? pairs - first : MOST_PAIRS;
            for (int i = 0; i < by.count; i++, theta *= ratio) {
                float angle = freq_scale * (factors ? theta / factors[first + i] : theta);
                int lower = neox ? i : 2 * i, upper = neox ? i + by.count : lower + 1;
                by.cosine[lower] = by.cosine[upper] = cosf(angle) * attn_factor;
                by.sine[upper] = sinf(angle) * attn_factor;
                by.sine[lower] = -by.sine[upper];
            }
            for (size_t head = 0; head < (size_t)heads * k; head += k) {
                if (neox) rotate_halves(&by, x + head + first, out + head + first, pairs);
                else rotate_neighbours(&by, x + head + 2 * first, out + head + 2 * first);
            }
        }
        for (size_t head = 0; head < (size_t)heads * k; head += k)
            memcpy(out + head + dims, x + head + dims, (size_t)(k - dims) * sizeof *x);
    }
}
