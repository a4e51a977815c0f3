/* For each kernel: its random arguments, its call, and what rounding may do to it. The largest sizes are over twice
   every threshold in the kernel. */
#include "fuzzer.h"

#include <dlfcn.h>
#include <float.h>
#include <stdio.h>

#define SIZES(...) (int64_t *const[]){__VA_ARGS__}
#define UP_TO(...) (const int64_t[]){__VA_ARGS__}
#define DESCRIBE(t, ...) snprintf(t->text, sizeof t->text, __VA_ARGS__)
#define FUNCTION(name, result, ...) ((result (*)(__VA_ARGS__))dlsym(library, name))

typedef int64_t i64;
typedef const void *in;

static float *floats(i64 count, int low_exponent, int high_exponent) {
    float *values = guarded(count * sizeof(float), sizeof(float));
    draw_floats(values, count, low_exponent, high_exponent);
    return values;
}

static void fill_legacy(void *block, size_t bytes) {
    draw_codes(block, bytes);
    *(half *)block = draw_half();
}

/* Quantizers never give an activation of -128, and kernels may rely on that. */
static void draw_levels(int8_t *levels, int count) {
    draw_codes(levels, count);
    for (int j = 0; j < count; j++) levels[j] = MAX(levels[j], -127);
}

static void fill_activations(void *block, size_t bytes) {
    block_q8_0 *x = block;
    draw_levels(x->qs, bytes - sizeof x->d);
    x->d = draw_half() & 0x7fff;
}

static void fill_q4_k(void *block, size_t bytes) {
    fill_legacy(block, bytes);
    ((block_q4_k *)block)->dmin = draw_half();
}

static void fill_q6_k(void *block, size_t bytes) {
    draw_codes(block, bytes);
    ((block_q6_k *)block)->d = draw_half();
}

static void fill_q8_k(void *block, size_t bytes) {
    block_q8_k *x = memset(block, 0, bytes);
    x->d = half_to_float(draw_half()) / 3;
    draw_levels(x->qs, QK_K);
    for (int j = 0; j < QK_K; j++) x->bsums[j / 16] += x->qs[j];
}

/* The stride is in blocks. */
static void *matrix(i64 rows, i64 blocks, i64 stride, size_t bytes, void (*fill)(void *, size_t)) {
    char *data = guarded(((rows - 1) * stride + blocks) * bytes, bytes % 4 ? 2 : 4);
    for (i64 r = 0; r < rows; r++)
        for (i64 b = 0; b < blocks; b++) fill(data + (r * stride + b) * bytes, bytes);
    return data;
}

static i64 gap(void) { return one_in(2) ? 0 : between(1, 5); }

static void draw_gemm(trial *t, size_t w_bytes, bool strided) {
    t->k = t->blocks * QK;
    t->w_stride = t->blocks + strided * gap();
    t->x_stride = t->blocks + strided * gap();
    t->out_stride = t->rows + strided * gap();
    t->parts = one_in(2) ? 1 : between(2, one_in(4) ? 16 : 4);
    t->backwards = one_in(2);
    t->w = matrix(t->rows, t->blocks, t->w_stride, w_bytes, fill_legacy);
    t->x = matrix(t->tokens, t->blocks, t->x_stride, sizeof(block_q8_0), fill_activations);
    t->out_bytes = ((t->tokens - 1) * t->out_stride + t->rows) * sizeof(float);
    DESCRIBE(t, "tokens=%ld rows=%ld k=%ld parts=%ld%s%s", t->tokens, t->rows, t->k, t->parts, t->y ? " bias" : "",
             t->w_stride + t->x_stride + t->out_stride > 2 * t->blocks + t->rows ? " gaps" : "");
}

static i64 part(const trial *t, i64 turn) { return t->backwards ? t->parts - 1 - turn : turn; }

/* A float sum in any order, of terms as large as their scales allow. */
static double gemm_slack(const trial *t, size_t at, size_t w_bytes, int largest_level) {
    i64 token = at / t->out_stride, row = at % t->out_stride;
    double size = t->y ? fabs(t->y[row]) : 0;
    for (i64 b = 0; b < t->blocks; b++) {
        double dw = half_to_float(*(half *)((char *)t->w + (row * t->w_stride + b) * w_bytes));
        size += fabs(dw) * half_to_float(((block_q8_0 *)t->x)[token * t->x_stride + b].d) * QK * 127 * largest_level;
    }
    return (t->blocks + 2) * FLT_EPSILON * size;
}

