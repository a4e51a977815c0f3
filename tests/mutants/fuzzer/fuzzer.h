/* A differential fuzzer that knows nothing of parity: it calls a kernel and its mutant on the same random arguments. */
#define _GNU_SOURCE
#include <stdbool.h>

#include "../kernels/common.h"

enum { TRIALS = 1500, POISON = 0x7b };

/* One call's arguments. An op uses the fields that it needs. */
typedef struct {
    int64_t tokens, rows, heads, k, blocks, w_stride, x_stride, out_stride, parts, row_begin, row_end, dims, mode;
    float scale, eps, freq_base, freq_scale, attn_factor;
    bool backwards;
    void *w, *x;
    float *y; /* the bias, mask, weight, factors or second operand */
    int32_t *indices;
    size_t out_bytes;
    char text[160];
} trial;

typedef struct {
    const char *name;
    void (*draw)(trial *);
    void (*call)(const trial *, void *library, void *out);
    double (*slack)(const trial *, size_t at, double original); /* how far rounding could move an output */
    bool byte_output;
} op;

/* ops.c */
const op *find_op(const char *name);

/* draws.c */
void start_trial(int number);
int64_t between(int64_t low, int64_t high);
bool one_in(int n);
void draw_sizes(int count, int64_t *const sizes[], const int64_t largest[], double budget);
void draw_floats(float *values, int64_t count, int low_exponent, int high_exponent);
void draw_codes(void *codes, size_t count);
half draw_half(void);

/* buffers.c */
void *guarded(size_t bytes, size_t alignment);
void seal_buffers(void);
bool margins_intact(void);
void free_buffers(void);
