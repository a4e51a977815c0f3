/* Correct kernels for every_key.toml. Each one aborts or miscomputes if an argument has another meaning. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EACH(i, n) for (int64_t i = 0; i < (n); i++)
#define REQUIRE(fact) if (!(fact)) abort()

typedef struct { uint16_t d; int8_t q[32]; } block;

static int stage;
void start(void) { stage = 1; }
void configure(int threads, float share) { stage = stage == 1 && threads == 4 && share == 0.5f ? 2 : 0; }
const char *build_name(void) { return "Every key"; }

static float half(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}

float dot(const block *w, const block *x, int k) {
    REQUIRE(stage == 2);
    float sum = 0;
    EACH(b, k / 32) {
        int whole = 0;
        EACH(j, 32) whole += w[b].q[j] * x[b].q[j];
        sum += whole * (half(w[b].d) * half(x[b].d));
    }
    return sum;
}

double dot_double(const block *w, const block *x, int blocks) { return dot(w, x, 32 * blocks); }

float literals(const block *w, const block *x, int k, int64_t zero, int minus_one, uint32_t ones, int64_t sixteen,
               uint64_t top, float one, float small, float two, double tenth, const void *null) {
    REQUIRE(!zero && minus_one == -1 && ones == UINT32_MAX && sixteen == 16 && top == 1ull << 63 && !null);
    REQUIRE(one == 1 && small == 1e-5f && two == 2 && tenth == 0.1);
    return dot(w, x, k);
}

void byte_strides(const char *w, const char *x, const float *bias, char *out, int tokens, int rows, int k,
                  size_t w_stride, size_t x_stride, size_t out_stride, int ith, int nth) {
    EACH(t, tokens) for (int r = ith; r < rows; r += nth) {
        float sum = dot((const block *)(w + r * w_stride), (const block *)(x + t * x_stride), k);
        ((float *)(out + t * out_stride))[r] = sum + bias[r];
    }
}

void block_strides(const block *w, const block *x, const float *bias, float *out, int tokens, int k, int w_stride,
                   int x_stride, int out_stride, int begin, int end) {
    EACH(t, tokens) for (int r = begin; r < end; r++)
        out[t * out_stride + r] = dot(w + r * w_stride, x + t * x_stride, k) + (bias ? bias[r] : 0);
}

size_t workspace_size(int tokens, int blocks, int nth) { return tokens * blocks * nth * sizeof(block); }
size_t packed_size(int rows, int k, int header) { return header + rows * (k / 32) * sizeof(block); }

void pack(const block *w, size_t stride, size_t stride_blocks, char *packed, int rows, int k) {
    REQUIRE(stride == stride_blocks * sizeof(block));
    EACH(r, rows) memcpy(packed + packed_size(r, k, 64), w + r * stride_blocks, packed_size(1, k, 0));
}

void prepacked(const char *w, const block *x, float *out, int tokens, int rows, int k, block *scratch, size_t size) {
    REQUIRE(size >= workspace_size(tokens, k / 32, 1));
    memcpy(scratch, x, workspace_size(tokens, k / 32, 1));
    EACH(t, tokens) EACH(r, rows)
        out[t * rows + r] = dot((const block *)(w + packed_size(r, k, 64)), scratch + t * (k / 32), k);
}

void unpack_row(const block *x, float *out, int k) { EACH(i, k) out[i] = x[i / 32].q[i % 32] * half(x[i / 32].d); }

void unpack_rows(const block *x, float *out, int rows, int blocks, int x_stride, int out_stride, int ith, int nth) {
    for (int r = ith; r < rows; r += nth) unpack_row(x + r * x_stride, out + r * out_stride, 32 * blocks);
}

size_t row_bytes(int k) { return k * sizeof(float); }

void to_bf16(const char *x, char *out, int k, size_t x_stride, size_t out_stride, int begin, int end,
             const float *importance, uint32_t *bits, size_t size) {
    REQUIRE(!importance && size >= row_bytes(k));
    for (int r = begin; r < end; r++) {
        memcpy(bits, x + r * x_stride, row_bytes(k));
        EACH(i, k) ((uint16_t *)(out + r * out_stride))[i] =
            bits[i] << 1 > 0xff000000u ? bits[i] >> 16 | 64 : (bits[i] + 0x7fff + (bits[i] >> 16 & 1)) >> 16;
    }
}

void unpack_range(const char *x, char *out, int k, size_t x_stride, size_t out_stride, int begin, int end,
                  float *scratch, size_t size) {
    REQUIRE(size >= row_bytes(k));
    for (int r = begin; r < end; r++) {
        unpack_row((const block *)(x + r * x_stride), scratch, k);
        memcpy(out + r * out_stride, scratch, row_bytes(k));
    }
}

void to_bf16_part(const char *x, char *out, int rows, int k, size_t x_stride, size_t out_stride, int ith, int nth) {
    uint32_t bits[k];
    to_bf16(x, out, k, 4 * x_stride, 2 * out_stride, rows * ith / nth, rows * (ith + 1) / nth, NULL, bits, sizeof bits);
}

void get_row(const block *x, int index, float *out, int k) { unpack_row(x + index * (k / 32), out, k); }
void get_rows(const block *x, const int32_t *indices, float *out, int rows, int k) {
    EACH(r, rows) get_row(x, indices[r], out + r * k, k);
}

void set_row(const float *x, int index, float *out, int k) { memcpy(out + index * k, x, row_bytes(k)); }
void set_rows(const float *x, const int64_t *indices, float *out, int rows, int k) {
    EACH(r, rows) set_row(x + r * k, indices[r], out, k);
}

void add(const float *x, const float *y, float *out, int rows, int k) { EACH(i, rows * k) out[i] = x[i] + y[i]; }
void add_in_place(float *x, const float *y, int k) { add(x, y, x, 1, k); }
void mul(const float *x, const float *y, float *out, int rows, int k) { EACH(i, rows * k) out[i] = x[i] * y[i]; }

void rms_norm(const float *x, const float *weight, float *out, int rows, int k, double eps) {
    for (; rows--; x += k, out += k) {
        double squares = 0;
        EACH(i, k) squares += x[i] * x[i];
        float scale = 1 / sqrtf((float)(squares / k) + (float)eps);
        EACH(i, k) out[i] = x[i] * scale * (weight ? weight[i] : 1);
    }
}

void silu(const float *x, float *out, int rows, int k) { EACH(i, rows * k) out[i] = x[i] / (1 + expf(-x[i])); }
void swiglu(const float *x, const float *y, float *out, int rows, int k) {
    silu(x, out, rows, k);
    mul(out, y, out, rows, k);
}

void soft_max(const float *x, const float *mask, float *out, int rows, int k, float scale) {
    EACH(i, rows * k) out[i] = x[i] * scale + (mask ? mask[i] : 0);
    for (; rows--; out += k) {
        float top = -INFINITY;
        double sum = 0;
        EACH(i, k) top = fmaxf(top, out[i]);
        EACH(i, k) sum += out[i] = expf(out[i] - top);
        EACH(i, k) out[i] *= (float)(1 / sum);
    }
}

void rope_head(float *x, int position, const float *factors, int k, int dims, int mode, float base, float scale,
               float gain) {
    dims = dims ? dims : k;
    float theta = position, step = powf(base, -2.0f / dims);
    EACH(i, dims / 2) {
        float *a = x + (mode == 2 ? i : 2 * i), *b = a + (mode == 2 ? dims / 2 : 1), first = *a;
        float angle = scale * (theta / (factors ? factors[i] : 1)), c = cosf(angle) * gain, s = sinf(angle) * gain;
        *a = first * c - *b * s, *b = first * s + *b * c, theta *= step;
    }
}

void rope(const float *x, const int32_t *positions, const float *factors, float *out, int tokens, int heads, int k,
          int dims, int mode, float base, float scale, float gain) {
    memcpy(out, x, row_bytes(tokens * heads * k));
    EACH(i, tokens * heads) rope_head(out + i * k, positions[i / heads], factors, k, dims, mode, base, scale, gain);
}

/* For the tests that need a failure. */
void subtract(const float *x, const float *y, float *out, int k) { EACH(i, k) out[i] = x[i] - y[i]; }