static void draw_gemm_q8_0(trial *t) {
    draw_sizes(3, SIZES(&t->tokens, &t->rows, &t->blocks), UP_TO(110, 420, 270), 2e5);
    t->y = one_in(2) ? floats(t->rows, -30, 30) : NULL;
    draw_gemm(t, sizeof(block_q8_0), true);
}

static void call_gemm_q8_0(const trial *t, void *library, void *out) {
    void *scratch = guarded(FUNCTION("gemm_q8_0_scratch", i64, i64)(t->parts), 64);
    for (i64 turn = 0; turn < t->parts; turn++)
        FUNCTION("gemm_q8_0", void, in, in, in, void *, i64, i64, i64, i64, i64, i64, i64, i64, void *)(
            t->w, t->x, t->y, out, t->tokens, t->rows, t->k, t->w_stride * sizeof(block_q8_0),
            t->x_stride * sizeof(block_q8_0), t->out_stride, part(t, turn), t->parts, scratch);
}

static double slack_gemm_q8_0(const trial *t, size_t at, double original) {
    return gemm_slack(t, at, sizeof(block_q8_0), 128);
}

static void draw_packed(trial *t) {
    draw_sizes(3, SIZES(&t->tokens, &t->rows, &t->blocks), UP_TO(80, 420, 70), 1e5);
    draw_gemm(t, sizeof(block_q4_0), false);
}

static void call_packed(const trial *t, void *library, void *out) {
    void *packed = guarded(FUNCTION("gemm_packed_q4_0_size", i64, i64, i64)(t->rows, t->k), 64);
    FUNCTION("gemm_packed_q4_0_pack", void, in, void *, i64, i64)(t->w, packed, t->rows, t->k);
    for (i64 turn = 0; turn < t->parts; turn++)
        FUNCTION("gemm_packed_q4_0", void, in, in, void *, i64, i64, i64, i64, i64)(
            packed, t->x, out, t->tokens, t->rows, t->k, part(t, turn), t->parts);
}

static double slack_packed(const trial *t, size_t at, double original) {
    return gemm_slack(t, at, sizeof(block_q4_0), 8);
}

static void draw_gemv(trial *t) {
    draw_sizes(2, SIZES(&t->rows, &t->blocks), UP_TO(80, 70), 2e3);
    t->k = t->blocks * QK_K;
    t->w_stride = t->blocks + gap();
    t->row_begin = one_in(2) ? 0 : between(0, t->rows);
    t->row_end = one_in(2) ? t->rows : between(t->row_begin, t->rows);
    t->w = matrix(t->rows, t->blocks, t->w_stride, sizeof(block_q4_k), fill_q4_k);
    t->x = matrix(1, t->blocks, t->blocks, sizeof(block_q8_k), fill_q8_k);
    t->out_bytes = t->rows * sizeof(float);
    DESCRIBE(t, "rows=%ld..%ld of %ld k=%ld%s", t->row_begin, t->row_end, t->rows, t->k,
             t->w_stride > t->blocks ? " gaps" : "");
}

static void call_gemv(const trial *t, void *library, void *out) {
    FUNCTION("gemv_q4_k", void, in, in, void *, i64, i64, i64, i64)(
        t->w, t->x, out, t->k, t->w_stride, t->row_begin, t->row_end);
}

static double slack_gemv(const trial *t, size_t at, double original) {
    const block_q4_k *w = (block_q4_k *)t->w + at * t->w_stride;
    double size = 0;
    for (i64 b = 0; b < t->blocks; b++)
        size += (15 * fabs(half_to_float(w[b].d)) + fabs(half_to_float(w[b].dmin))) * fabs(((block_q8_k *)t->x)[b].d);
    return (t->blocks + 8) * FLT_EPSILON * size * QK_K * 127 * 63;
}

static void draw_dequantize(trial *t) {
    draw_sizes(1, SIZES(&t->blocks), UP_TO(140), 140);
    t->k = t->blocks * QK_K;
    t->x = matrix(1, t->blocks, t->blocks, sizeof(block_q6_k), fill_q6_k);
    t->out_bytes = t->k * sizeof(float);
    DESCRIBE(t, "k=%ld", t->k);
}

