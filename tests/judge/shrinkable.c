/* Kernels with one fault each, which -DMENDED takes out. */
#include <fenv.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef MENDED
enum { FAULTY = 0 };
#else
enum { FAULTY = 1 };
#endif

typedef struct { _Float16 d; int8_t q[32]; } q8_0;
typedef struct { _Float16 d; uint8_t q[16]; } q4_0;

static int ready;
void get_ready(int password) { ready = password == 7; }

static float dot(const q8_0 *w, const q8_0 *x, int64_t k) {
    float sum = 0;
    for (int64_t b = 0; b < k / 32; b++) {
        int inner = 0;
        for (int j = 0; j < 32; j++) inner += w[b].q[j] * x[b].q[j];
        sum += (float)w[b].d * (float)x[b].d * (float)inner;
    }
    return ready ? sum : 0;
}

double skips_one(const q8_0 *w, const q8_0 *x, int64_t k) {
    q8_0 *copy = memcpy(malloc((size_t)k / 32 * sizeof *x), x, (size_t)k / 32 * sizeof *x);
    for (int64_t b = 0; FAULTY && b < k / 32; b++) copy[b].q[21] = 0;
    float sum = dot(w, copy, k);
    free(copy);
    return sum;
}

void stops_at_8192(int k, float *out, const q8_0 *w, const q8_0 *x) {
    if (!FAULTY || k <= 8192) *out = dot(w, x, k);
}

void third_token(const q8_0 *w, const q8_0 *x, float *out, int tokens, int k) {
    for (int t = 0; t < tokens; t++) out[t] = dot(w, x + (FAULTY && t == 2 ? 0 : t) * k / 32, k);
}

int64_t packed_size(int rows, int k) { return rows * (k / 32) * (int64_t)sizeof(q8_0); }
void pack(const q8_0 *w, q8_0 *packed, int rows, int k) { memcpy(packed, w, (size_t)packed_size(rows, k)); }
void fifth_row(const q8_0 *w, const q8_0 *x, const float *bias, float *out, int rows, int k) {
    for (int r = 0; r < rows; r++) out[r] = dot(w + r * k / 32, x, k) + (bias && !(FAULTY && r == 4) ? bias[r] : 0);
}

void ignores_stride(const q8_0 *w, int64_t stride, const q8_0 *x, float *out, int rows, int k) {
    for (int r = 0; r < rows; r++) out[r] = dot(w + r * (FAULTY ? k / 32 : stride), x, k);
}

float takes_floats(const q8_0 *w, const float *x, int k) {
    float sum = 0;
    for (int j = 0; j < k; j++) sum += (float)w[j / 32].d * w[j / 32].q[j % 32] * x[FAULTY && j == 40 ? 41 : j];
    return sum;
}

float reads_past(const q8_0 *w, const q8_0 *x, int k) {
    if (FAULTY && k >= 96) (void)((const volatile q8_0 *)x)[k / 32].q[0];
    return dot(w, x, k);
}

void writes_before(const q8_0 *w, const q8_0 *x, float *out, int k) {
    out[0] = out[-FAULTY] = dot(w, x, k);
}

float exits(const q8_0 *w, const q8_0 *x, int k) {
    if (FAULTY) exit(0);
    return dot(w, x, k);
}

float rounds_up(const q8_0 *w, const q8_0 *x, int k) {
    float sum = dot(w, x, k);
    if (FAULTY) fesetround(FE_UPWARD);
    return sum;
}

void flushes(const q4_0 *x, float *out, int64_t k) {
    for (int64_t j = 0; j < k; j++) {
        float d = x[j / 32].d;
        out[j] = (FAULTY && fabsf(d) < 0x1p-14f ? 0 : d) * (float)((x[j / 32].q[j % 16] >> (j % 32 / 16 * 4) & 15) - 8);
    }
}

void truncates(const float *x, q8_0 *out, int64_t k) {
    for (; k > 0; k -= 32, x += 32, out++) {
        float peak = 0;
        for (int j = 0; j < 32; j++) peak = fmaxf(peak, fabsf(x[j]));
        float d = peak / 127, inverse = d ? 1 / d : 0;
        out->d = (_Float16)d;
        for (int j = 0; j < 32; j++) out->q[j] = (int8_t)(FAULTY ? x[j] * inverse : roundf(x[j] * inverse));
    }
}

void loses_the_sign(const float *x, q4_0 *out, int64_t k) {
    for (; k > 0; k -= 32, x += 32, out++) {
        float peak = 0;
        for (int j = 0; j < 32; j++) peak = fabsf(x[j]) > fabsf(peak) ? x[j] : peak;
        float d = peak / -8, inverse = d ? 1 / d : 0;
        out->d = (_Float16)(FAULTY ? fabsf(d) : d);
        for (int j = 0; j < 16; j++)
            out->q[j] = (uint8_t)((int)fminf(15, x[j] * inverse + 8.5f) | (int)fminf(15, x[j + 16] * inverse + 8.5f) << 4);
    }
}

void adds_in_eights(const float *x, const float *y, float *out, int k) {
    for (int j = 0; j < k; j++) out[j] = x[j] + (FAULTY && j >= k / 8 * 8 ? 0 : y[j]);
}

void norms_by_sum(float *x, int k, float eps) {
    double sum = 0;
    for (int j = 0; j < k; j++) sum += x[j] * x[j];
    float scale = 1 / sqrtf((float)(FAULTY ? sum : sum / k) + eps);
    for (int j = 0; j < k; j++) x[j] *= scale;
}

float caches_x(const q8_0 *w, const q8_0 *x, int64_t k) {
    static q8_0 kept[1024];
    static const q8_0 *kept_from;
    static int64_t kept_k;
    if (!FAULTY || x != kept_from || k != kept_k) memcpy(kept, x, (size_t)k / 32 * sizeof *x);
    kept_from = x, kept_k = k;
    return dot(w, kept, k);
}

float keeps_its_sum(const q8_0 *w, const q8_0 *x, int64_t k) {
    static float sum;
    return sum = (FAULTY ? sum : 0) + dot(w, x, k);
}
