/* Hyper-connections: a token has several residual streams, which each layer reads and writes through learned weights. */
#include <math.h>

#include "decoder/lanes.h"

enum { STREAMS = PARITY_HC_STREAMS, PAIRS = STREAMS * STREAMS, GATES_AT_ONCE = 256 };

void hc_pre_f32(const float *x, const float *weights, float *out, int64_t rows, int streams, int64_t k) {
    for (int64_t row = 0; row < rows; row++, weights += streams, out += k) {
        MAP(out, k, every_lane(0));
        for (int stream = 0; stream < streams; stream++, x += k) MAP(out, k, AT(out) + AT(x) * weights[stream]);
    }
}

void hc_pre_gated_f32(const float *x, const float *gate, float *out, int64_t rows, int streams, int64_t k,
                      float scale) {
    for (int64_t row = 0; row < rows; row++, out += k) {
        MAP(out, k, every_lane(0));
        for (int stream = 0; stream < streams; stream++, x += k, gate += k)
            for (int64_t first = 0; first < k; first += GATES_AT_ONCE) {
                const int64_t count = k - first < GATES_AT_ONCE ? k - first : GATES_AT_ONCE;
                float weights[GATES_AT_ONCE];
                sigmoid_f32(gate + first, weights, count);
                MAP(out + first, count, AT(out + first) + AT(x + first) * AT(weights));
            }
        MAP(out, k, AT(out) * scale);
    }
}

void hc_add_f32(const float *x, const float *residual, const float *post, float *out, int64_t rows, int streams,
                int64_t k) {
    for (int64_t row = 0; row < rows; row++, x += k, post += streams)
        for (int stream = 0; stream < streams; stream++, residual += k, out += k)
            MAP(out, k, AT(x) * post[stream] + AT(residual));
}

void hc_post_f32(const float *x, const float *residual, const float *post, const float *comb, float *out, int64_t rows,
                 int streams, int64_t k) {
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t to = 0; to < streams; to++, out += k) {
            MAP(out, k, AT(x) * post[to]);
            for (int64_t from = 0; from < streams; from++)
                MAP(out, k, AT(out) + AT(residual + from * k) * comb[from * streams + to]);
        }
        x += k, residual += streams * k, post += streams, comb += (int64_t)streams * streams;
    }
}

/* Divides STREAMS values, `step` apart, by eps plus their sum. */
static void normalize(float *values, int step, float eps) {
    float sum = eps;
    for (int i = 0; i < STREAMS; i++) sum += values[i * step];
    const float reciprocal = 1 / sum;
    for (int i = 0; i < STREAMS; i++) values[i * step] *= reciprocal;
}

static void soft_max_of_line(float *line) {
    float top = -INFINITY;
    for (int i = 0; i < STREAMS; i++) top = top > line[i] ? top : line[i];
    for (int i = 0; i < STREAMS; i++) line[i] = expf(line[i] - top);
    normalize(line, 1, 0);
}

void hc_comb_f32(const float *x, const float *scale, const float *base, float *out, int64_t rows, float eps,
                 int iterations) {
    const int first = PARITY_HC_MIXES - PAIRS; /* the mixes before it give the weights of hc_pre and hc_post */
    for (int64_t row = 0; row < rows; row++, x += PARITY_HC_MIXES, out += PAIRS) {
        MAP(out, PAIRS, AT(x + first) * scale[2] + AT(base + first));
        for (int line = 0; line < STREAMS; line++) soft_max_of_line(out + line * STREAMS);
        MAP(out, PAIRS, AT(out) + eps);
        for (int iteration = 0; iteration < iterations; iteration++) {
            if (iteration > 0)
                for (int line = 0; line < STREAMS; line++) normalize(out + line * STREAMS, 1, eps);
            for (int column = 0; column < STREAMS; column++) normalize(out + column, STREAMS, eps);
        }
    }
}
