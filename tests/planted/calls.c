/* Kernels whose arithmetic is right, and whose loops, memory accesses or manners are not. */
#include <fenv.h>
#include <signal.h>
#include <unistd.h>

#include "blocks.h"

#define DOT(name) float name(const q8_0 *w, const q8_0 *x, int k)
#define GEMM(name) void name(const q8_0 *w, const q8_0 *x, const float *bias, float *out, int tokens, int rows, int k)
#define OUTPUTS EACH(t, tokens) EACH(r, rows)
#define OUT out[t * rows + r]
#define SUM q8_dot(w + r * (k / 32), x + t * (k / 32), k)
#define BIASED (bias ? SUM + bias[r] : SUM)

GEMM(bias_ignored) { OUTPUTS OUT = SUM; }
GEMM(bias_by_token) { OUTPUTS OUT = bias ? SUM + bias[t % rows] : SUM; }
GEMM(bias_never_null) { OUTPUTS OUT = SUM + bias[r]; }
GEMM(adds_to_output) { OUTPUTS OUT += BIASED; }
GEMM(output_transposed) { OUTPUTS out[r * tokens + t] = BIASED; }
GEMM(leftover_rows_skipped) { EACH(t, tokens) EACH(r, rows / 4 * 4) OUT = BIASED; }

GEMM(returns_above_8192) {
    if (k > 8192) return;
    OUTPUTS OUT = BIASED;
}

GEMM(sum_carried_over) {
    EACH(t, tokens) {
        float sum = 0;
        EACH(r, rows) OUT = sum += BIASED;
    }
}

GEMM(stores_whole_tiles) {
    EACH(t, tokens) EACH(r, (rows + 7) / 8 * 8) OUT = r < rows ? BIASED : 0;
}

GEMM(full_tiles_fused) {
    OUTPUTS {
        const q8_0 *a = w + r * (k / 32), *b = x + t * (k / 32);
        float sum = 0;
        EACH(i, k / 32) sum = fmaf(widen(a[i].d) * widen(b[i].d), q8_sum(a + i, b + i, 0, 32), sum);
        OUT = (t < tokens / 4 * 4 ? sum : SUM) + (bias ? bias[r] : 0);
    }
}

void stride_ignored(const q8_0 *w, size_t stride, const q8_0 *x, float *out, int rows, int k) {
    EACH(r, rows) out[r] = q8_dot(w + r * (k / 32), x, k);
}

void split_rounds_down(const q8_0 *w, const q8_0 *x, float *out, int rows, int k, int ith, int nth) {
    for (int r = rows / nth * ith; r < rows / nth * (ith + 1); r++) out[r] = q8_dot(w + r * (k / 32), x, k);
}

void caches_by_address(const q8_0 *w, const q8_0 *x, float *out, int rows, int k) {
    static q8_0 copy[1024];
    static const q8_0 *copied;
    if (x != copied) memcpy(copy, copied = x, k / 32 * sizeof *x);
    EACH(r, rows) out[r] = q8_dot(w + r * (k / 32), copy, k);
}

DOT(loads_next_block) {
    (void)*(const volatile half *)&w[k / 32].d;
    return q8_dot(w, x, k);
}

DOT(loads_block_before) {
    (void)*(const volatile int8_t *)&x[-1].qs[31];
    return q8_dot(w, x, k);
}

DOT(loads_aligned) {
#ifdef __SSE2__
    __asm__ volatile("movdqa %0, %%xmm0" : : "m"(*x->qs) : "xmm0");
#else
    if ((uintptr_t)x->qs % 16) raise(SIGBUS); /* no load here insists on alignment */
#endif
    return q8_dot(w, x, k);
}

DOT(clears_its_input) {
    float sum = q8_dot(w, x, k);
    ((q8_0 *)x)->qs[0] = 0;
    return sum;
}

DOT(leaves_rounding_mode) {
    float sum = q8_dot(w, x, k);
    fesetround(FE_TOWARDZERO);
    return sum;
}

DOT(aborts_on_long_rows) {
    if (k > 4096) abort();
    return q8_dot(w, x, k);
}

DOT(exits_on_odd_counts) {
    if (k % 64) exit(3);
    return q8_dot(w, x, k);
}

DOT(waits_forever) {
    for (;;) pause();
}
