/* The scalar matrix products: each float order of parity_kernels.h, written out. */
#include "parity_kernels.h"
#include "ref/decode_grids.h"

/* One output's running sums. Only the K-quants from Q3_K up use the lanes. */
typedef struct { float sum, lanes[8]; } running_sum;

static int integer_dot(const int8_t *w, const int8_t *x, int n) {
    int dot = 0;
    for (int e = 0; e < n; e++) dot += w[e] * x[e];
    return dot;
}

static float min_term(const decoded_block *w, const block_q8_k *x) {
    int dot = 0;
    for (int j = 0; j < 16; j++) dot += w->mins[j] * load_i16(x->bsums[j]);
    return (w->offset * load_f32(x->d)) * (float)dot;
}

static void add_q4_0(running_sum *s, const decoded_block *w, const block_q8_0 *x) {
    s->sum += ((float)integer_dot(w->values, x->codes, 32) * w->d) * load_half(x->d);
}

static void add_q8_0(running_sum *s, const decoded_block *w, const block_q8_0 *x) {
    s->sum += (w->d * load_half(x->d)) * (float)integer_dot(w->values, x->codes, 32);
}

static void add_q4_1(running_sum *s, const decoded_block *w, const block_q8_1 *x) {
    float dot = (float)integer_dot(w->values, x->codes, 32);
    s->sum += (w->d * load_half(x->d)) * dot + w->offset * load_half(x->sum);
}

static void add_iq4_xs(running_sum *s, const decoded_block *w, const block_q8_k *x) {
    float d = w->d * load_f32(x->d);
    for (int e = 0; e < 256; e += 32)
        s->sum += (d * (float)w->scales[e / 16]) * (float)integer_dot(w->values + e, x->codes + e, 32);
}

static float scaled_dot(const decoded_block *w, const block_q8_k *x) {
    int dot = 0;
    for (int e = 0; e < 256; e += 16) dot += w->scales[e / 16] * integer_dot(w->values + e, x->codes + e, 16);
    return (float)dot;
}

static void add_q2_k(running_sum *s, const decoded_block *w, const block_q8_k *x) {
    s->sum += (w->d * load_f32(x->d)) * scaled_dot(w, x) - min_term(w, x);
}

static void add_iq3_s(running_sum *s, const decoded_block *w, const block_q8_k *x) {
    s->sum += (w->d * load_f32(x->d)) * scaled_dot(w, x);
}

static void add_iq1_s(running_sum *s, const decoded_block *w, const block_q8_k *x) {
    s->sum += (w->d * load_f32(x->d)) * (scaled_dot(w, x) * 0.125f);
}

static void add_several_blocks(running_sum *s, const decoded_block *w, const block_q8_0 *x, int blocks) {
    float inner = 0;
    for (int j = 0; j < blocks; j++) inner += load_half(x[j].d) * (float)integer_dot(w->values + 32 * j, x[j].codes, 32);
    s->sum += w->d * inner;
}

static void add_q1_0(running_sum *s, const decoded_block *w, const block_q8_0 *x) { add_several_blocks(s, w, x, 4); }
static void add_q2_0(running_sum *s, const decoded_block *w, const block_q8_0 *x) { add_several_blocks(s, w, x, 2); }

static void add_nvfp4(running_sum *s, const decoded_block *w, const block_q8_0 *x) {
    for (int e = 0; e < 64; e += 16) {
        float dot = (float)integer_dot(w->values + e, x[e / 32].codes + e % 32, 16);
        s->sum += (w->float_scales[e / 16] * load_half(x[e / 32].d)) * dot;
    }
}

static void add_q3_k(running_sum *s, const decoded_block *w, const block_q8_k *x) {
    float d = w->d * load_f32(x->d);
    for (int lane = 0; lane < 8; lane++) {
        int dot = 0;
        for (int j = 0, e = lane; j < 16; j++, e += 16)
            dot += w->scales[j] * (w->values[e] * x->codes[e] + w->values[e + 8] * x->codes[e + 8]);
        s->lanes[lane] += d * (float)dot;
    }
}

static void add_q4_k(running_sum *s, const decoded_block *w, const block_q8_k *x) {
    add_q3_k(s, w, x);
    s->sum -= min_term(w, x);
}

#define add_q5_0 add_q8_0
#define add_iq4_nl add_q8_0
#define add_mxfp4 add_q8_0
#define add_q5_1 add_q4_1
#define add_q5_k add_q4_k
#define add_q6_k add_q3_k
#define add_iq1_m add_iq1_s
#define add_tq1_0 add_iq3_s
#define add_tq2_0 add_iq3_s
#define add_iq2_xxs add_iq3_s
#define add_iq2_xs add_iq3_s
#define add_iq2_s add_iq3_s
#define add_iq3_xxs add_iq3_s

/* A sum that starts at +0 is never -0, so adding unused lanes of +0 changes no bit. */
static float total(const running_sum *s) {
    float sum = s->sum;
    for (int lane = 0; lane < 8; lane++) sum += s->lanes[lane];
    return sum;
}

enum { TOKENS_PER_DECODE = 16 };

#define DEFINE_GEMM(W, X, ELEMENTS)                                                                              \
    void gemm_nt_##W##_##X##_ref(const void *A, const void *B, float *C, int M, int N, int K) {                  \
        const block_##X *x = A;                                                                                  \
        size_t blocks = (size_t)K / ELEMENTS;                                                                    \
        for (size_t first = 0; first < (size_t)M; first += TOKENS_PER_DECODE) {                                  \
            size_t tokens = M - first < TOKENS_PER_DECODE ? M - first : TOKENS_PER_DECODE;                       \
            for (size_t n = 0; n < (size_t)N; n++) {                                                             \
                running_sum sums[TOKENS_PER_DECODE];                                                             \
                memset(sums, 0, tokens * sizeof *sums);                                                          \
                for (size_t b = 0; b < blocks; b++) {                                                            \
                    decoded_block w;                                                                             \
                    decode_##W((const block_##W *)B + n * blocks + b, &w);                                       \
                    for (size_t t = 0; t < tokens; t++)                                                          \
                        add_##W(&sums[t], &w, x + ((first + t) * blocks + b) * BLOCKS_OF(X, ELEMENTS));          \
                }                                                                                                \
                for (size_t t = 0; t < tokens; t++) C[(first + t) * N + n] = FINAL_FACTOR(W) * total(&sums[t]);  \
            }                                                                                                    \
        }                                                                                                        \
    }
FOR_EACH_WEIGHT_TYPE(DEFINE_GEMM)