static void call_dequantize(const trial *t, void *library, void *out) {
    FUNCTION("dequantize_q6_k", void, in, void *, i64)(t->x, out, t->k);
}

static double no_slack(const trial *t, size_t at, double original) { return 0; }

static void draw_quantize(trial *t) {
    draw_sizes(1, SIZES(&t->blocks), UP_TO(600), 600);
    t->k = t->blocks * QK;
    t->x = floats(t->k, -60, 20);
    t->out_bytes = t->blocks * sizeof(block_q8_0);
    DESCRIBE(t, "k=%ld", t->k);
}

static void call_quantize(const trial *t, void *library, void *out) {
    FUNCTION("quantize_q8_0", void, in, void *, i64)(t->x, out, t->k);
}

/* A level may go either way at a tie. */
static double slack_quantize(const trial *t, size_t at, double original) {
    const float *x = (float *)t->x + at / sizeof(block_q8_0) * QK;
    int j = (int)(at % sizeof(block_q8_0)) - (int)sizeof(half);
    double top = 0;
    for (int i = 0; i < QK; i++) top = fmax(top, fabs(x[i]));
    return j >= 0 && fabs(fmod(fabs(x[j]) * 127 / top, 1) - 0.5) < 256 * FLT_EPSILON;
}

static void draw_rows(trial *t, i64 rows, i64 k) {
    draw_sizes(2, SIZES(&t->rows, &t->k), UP_TO(rows, k), 6e4);
    t->x = floats(t->rows * t->k, -140, 100);
    t->out_bytes = t->rows * t->k * sizeof(float);
}

static void draw_soft_max(trial *t) {
    draw_rows(t, 20, 20000);
    t->scale = one_in(2) ? 1 : 1 / sqrtf(between(1, 256));
    t->y = one_in(2) ? floats(t->rows * t->k, -10, 10) : NULL;
    for (i64 r = 0; t->y && r < t->rows; r++) { /* a window, a causal mask or holes; never a wholly masked row */
        i64 last = one_in(3) ? t->k - 1 : between(0, t->k - 1), first = one_in(2) ? 0 : between(0, last);
        bool holes = one_in(4);
        for (i64 j = 0; j < t->k; j++)
            if (j < first || j > last || (holes && j != last && one_in(2))) t->y[r * t->k + j] = -INFINITY;
    }
    DESCRIBE(t, "rows=%ld k=%ld scale=%g%s", t->rows, t->k, t->scale, t->y ? " mask" : "");
}

static void call_soft_max(const trial *t, void *library, void *out) {
    FUNCTION("soft_max", void, in, in, void *, i64, i64, float)(t->x, t->y, out, t->rows, t->k, t->scale);
}

/* A float sum in any order, and the rounding of an exponent of up to 104. */
static double slack_soft_max(const trial *t, size_t at, double original) {
    return (t->k + 128) * FLT_EPSILON * original + FLT_MIN;
}

static void draw_rms_norm(trial *t) {
    draw_rows(t, 40, 9000);
    t->eps = one_in(2) ? 1e-5f : 1e-6f;
    t->y = one_in(2) ? floats(t->k, -20, 20) : NULL;
    DESCRIBE(t, "rows=%ld k=%ld%s", t->rows, t->k, t->y ? " weight" : "");
}

static void call_rms_norm(const trial *t, void *library, void *out) {
    FUNCTION("rms_norm", void, in, in, void *, i64, i64, float)(t->x, t->y, out, t->rows, t->k, t->eps);
}

static double slack_rms_norm(const trial *t, size_t at, double original) {
    return (t->k + 8) * FLT_EPSILON * fabs(original) + FLT_MIN;
}

static void draw_swiglu(trial *t) {
    draw_rows(t, 20, 15000);
    t->y = floats(t->rows * t->k, -20, 20);
    DESCRIBE(t, "rows=%ld k=%ld", t->rows, t->k);
}

static void call_swiglu(const trial *t, void *library, void *out) {
    FUNCTION("swiglu", void, in, in, void *, i64, i64)(t->x, t->y, out, t->rows, t->k);
}

static double slack_swiglu(const trial *t, size_t at, double original) {
    return 8 * FLT_EPSILON * fabs(original) + FLT_MIN;
}

