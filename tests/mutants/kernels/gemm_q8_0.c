/* Q8_0 x Q8_0 GEMM: threads own row tiles; row panels, token blocks and K panels keep the operands in cache. */
#include "common.h"

enum { TILE_ROWS = 4, TILE_TOKENS = 3, ROW_PANEL = 96, TOKEN_BLOCK = 48, K_PANEL = 128 };

typedef struct {
    const char *w, *x;
    float *out, *x_scales;
    int64_t w_stride, x_stride, out_stride;
    int64_t first_token, first_block, depth;
} panel;

static inline int dot32(const int8_t *a, const int8_t *b) {
    int sum = 0;
    for (int j = 0; j < QK; j++) sum += a[j] * b[j];
    return sum;
}

static inline const block_q8_0 *w_row(const panel *p, int64_t row) {
    return (const block_q8_0 *)(p->w + row * p->w_stride) + p->first_block;
}

static inline const block_q8_0 *x_row(const panel *p, int64_t token) {
    return (const block_q8_0 *)(p->x + token * p->x_stride) + p->first_block;
}

static void widen_scales(const panel *p, int64_t token_end) {
    for (int64_t t = p->first_token; t < token_end; t++) {
        const block_q8_0 *x = x_row(p, t);
        float *scales = p->x_scales + (t - p->first_token) * K_PANEL;
        for (int64_t b = 0; b < p->depth; b++) scales[b] = half_to_float(x[b].d);
    }
}

static inline void tile(const panel *p, int64_t row, int64_t token, int height, int width) {
    float acc[TILE_TOKENS][TILE_ROWS];
    float *out = p->out + token * p->out_stride + row;
    const float *scales = p->x_scales + (token - p->first_token) * K_PANEL;
    for (int t = 0; t < width; t++)
        for (int r = 0; r < height; r++) acc[t][r] = p->first_block == 0 ? 0.0f : out[t * p->out_stride + r];
    for (int64_t b = 0; b < p->depth; b++) {
        for (int r = 0; r < height; r++) {
            const block_q8_0 *w = w_row(p, row + r) + b;
            float dw = half_to_float(w->d);
            for (int t = 0; t < width; t++)
                acc[t][r] += dot32(w->qs, x_row(p, token + t)[b].qs) * (dw * scales[t * K_PANEL + b]);
        }
    }
    for (int t = 0; t < width; t++)
        for (int r = 0; r < height; r++) out[t * p->out_stride + r] = acc[t][r];
}

static void multiply_panel(const panel *p, int64_t row_begin, int64_t row_end, int64_t token_end) {
    int64_t r = row_begin;
    for (; r + TILE_ROWS <= row_end; r += TILE_ROWS) {
        int64_t t = p->first_token;
        for (; t + TILE_TOKENS <= token_end; t += TILE_TOKENS) tile(p, r, t, TILE_ROWS, TILE_TOKENS);
        if (t < token_end) tile(p, r, t, TILE_ROWS, token_end - t);
    }
    if (r < row_end)
        for (int64_t t = p->first_token; t < token_end; t += TILE_TOKENS)
            tile(p, r, t, row_end - r, MIN(TILE_TOKENS, token_end - t));
}

static void one_token(const panel *p, const float *bias, int64_t begin, int64_t end, int64_t blocks) {
    const block_q8_0 *x = x_row(p, 0);
    for (int64_t r = begin; r < end; r += 2) {
        int64_t next = MIN(r + 1, end - 1);
        const block_q8_0 *upper = w_row(p, r), *lower = w_row(p, next);
        float sum0 = 0.0f, sum1 = 0.0f;
        for (int64_t b = 0; b < blocks; b++) {
            float dx = half_to_float(x[b].d);
            sum0 += dot32(upper[b].qs, x[b].qs) * (half_to_float(upper[b].d) * dx);
            sum1 += dot32(lower[b].qs, x[b].qs) * (half_to_float(lower[b].d) * dx);
        }
        p->out[r] = bias ? sum0 + bias[r] : sum0;
        p->out[next] = bias ? sum1 + bias[next] : sum1;
    }
}

int64_t gemm_q8_0_scratch(int64_t nth) { return nth * TOKEN_BLOCK * K_PANEL * sizeof(float); }

void gemm_q8_0(const void *w, const void *x, const float *bias, float *out, int64_t tokens, int64_t rows, int64_t k,
               int64_t w_stride, int64_t x_stride, int64_t out_stride, int64_t ith, int64_t nth, float *scratch) {
    int64_t blocks = k / QK, tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    int64_t begin = tiles * ith / nth * TILE_ROWS, end = MIN(tiles * (ith + 1) / nth * TILE_ROWS, rows);
    panel p = {.w = w, .x = x, .out = out, .w_stride = w_stride, .x_stride = x_stride, .out_stride = out_stride};
    if (tokens == 1) {
        one_token(&p, bias, begin, end, blocks);
        return;
    }
    p.x_scales = scratch + ith * TOKEN_BLOCK * K_PANEL;
    for (p.first_token = 0; p.first_token < tokens; p.first_token += TOKEN_BLOCK) {
        int64_t token_end = MIN(p.first_token + TOKEN_BLOCK, tokens);
        for (p.first_block = 0; p.first_block < blocks; p.first_block += K_PANEL) {
            p.depth = MIN(K_PANEL, blocks - p.first_block);
            widen_scales(&p, token_end);
            for (int64_t r = begin; r < end; r += ROW_PANEL) multiply_panel(&p, r, MIN(r + ROW_PANEL, end), token_end);
        }
        if (!bias) continue;
        for (int64_t t = p.first_token; t < token_end; t++)
            for (int64_t r = begin; r < end; r++) out[t * out_stride + r] += bias[r];
    }
}
