/* The kernels of a small inference engine, for docs/tutorial.md. Several have a mistake of a kind that real engines
 * have shipped. They are not marked: finding them is parity's job. */
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef struct { uint16_t d; uint8_t qs[16]; } block_q4_0;
typedef struct { uint16_t d, m; uint8_t qs[16]; } block_q4_1;
typedef struct { uint16_t d; uint8_t qh[4], qs[16]; } block_q5_0;
typedef struct { uint16_t d; int8_t qs[32]; } block_q8_0;
typedef struct { uint16_t d, s; int8_t qs[32]; } block_q8_1;
typedef struct { uint16_t d, dmin; uint8_t scales[12], qs[128]; } block_q4_k;
typedef struct { float d; int8_t qs[256]; int16_t bsums[16]; } block_q8_k;

static float halves[1 << 16];

void tiny_init(void) {
    for (int bits = 0; bits < 1 << 16; bits++) {
        int exponent = bits >> 10 & 31, fraction = bits & 1023;
        float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
        if (exponent == 31) size = fraction ? NAN : INFINITY;
        halves[bits] = bits >> 15 ? -size : size;
    }
}

const char *tiny_version(void) { return "0.1"; }

/* ---- One block at a time ---- */

static int nibble(const uint8_t *qs, int i) { return qs[i % 16] >> i / 16 * 4 & 15; }

static int codes_q4_0(const block_q4_0 *w, const block_q8_0 *x) {
    int sum = 0;
    for (int i = 0; i < 32; i++) sum += (nibble(w->qs, i) - 8) * x->qs[i];
    return sum;
}

static float term_q8_0(const block_q8_0 *w, const block_q8_0 *x) {
    int sum = 0;
    for (int i = 0; i < 32; i++) sum += w->qs[i] * x->qs[i];
    return halves[w->d] * halves[x->d] * sum;
}

static float term_q4_1(const block_q4_1 *w, const block_q8_1 *x) {
    int sum = 0;
    for (int i = 0; i < 32; i++) sum += nibble(w->qs, i) * x->qs[i];
    return halves[w->d] * halves[x->d] * sum + halves[w->m] * halves[x->s];
}

/* Q4_K's 6-bit scale (which = 0) or min (which = 1) for a group of 32 weights. */
static int six_bits(const uint8_t *packed, int group, int which) {
    int early = packed[4 * which + group % 4];
    return group < 4 ? early & 63 : (packed[4 + group] >> 4 * which & 15) | early >> 6 << 4;
}

/* ---- Conversions ---- */

void dequantize_q4_0(const block_q4_0 *src, float *dst, int64_t n) {
    for (int64_t i = 0; i < n; i++) dst[i] = halves[src[i / 32].d] * (nibble(src[i / 32].qs, i % 32) - 8);
}

void dequantize_q4k(const block_q4_k *src, float *dst, int64_t n) {
    for (; n > 0; n -= 256, src++)
        for (int group = 0; group < 8; group++) {
            float scale = halves[src->d] * six_bits(src->scales, group, 0);
            float min = halves[src->dmin] * six_bits(src->scales, group, 1);
            for (int i = 0; i < 32; i++) *dst++ = scale * (src->qs[group / 2 * 32 + i] >> group % 2 * 4 & 15) - min;
        }
}

void unpack_q5_0(float *dst, const block_q5_0 *src, int n_blocks) {
    for (; n_blocks > 0; n_blocks--, src++)
        for (int i = 0; i < 32; i++) {
            int bit = i < 16 ? i : i - 4;
            *dst++ = halves[src->d] * (nibble(src->qs, i) + 16 * (src->qh[bit / 8] >> bit % 8 & 1) - 16);
        }
}

