/* Hyper-connections. The kernels get one token at a time, so that its operands may lie anywhere. */
#include "backend.h"

static bool is_all_f32(const tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (!is_f32_or_absent(node->src[i])) return false;
    return is_f32(node) && is_dense(node);
}

/* A token's values in a source that has a row for each token, or else a plane. */
static const float *token_row(const tensor *source, int64_t token, scratch *s, int slot) {
    return float_row(source, (place){token, 0, 0}, s, slot);
}
static const float *token_plane(const tensor *source, int64_t token, scratch *s, int slot) {
    return float_rows(source, (place){0, token, 0}, 1, source->ne[1], s, slot);
}

static bool accepts_pre(const tensor *node) { return is_all_f32(node) && (unsigned)node->op_params[1] <= 1; }

static void pre(const tensor *node, place at, scratch *s) {
    const int64_t token = at.i1, streams = node->src[0]->ne[1], k = node->ne[0];
    const bool is_gated = node->op_params[1];
    const float scale = float_param(node, 0), *x = token_plane(node->src[0], token, s, SLOT_X);
    float *out = row_at(node, at);
    if (is_gated) {
        parity_hc_pre_gated_f32(x, token_plane(node->src[1], token, s, SLOT_Y), out, 1, streams, k, scale);
    } else {
        parity_hc_pre_f32(x, token_row(node->src[1], token, s, SLOT_Y), out, 1, streams, k);
        if (scale != 1) parity_scale_f32(out, out, k, scale, 0);
    }
}
const op hc_pre_op = {.accepts = accepts_pre, .row = pre};

/* For the ops whose result has a plane for each token. */
static int64_t token_tasks(const tensor *node, int threads) { return least(tasks_by_size(node, threads), node->ne[2]); }

static void post(const tensor *node, task t) {
    const int64_t k = node->ne[0], streams = node->ne[1];
    for (int64_t token = share(t, node->ne[2], 0); token < share(t, node->ne[2], 1); token++) {
        const float *x = token_row(node->src[0], token, t.scratch, SLOT_X);
        const float *residual = token_plane(node->src[1], token, t.scratch, SLOT_Y);
        const float *weights = token_row(node->src[2], token, t.scratch, SLOT_WEIGHTS);
        const float *comb = node->src[3] ? token_plane(node->src[3], token, t.scratch, SLOT_WORK) : NULL;
        float *out = row_at(node, (place){0, token, 0});
        if (comb) parity_hc_post_f32(x, residual, weights, comb, out, 1, streams, k);
        else parity_hc_add_f32(x, residual, weights, out, 1, streams, k);
    }
}
const op hc_post_op = {.accepts = is_all_f32, .tasks = token_tasks, .run = post};

static bool accepts_comb(const tensor *node) {
    return is_all_f32(node) && node->src[0]->ne[0] == PARITY_HC_MIXES && node->op_params[1] > 0;
}

static void comb(const tensor *node, task t) {
    const place first = {0, 0, 0};
    const float *scale = float_row(node->src[1], first, t.scratch, SLOT_Y);
    const float *base = float_row(node->src[2], first, t.scratch, SLOT_WEIGHTS);
    for (int64_t token = share(t, node->ne[2], 0); token < share(t, node->ne[2], 1); token++)
        parity_hc_comb_f32(token_row(node->src[0], token, t.scratch, SLOT_X), scale, base,
                           row_at(node, (place){0, token, 0}), 1, float_param(node, 0), node->op_params[1]);
}
const op hc_comb_op = {.accepts = accepts_comb, .tasks = token_tasks, .run = comb};
