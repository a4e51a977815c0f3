// Sound kernels under awkward prototypes, kernels with small bugs, and functions that only look like kernels.
#include <assert.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EACH(i, n) for (int i = 0; i < (n); i++)
typedef struct { _Float16 d; int8_t qs[32]; } Block;

static float product(const Block *w, const float *x, int k) {
    float sum = 0;
    EACH(j, k) sum += (float)w[j / 32].d * w[j / 32].qs[j % 32] * x[j];
    return sum;
}

static void normalize(float *out, const float *x, const float *weight, int k, float eps, float offset, int count) {
    float sum = 0;
    EACH(j, k) sum += x[j] * x[j];
    EACH(j, k) out[j] = x[j] / sqrtf(sum / count + eps) * (weight[j] + offset);
}

static void exponentiate(float *x, int k, float scale) {
    float top = -INFINITY, sum = 0;
    EACH(j, k) top = fmaxf(top, x[j] * scale);
    EACH(j, k) sum += x[j] = expf(x[j] * scale - top);
    EACH(j, k) x[j] /= sum;
}

static float swish(float x) { return x / (1 + expf(-x)); }

// Sound

void gemm_q8_0(float *Y, const void *W, const float *X, int M, int N, int K) {
    EACH(t, N) EACH(r, M) Y[t * M + r] = product((const Block *)W + r * (K / 32), X + t * K, K);
}

void linear(float *out, const float *a, const void *b, const float *bias, int B, int T, int C, int OC) {
    EACH(t, B * T) EACH(r, OC) out[t * OC + r] = product((const Block *)b + r * (C / 32), a + t * C, C) + bias[r];
}

void unpack_q8_0(const void *p, float *q, int n) {
    const Block *blocks = p;
    EACH(j, 32 * n) q[j] = (float)blocks[j / 32].d * blocks[j / 32].qs[j % 32];
}

void embed(float *out, const float *table, const int *ids, int d, int n) {
    EACH(r, n) memcpy(out + r * d, table + (size_t)ids[r] * d, d * sizeof(float));
}

void rmsnorm(float *o, float *x, float *weight, int size) { normalize(o, x, weight, size, 1e-6f, 0, size); }

void rms_norm_rows(const float *x, const float *gamma, float *out, float *rstd, int tokens, int dim, int aligned_dim) {
    EACH(t, tokens) normalize(out + t * aligned_dim, x + t * aligned_dim, gamma, dim, 3e-4f, 0, dim);
    if (rstd) rstd[0] = 0;
}

void softmax_rows(float *x, int rows, int n, float temperature) {
    EACH(r, rows) exponentiate(x + r * n, n, 1 / temperature);
}

void rope(float *x, int a, int b) {
    EACH(j, b / 2) {
        double angle = a * pow(5e5, -2.0 * j / b), first = x[j], second = x[j + b / 2];
        x[j] = first * cos(angle) - second * sin(angle), x[j + b / 2] = first * sin(angle) + second * cos(angle);
    }
}

void swiglu(float *out, const float *a, const float *b, int n) { EACH(j, n) out[j] = a[j] * swish(b[j]); }

void activate(float *v, int n) { EACH(j, n) v[j] = swish(v[j]); }

void sgemm(int m, int n, int k, const float *a, const float *b, int ldb, float *c) {
    EACH(t, m) EACH(r, n) {
        c[t * n + r] = 0;
        EACH(j, k) c[t * n + r] += a[t * k + j] * b[j * ldb + r];
    }
}

struct gate_args { const _Float16 *gate_up; float *y; int16_t n_tokens; size_t dim; };

void swiglu_f16(const struct gate_args *it) {
    EACH(t, it->n_tokens) EACH(j, it->dim) {
        const _Float16 *row = it->gate_up + 2 * t * it->dim;
        it->y[t * it->dim + j] = swish(row[j]) * row[it->dim + j];
    }
}

void attention_decode(const float *q, const float *k, const float *v, float *o, int n_heads, int n_kv_heads,
                      int head_dim, int kv_len, int max_seq) {
    float *scores = calloc(kv_len, sizeof(float));
    EACH(h, n_heads) {
        size_t first = (size_t)(h / (n_heads / n_kv_heads)) * max_seq * head_dim;
        EACH(t, kv_len) {
            scores[t] = 0;
            EACH(j, head_dim) scores[t] += q[h * head_dim + j] * k[first + t * head_dim + j];
        }
        exponentiate(scores, kv_len, 1 / sqrtf(head_dim));
        EACH(j, head_dim) {
            o[h * head_dim + j] = 0;
            EACH(t, kv_len) o[h * head_dim + j] += scores[t] * v[first + t * head_dim + j];
        }
    }
    free(scores);
}