static void draw_rope(trial *t) {
    static const float BASES[] = {1e4f, 1e5f, 5e5f, 1e6f};
    i64 pairs;
    draw_sizes(3, SIZES(&t->tokens, &t->heads, &pairs), UP_TO(20, 70, 260), 3e4);
    t->k = 2 * pairs;
    t->dims = one_in(2) ? t->k : 2 * between(1, pairs);
    t->mode = 2 * one_in(2);
    t->freq_base = BASES[between(0, 3)];
    t->freq_scale = one_in(2) ? 1 : 1.0f / between(2, 8);
    t->attn_factor = one_in(2) ? 1 : between(50, 150) / 100.0f;
    t->x = floats(t->tokens * t->heads * t->k, -140, 100);
    t->y = one_in(2) ? guarded(t->dims / 2 * sizeof(float), sizeof(float)) : NULL;
    for (i64 i = 0; t->y && i < t->dims / 2; i++) t->y[i] = between(100, 800) / 100.0f;
    t->indices = guarded(t->tokens * sizeof(int32_t), sizeof(int32_t));
    for (i64 i = 0; i < t->tokens; i++) t->indices[i] = between(0, 1 << between(0, 17));
    t->out_bytes = t->tokens * t->heads * t->k * sizeof(float);
    DESCRIBE(t, "tokens=%ld heads=%ld k=%ld dims=%ld mode=%ld%s", t->tokens, t->heads, t->k, t->dims, t->mode,
             t->y ? " factors" : "");
}

static void call_rope(const trial *t, void *library, void *out) {
    FUNCTION("rope", void, in, in, in, void *, i64, i64, i64, i64, i64, float, float, float)(
        t->x, t->indices, t->y, out, t->tokens, t->heads, t->k, t->dims, t->mode, t->freq_base, t->freq_scale,
        t->attn_factor);
}

/* The angle is rounded once for each pair before it. */
static double slack_rope(const trial *t, size_t at, double original) {
    i64 j = at % t->k, pairs = t->dims / 2;
    if (j >= t->dims) return 0;
    const float *x = (float *)t->x + at - j;
    i64 pair = t->mode ? j % pairs : j / 2, other = t->mode ? (j + pairs) % t->dims : j ^ 1;
    double angle = t->indices[at / t->k / t->heads] * pow(t->freq_base, -(double)pair / pairs);
    return (4 + angle * (pair + 4)) * FLT_EPSILON * t->attn_factor * hypot(x[j], x[other]) + FLT_MIN;
}

static void draw_get_rows(trial *t) {
    i64 table_rows = between(1, one_in(2) ? 8 : 100);
    draw_sizes(2, SIZES(&t->rows, &t->blocks), UP_TO(140, 140), 2e3);
    t->k = t->blocks * QK;
    t->x = matrix(table_rows, t->blocks, t->blocks, sizeof(block_q5_0), fill_legacy);
    t->indices = guarded(t->rows * sizeof(int32_t), sizeof(int32_t));
    for (i64 r = 0; r < t->rows; r++) t->indices[r] = between(0, table_rows - 1);
    t->out_bytes = t->rows * t->k * sizeof(float);
    DESCRIBE(t, "rows=%ld of %ld k=%ld", t->rows, table_rows, t->k);
}

static void call_get_rows(const trial *t, void *library, void *out) {
    FUNCTION("get_rows_q5_0", void, in, in, void *, i64, i64)(t->x, t->indices, out, t->rows, t->k);
}

const op *find_op(const char *name) {
    static const op OPS[] = {
        {"gemm_q8_0", draw_gemm_q8_0, call_gemm_q8_0, slack_gemm_q8_0},
        {"gemm_packed_q4_0", draw_packed, call_packed, slack_packed},
        {"gemv_q4_k", draw_gemv, call_gemv, slack_gemv},
        {"dequantize_q6_k", draw_dequantize, call_dequantize, no_slack},
        {"quantize_q8_0", draw_quantize, call_quantize, slack_quantize, .byte_output = true},
        {"soft_max", draw_soft_max, call_soft_max, slack_soft_max},
        {"rms_norm", draw_rms_norm, call_rms_norm, slack_rms_norm},
        {"swiglu", draw_swiglu, call_swiglu, slack_swiglu},
        {"rope", draw_rope, call_rope, slack_rope},
        {"get_rows_q5_0", draw_get_rows, call_get_rows, no_slack},
    };
    for (size_t i = 0; i < sizeof OPS / sizeof *OPS; i++)
        if (!strcmp(OPS[i].name, name)) return OPS + i;
    return NULL;
}
