/* Choosing the keys of sparse attention: their scores, and the mask that leaves the best ones in sight. */
#include <math.h>

#include "backend.h"

enum { KEYS_IN_A_TASK = 64 };

static bool accepts_indexer(const tensor *node) {
    const tensor *mask = node->src[3];
    if (mask->type != GGML_TYPE_F16 || !has_dense_rows(mask) || !TYPES[node->src[1]->type].widen) return false;
    return is_f32(node) && has_dense_rows(node) && is_f32(node->src[0]) && is_f32(node->src[2]);
}

static int64_t key_batches(const tensor *node) { return divide_up(node->ne[0], KEYS_IN_A_TASK); }
static int64_t indexer_tasks(const tensor *node, int threads) { return key_batches(node) * node->ne[3]; }

/* A task widens a few keys of one sequence, and takes every token past them. */
static void indexer(const tensor *node, task t) {
    const tensor *q = node->src[0], *mask = node->src[3];
    const int64_t sequence = t.index / key_batches(node), first = t.index % key_batches(node) * KEYS_IN_A_TASK;
    const int64_t count = least(KEYS_IN_A_TASK, node->ne[0] - first), heads = q->ne[1];
    const float *keys = float_rows(node->src[1], (place){0, first, sequence}, 2, count, t.scratch, SLOT_Y);
    for (place at = {0, 0, sequence}; at.i1 < node->ne[1]; at.i1++) {
        const float *queries = float_rows(q, (place){0, at.i1, sequence}, 1, heads, t.scratch, SLOT_X);
        const float *weights = float_row(node->src[2], at, t.scratch, SLOT_WEIGHTS);
        const ggml_fp16_t *bias = row_at(mask, wrapped(mask, at));
        float *out = row_at(node, at);
        parity_lightning_indexer_f32(queries, keys, weights, bias + first, out + first, 1, heads, count, q->ne[0]);
    }
}
const op indexer_op = {.accepts = accepts_indexer, .tasks = indexer_tasks, .run = indexer};

static bool is_i32_or_absent(const tensor *t) { return !t || is_i32(t); }

static bool accepts_top_k_mask(const tensor *node) {
    if (!is_float(node) || node->src[0]->type != node->type || !has_dense_rows(node)) return false;
    return is_i32(node->src[1]) && is_f32_or_absent(node->src[2]) && is_i32_or_absent(node->src[3]) &&
           is_i32_or_absent(node->src[4]);
}

/* Copies the mask's values at these cells of a row. A cell that is out of range is skipped. */
static void keep_cells(const tensor *node, place at, const int32_t *cells, int64_t count) {
    const tensor *mask = node->src[0];
    const size_t bytes = TYPES[node->type].bytes;
    const char *from = row_at(mask, wrapped(mask, at));
    char *to = row_at(node, at);
    for (int64_t i = 0; i < count; i++)
        if (cells[i] >= 0 && cells[i] < node->ne[0]) memcpy(to + cells[i] * bytes, from + cells[i] * mask->nb[0], bytes);
}

static void top_k_mask(const tensor *node, place at, scratch *s) {
    const tensor *top = node->src[1], *scores = node->src[2], *blocks = node->src[3], *extra = node->src[4];
    fill_row(node, at, -INFINITY, s);
    const int32_t *picks = raw_row(top, at, s, SLOT_X);
    const float *score = scores ? float_row(scores, at, s, SLOT_Y) : NULL;
    const int64_t choices = blocks ? blocks->ne[1] : scores ? scores->ne[0] : node->ne[0];
    for (int64_t i = 0; i < top->ne[0]; i++) {
        const int32_t pick = picks[i];
        if (pick < 0 || pick >= choices || (score && !(score[pick] > -INFINITY))) continue;
        if (blocks) keep_cells(node, at, raw_row(blocks, (place){pick, 0, 0}, s, SLOT_WORK), blocks->ne[0]);
        else keep_cells(node, at, &pick, 1);
    }
    if (extra) keep_cells(node, at, raw_row(extra, at, s, SLOT_WORK), extra->ne[0]);
}
const op top_k_mask_op = {.accepts = accepts_top_k_mask, .row = top_k_mask};