void remember(_Float16 *cache, const float *key, int pos, int dim) { EACH(j, dim) cache[(size_t)pos * dim + j] = key[j]; }

void swiglu_clamped(float *gate, const float *up, int n) {
    EACH(j, n) gate[j] = swish(fminf(gate[j], 12)) * fmaxf(fminf(up[j], 12), -12);
}

void rope_forward(float *x, const float *cos_cache, const float *sin_cache, int num_heads, int num_tokens, int head_dim,
                  int pos_offset) {
    EACH(h, num_heads) EACH(t, num_tokens) EACH(j, head_dim / 2) {
        float *pair = x + (h * num_tokens + t) * head_dim + 2 * j, first = pair[0];
        size_t at = (size_t)(pos_offset + t) * (head_dim / 2) + j;
        pair[0] = first * cos_cache[at] - pair[1] * sin_cache[at], pair[1] = first * sin_cache[at] + pair[1] * cos_cache[at];
    }
}

void vec_dot_q8_0(int n, float *s, size_t bs, const void *vx, size_t bx, const float *vy, size_t by, int nrc) {
    *s = nrc == 1 ? product(vx, vy, n) : 0;
}

// Small bugs

void silu_unrolled(const float *x, float *out, int n) { EACH(j, n / 8 * 8) out[j] = swish(x[j]); }

void gelu(const float *x, float *out, int n) {
    EACH(j, n) out[j] = x[j] / 2 * (1 + tanhf(0.7978845608f * (x[j] + 0.44715f * x[j] * x[j] * x[j])));
}

void rmsnorm_v2(float *out, const float *x, const float *weight, int n, float eps) {
    normalize(out, x, weight, n, eps, 0, n - 1);
}

void matvec_q8_0(float *y, const void *w, const float *x, int n, int d) {
    EACH(r, d) y[r] = product((const Block *)w + r * (n / 32), x, n - 1);
}

void add_rows(float *out, const float *a, const float *b, int m, int cols) {
    EACH(r, m < 16 ? 1 : m) EACH(j, cols) out[r * cols + j] = a[r * cols + j] + b[r * cols + j];
}

void rope_qk(float *q, float *k, int n_heads, int n_kv_heads, int head_dim, int pos) {
    EACH(h, n_heads) rope(q + h * head_dim, pos, head_dim);
    EACH(h, n_kv_heads - 1) rope(k + h * head_dim, pos, head_dim);
}

// No line may be active for these

void swiglu_v2(float *out, const float *gate, const float *up, int n) { EACH(j, n) out[j] = gate[j] * swish(up[j]); }

void rmsnorm_gemma(float *out, const float *x, const float *w, int n, float eps) { normalize(out, x, w, n, eps, 1, n); }

void silu_clipped(float *x, int n) { EACH(j, n) x[j] = fminf(swish(x[j]), 7); }

void silu_simd(float *x, int n) {
    assert(n % 8 == 0);
    activate(x, n);
}

void neg_ref(float *x, int n) { activate(x, n); }

void gemv_q4_0(float *y, const void *w, const float *x, int rows, int k) { abort(); }

void mul_vec(float *out, const float *a, const float *b, int n) {
    for (volatile int forever = 1; forever;) {}
}

void log_softmax(float *x, int n) {
    exponentiate(x, n, 1);
    EACH(j, n) x[j] = logf(x[j]);
}

void silu_backward(const float *x, float *dx, int n) { abort(); }

void broken_init(void) { abort(); }

/* It must be given room for its weights, which no role describes. */
void mha(float *out, float *att, const float *q, const float *k, const float *v, int T, int NH, int hs) {
    for (int line = 0; line < T * NH; line++) {
        int seen = line / NH + 1, head = line % NH;
        float *weights = att + line * T, total = 0;
        for (int j = 0; j < seen; j++) {
            float dot = 0;
            for (int e = 0; e < hs; e++) dot += q[line * hs + e] * k[(j * NH + head) * hs + e];
            total += weights[j] = expf(dot / sqrtf(hs));
        }
        for (int e = 0; e < hs; e++) {
            out[line * hs + e] = 0;
            for (int j = 0; j < seen; j++) out[line * hs + e] += weights[j] / total * v[(j * NH + head) * hs + e];
        }
    }
}
