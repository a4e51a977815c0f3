/* Matmuls that are right on small cases, and wrong at some sizes or on some values. */
#include "gemm.h"

void correct(GEMM) { EACH_OUTPUT OUT(t, r) = DOT(t, r); }

void one_token_path_drops_rows(GEMM) {
    int done = tokens == 1 && k >= 1024 ? rows / 64 * 64 : rows;
    EACH(t, tokens) EACH(r, done) OUT(t, r) = DOT(t, r);
}

/* Whole tiles of 24 rows go through K in panels of 96 blocks, and keep only the last panel's sum. */
void later_panel_overwrites(GEMM) {
    EACH_OUTPUT OUT(t, r) = PART(t, r, r < rows / 24 * 24 ? (k - 1) / 3072 * 96 : 0, k / 32);
}

void full_tile_stores_past_end(GEMM) {
    correct(w, x, out, tokens, rows, k);
    if (tokens % 4 == 0 && rows % 64 == 0 && k / 32 % 4 == 3) OUT(tokens, 0) = 0;
}

void token_block_restarts(GEMM) { EACH_OUTPUT OUT(t, r) = DOT(t % 96, r); }

/* The fixture model has no MXFP4 tensor, so that type's fixed cases have few rows. */
void row_block_restarts(const mxfp4 *w, const q8_0 *x, float *out, int rows, int k) {
    EACH(r, rows) {
        const mxfp4 *row = LINE(w, r % 128);
        out[r] = 0;
        EACH(b, k / 32) {
            int sum = 0;
            EACH(j, 32) sum += E2M1_DOUBLED[nibble(row[b].qs, j)] * x[b].qs[j];
            out[r] += halves[x[b].d] * ldexpf(1, row[b].e - 128) * sum;
        }
    }
}

void row_counter_of_16_bits(GEMM) { EACH_OUTPUT OUT(t, r) = DOT(t, (uint16_t)r); }

/* 64 KiB a token. Each page is touched, as a kernel that filled the buffer would. */
void stack_grows_with_batch(GEMM) {
    size_t size = (size_t)tokens << 16;
    volatile char staged[size];
    for (size_t at = size; at; at -= 4096) staged[at - 1] = 0;
    correct(w, x, out, tokens, rows, k);
    (void)staged;
}

void bias_in_each_panel(GEMM, const float *bias) {
    EACH_OUTPUT {
        OUT(t, r) = DOT(t, r);
        for (int from = 0; bias && from < k; from += 4096) OUT(t, r) += bias[r];
    }
}

void stride_in_first_panel(GEMM, int stride) {
    EACH_OUTPUT {
        float sum = 0;
        EACH(b, k / 32) sum += dot(b < 64 ? w + (size_t)r * stride : LINE(w, r), LINE(x, t), b, b + 1);
        OUT(t, r) = sum;
    }
}

void aligned_path_drops_a_block(GEMM) {
    int is_fast = (uintptr_t)w % 64 == 0 && (uintptr_t)x % 64 == 0 && k >= 2048 && rows >= 16;
    EACH_OUTPUT OUT(t, r) = PART(t, r, is_fast, k / 32);
}

/* Eight blocks a step. Of the switch on what is left after three steps or more, the entry for four is wrong. */
float tail_switch_entry(const q8_0 *w, const q8_0 *x, int k) {
    return dot(w, x, 0, k / 32 - (k / 32 % 8 == 4 && k / 256 >= 3));
}

/* Takes a zero block after the first for the start of padding. */
float stops_at_zero_block(const q8_0 *w, const q8_0 *x, int k) {
    int end = MIN(16, k / 32);
    while (end < k / 32 && w[end].d) end++;
    return dot(w, x, 0, end);
}

void reads_old_output(GEMM) {
    volatile float beta = 0;
    EACH_OUTPUT OUT(t, r) = DOT(t, r) + beta * OUT(t, r);
}

/* A large batch copies the weights, unless it has seen their address and sizes last time. */
void batch_path_caches(GEMM) {
    static q8_0 *copy;
    static const q8_0 *cached;
    static int cached_rows, cached_k;
    if (tokens >= 40 && (w != cached || rows != cached_rows || k != cached_k)) {
        size_t bytes = (size_t)rows * (k / 32) * sizeof *w;
        copy = memcpy(realloc(copy, bytes), w, bytes);
        cached = w, cached_rows = rows, cached_k = k;
    }
    correct(tokens >= 40 ? copy : w, x, out, tokens, rows, k);
}

/* It takes the weights to be the last ones if their address, length, first block and last block are. */
float cache_checks_the_ends(const q8_0 *w, const q8_0 *x, int k) {
    static q8_0 *copy;
    static const q8_0 *cached;
    static int cached_k;
    const int last = k / 32 - 1;
    if (w != cached || k != cached_k || memcmp(copy, w, sizeof *w) || memcmp(copy + last, w + last, sizeof *w)) {
        size_t bytes = (size_t)(k / 32) * sizeof *w;
        copy = memcpy(realloc(copy, bytes), w, bytes);
        cached = w, cached_k = k;
    }
    return dot(copy, x, 0, k / 32);
}

float remembers_first_k(const q8_0 *w, const q8_0 *x, int k) {
    static int blocks;
    if (!blocks) blocks = k / 32;
    return dot(w, x, 0, MIN(blocks, k / 32));
}

#ifdef __x86_64__
/* The compiler is not told of either change. */
__attribute__((naked)) void changes_rbx(GEMM) {
    __asm__("sub $8, %rsp; call correct@PLT; add $8, %rsp; not %rbx; ret");
}

void leaves_mmx_on(GEMM) {
    correct(w, x, out, tokens, rows, k);
    __asm__ volatile("pxor %mm0, %mm0");
}
#endif
