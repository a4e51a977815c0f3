/* Correct kernels, one for each way of being called. Each gives other bits unless its arguments are as stated. */
#include <stdlib.h>
#include <string.h>

#include "q8_0.h"

#define EACH(i, n) for (int64_t i = 0; i < (n); i++)
#define AT(pointer, bytes) ((void *)((char *)(pointer) + (bytes)))

static int stage;
void start(void) { stage = 1; }
void configure(int threads, float gain) { stage = stage == 1 && threads == 4 && gain == 0.5f ? 2 : -1; }
const char *build_name(void) { return "mine \"1\""; }

float after_init(const block *w, const block *x, int k) { return stage == 2 ? dot(w, x, k / 32) : 0; }
float returned(int k, const block *x, const block *w) { return dot(w, x, k / 32); }
double returned_double(const block *w, const block *x, size_t blocks) { return dot(w, x, blocks); }
float widths(int32_t k, const block *w, uint32_t all_ones, const block *x, int64_t big, int32_t minus, uint64_t top) {
    return all_ones == 0xffffffff && big == 1LL << 40 && minus == -7 && top == 1ULL << 63 ? dot(w, x, k / 32) : 0;
}
void literals(float alpha, int k, float *out, void *none, const block *w, double beta, const block *x, int one, float tiny) {
    *out = alpha == 1.5f && !none && beta == 0.1 && one == 1 && tiny == 1e-5f ? dot(w, x, k / 32) : 0;
}

void gemv(float *out, const block *w, const block *x, const float *bias, int rows, int k) {
    EACH(r, rows) out[r] = bias ? dot(w + r * (k / 32), x, k / 32) + bias[r] : dot(w + r * (k / 32), x, k / 32);
}
void bias_required(const block *w, const block *x, const float *bias, float *out, int k) {
    *out = dot(w, x, k / 32) + *bias;
}
void one_row(const block *w, const block *x, float *out, int tokens, int k) {
    EACH(t, tokens) out[t] = dot(w, x + t * (k / 32), k / 32);
}
/* The later arguments of these go on the stack. */
void byte_strides(int k, int rows, int tokens, const block *w, size_t ws, const block *x, size_t xs, float *out, int os) {
    EACH(t, tokens) EACH(r, rows) ((float *)AT(out, t * os))[r] = dot(AT(w, r * ws), AT(x, t * xs), k / 32);
}
void block_strides(int k, int rows, int tokens, const block *w, int ldw, const block *x, int ldx, float *out, int ldo) {
    EACH(t, tokens) EACH(r, rows) out[t * ldo + r] = dot(w + r * ldw, x + t * ldx, k / 32);
}
void row_range(const block *w, const block *x, float *out, int k, int begin, int end) {
    gemv(out + begin, w + begin * (k / 32), x, NULL, end - begin, k);
}
void threaded(const block *w, const block *x, float *out, int rows, int k, int ith, int nth) {
    for (int r = ith; r < rows; r += nth) out[r] = dot(w + r * (k / 32), x, k / 32);
}

size_t scratch_bytes(int k, int tokens) { return sizeof(block) * (k / 32) * tokens; }
void with_scratch(const block *w, const block *x, float *out, int tokens, int rows, int k, block *scratch, size_t size) {
    memcpy(scratch, x, size);
    EACH(t, tokens) gemv(out + t * rows, w, scratch + t * (k / 32), NULL, rows, k);
}

/* Packed rows are in reverse order. */
int packed_bytes(int rows, int k) { return sizeof(block) * (k / 32) * rows; }
void reverse_rows(block *packed, const block *w, int k, int rows) {
    EACH(r, rows) memcpy(packed + (rows - 1 - r) * (k / 32), w + r * (k / 32), packed_bytes(1, k));
}
void prepacked(const block *packed, const block *x, float *out, int rows, int k) {
    EACH(r, rows) out[r] = dot(packed + (rows - 1 - r) * (k / 32), x, k / 32);
}

void unpack_a(const block *x, float *out, int blocks) { decode(x, out, 32 * blocks); }
void unpack_b(const block *x, float *out, int blocks) { decode(x, out, 32 * blocks); }
void decode_rows(float *out, int ldo, const block *x, int xs, int rows, int k, int ith, int nth) {
    for (int r = ith; r < rows; r += nth) decode(AT(x, r * xs), out + r * ldo, k);
}
void to_bf16(uint16_t *out, const uint32_t *x, int rows, int k) {
    EACH(i, rows * k) out[i] = x[i] << 1 > 0xff000000 ? 0x7fc0 : (x[i] + 0x7fff + (x[i] >> 16 & 1)) >> 16;
}

/* These are wrong, but only when the feature is really exercised. */
void ignores_stride(int k, int rows, const block *w, size_t ws, const block *x, float *out) {
    gemv(out, w, x, NULL, rows, k);
}
void ignores_bias(const block *w, const block *x, const float *bias, float *out, int k) { *out = dot(w, x, k / 32); }
void drops_remainder(const block *w, const block *x, float *out, int rows, int k, int ith, int nth) {
    row_range(w, x, out, k, rows / nth * ith, rows / nth * (ith + 1));
}
size_t too_few_bytes(int k, int tokens) { return scratch_bytes(k, tokens) - 2; }
void overflows_scratch(const block *w, const block *x, float *out, int k, block *scratch) {
    memcpy(scratch, x, scratch_bytes(k, 1));
    *out = dot(w, x, k / 32);
}
void overflowing_pack(block *packed, const block *w, int k, int rows) {
    reverse_rows(packed, w, k, rows);
    int size = packed_bytes(rows, k);
    if (size % 64) ((char *)packed)[size] = 0; /* short of the guard page */
}

#ifdef EXTRA
float only_in_one(const block *w, const block *x, int k) { return dot(w, x, k / 32); }
#endif