void quantize_q8k(const float *src, block_q8_k *dst, int n) {
    for (; n > 0; n -= 256, src += 256, dst++) {
        float peak = 0;
        for (int i = 0; i < 256; i++) peak = fabsf(src[i]) > fabsf(peak) ? src[i] : peak;
        memset(dst, 0, sizeof *dst);
        if (peak == 0) continue;
        float factor = -127 / peak;
        dst->d = 1 / factor;
        for (int i = 0; i < 256; i++) dst->bsums[i / 16] += dst->qs[i] = (int8_t)lroundf(factor * src[i]);
    }
}

/* ---- Dot products ---- */

float dot_q8_0(const block_q8_0 *w, const block_q8_0 *x, int n) {
    float sum = 0;
    for (int b = 0; b < n / 32; b++) sum += term_q8_0(w + b, x + b);
    return sum;
}

float dot_q8_0_unrolled(const block_q8_0 *w, const block_q8_0 *x, int n) {
    float sums[2] = {0, 0};
    for (int b = 0; b < n / 32; b++) sums[b % 2] += term_q8_0(w + b, x + b);
    return sums[0] + sums[1];
}

void dot_q4_0(int n, float *result, const block_q4_0 *w, const block_q8_0 *x) {
    *result = 0;
    for (int b = 0; b < n / 32; b++) {
        int sum = 0;
        for (int i = 0; i < 32; i++) sum += ((w[b].qs[i / 2] >> i % 2 * 4 & 15) - 8) * x[b].qs[i];
        *result += sum * halves[w[b].d] * halves[x[b].d];
    }
}

float dot_q4_1(const block_q4_1 *w, const block_q8_1 *x, int n_blocks) {
    float sum = 0;
    for (int b = 0; b + 1 < n_blocks; b += 2) {
        sum += term_q4_1(w + b, x + b);
        sum += term_q4_1(w + b + 1, x + b + 1);
    }
    return sum;
}

/* ---- Matrix products ---- */

void gemv_q4_0(float *out, const block_q4_0 *w, const block_q8_0 *x, int rows, int cols) {
    for (int row = 0; row < rows; row++) {
        out[row] = 0;
        for (int b = 0; b < cols / 32; b++, w++) out[row] = fmaf(codes_q4_0(w, x + b) * halves[w->d], halves[x[b].d], out[row]);
    }
}

void gemv_q4_0_f32(float *out, const block_q4_0 *w, const float *x, int rows, int cols) {
    for (int row = 0; row < rows; row++) {
        out[row] = 0;
        for (int b = 0; b < cols / 32; b++) {
            float weights[32];
            dequantize_q4_0(w++, weights, 32);
            for (int i = 0; i < 32; i++) out[row] += weights[i] * x[32 * b + i];
        }
    }
}

/* c[n, m] = b[n, k] x a[m, k]^T, for thread `ith` of `nth`. a holds the weights. */
void matmul_q4_0(const void *a, const void *b, float *c, int m, int n, int k, int ith, int nth) {
    for (int row = m * ith / nth; row < m * (ith + 1) / nth; row++)
        for (int token = 0; token < n; token++) {
            const block_q4_0 *w = (const block_q4_0 *)a + row * (k / 32);
            const block_q8_0 *x = (const block_q8_0 *)b + token * (k / 32);
            float sum = 0;
            for (int i = 0; i < k / 32; i++) sum += codes_q4_0(w + i, x + i) * halves[w[i].d] * halves[x[i].d];
            c[token * m + row] = sum;
        }
}

void gemm_q8_0(const block_q8_0 *x, const block_q8_0 *w, const float *bias, float *out, int tokens, int rows, int k) {
    for (int token = 0; token < tokens; token++)
        for (int row = 0; row < rows; row += 4) {
            float tile[4] = {0};
            for (int i = 0; i < 4 && row + i < rows; i++) {
                tile[i] = dot_q8_0(w + (row + i) * (k / 32), x + token * (k / 32), k);
                if (bias) tile[i] += bias[row + i];
            }
            memcpy(out + token * rows + row, tile, sizeof tile);
        }
}
