#include "backend.h"

/* ggml pools F32 and F16, always into F32. */
static bool accepts_pool(const tensor *node) {
    const tensor *from = node->src[0];
    const int mode = node->op_params[0];
    if (mode != GGML_OP_POOL_MAX && mode != GGML_OP_POOL_AVG) return false;
    return is_f32(node) && is_dense(node) && (is_f32(from) || from->type == GGML_TYPE_F16);
}

static void pool_1d(const tensor *node, place at, scratch *s) {
    const int32_t *p = node->op_params;
    parity_pool_1d_f32(float_row(node->src[0], at, s, SLOT_X), row_at(node, at), 1, node->src[0]->ne[0], p[0], p[1],
                       p[2], p[3]);
}
const op pool_1d_op = {.accepts = accepts_pool, .row = pool_1d};

static int64_t planes(const tensor *node, int threads) { return node->ne[2] * node->ne[3]; }

static void pool_2d(const tensor *node, task t) {
    const tensor *from = node->src[0];
    const int32_t *p = node->op_params;
    const place first = place_of(node, t.index * node->ne[1]);
    parity_pool_2d_f32(float_rows(from, first, 1, from->ne[1], t.scratch, SLOT_X), row_at(node, first), 1, from->ne[1],
                       from->ne[0], p[0], p[1], p[2], p[3], p[4], p[5], p[6]);
}
const op pool_2d_op = {.accepts = accepts_pool, .tasks = planes, .run = pool_2d};
