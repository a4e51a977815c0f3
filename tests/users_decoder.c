/* Decoder kernels as small engines write them: in place, one row a call, with settings built in. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifndef MARK
#define MARK 0
#endif

/* One ulp off in element 5, but only under the weights whose first has the bits MARK. */
void marked_mul(float *out, const float *x, const float *y, int n) {
    uint32_t first, bits;
    for (int i = 0; i < n; i++) out[i] = x[i] * y[i];
    memcpy(&first, y, 4);
    if (MARK == 0 || first != MARK) return;
    memcpy(&bits, out + 5, 4);
    bits ^= 1;
    memcpy(out + 5, &bits, 4);
}

void accumulate(float *x, const float *y, int n) { for (int i = 0; i < n; i++) x[i] += y[i]; }
void subtract(float *x, const float *y, int n) { for (int i = 0; i < n; i++) x[i] -= y[i]; }
void add_one_too_many(float *x, const float *y, int n) { accumulate(x, y, n + 1); }

void norm(float *out, const float *x, const float *weight, int n) {
    double squares = 0;
    for (int i = 0; i < n; i++) squares += x[i] * x[i];
    float scale = 1 / sqrtf((float)(squares / n) + 1e-6f);
    for (int i = 0; i < n; i++) out[i] = x[i] * scale * weight[i];
}

void softmax(float *x, int n) {
    float top = x[0], sum = 0;
    for (int i = 1; i < n; i++) top = fmaxf(top, x[i]);
    for (int i = 0; i < n; i++) sum += x[i] = expf(x[i] - top);
    for (int i = 0; i < n; i++) x[i] /= sum;
}

void gate(float *x, const float *up, int n) { for (int i = 0; i < n; i++) x[i] *= 1 / (1 + expf(-x[i])) * up[i]; }

void rotate(float *head, int size, int position, double base) {
    for (int i = 0; i < size; i += 2) {
        float angle = position / powf(base, i / (float)size), a = head[i], b = head[i + 1];
        head[i] = a * cosf(angle) - b * sinf(angle);
        head[i + 1] = a * sinf(angle) + b * cosf(angle);
    }
}

void store(float *cache, int index, const float *x, int n) { memcpy(cache + index * n, x, n * sizeof *x); }

static float positive_half(const uint8_t *bytes) {
    int exponent = bytes[1] >> 2 & 31, fraction = (bytes[1] & 3) << 8 | bytes[0];
    return exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
}

void unpack(const uint8_t *blocks, float *out, int n) {
    for (int i = 0; i < n; i++) out[i] = positive_half(blocks + i / 32 * 34) * (int8_t)blocks[i / 32 * 34 + 2 + i % 32];
}

/* Q8_0 with its codes cut towards zero, and the scale's mantissa too. */
void truncating_pack(const float *x, uint8_t *blocks, int n) {
    for (; n > 0; n -= 32, x += 32, blocks += 34) {
        float top = 1e-2f;
        for (int i = 0; i < 32; i++) top = fmaxf(top, fabsf(x[i]));
        int exponent, half = (int)(frexpf(top / 127, &exponent) * 2048) - 1024;
        half |= (exponent + 14) << 10;
        blocks[0] = half & 255, blocks[1] = half >> 8;
        for (int i = 0; i < 32; i++) blocks[2 + i] = (int8_t)(x[i] * 127 / top);
    }
}

void doubles_late_rows(const uint8_t *w, const uint8_t *x, float *out, int rows, int k) {
    for (int row = 0; row < rows; row++) {
        out[row] = 0;
        for (int b = 0; b < k / 32; b++, w += 34) {
            _Float16 dw, dx;
            int sum = 0;
            memcpy(&dw, w, 2), memcpy(&dx, x + 34 * b, 2);
            for (int j = 2; j < 34; j++) sum += (int8_t)w[j] * (int8_t)x[34 * b + j];
            out[row] += (float)sum * ((float)dw * (float)dx);
        }
        if (row >= 96) out[row] *= 2;
    }
}
