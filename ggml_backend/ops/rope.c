#include "backend.h"

/* Places in the node's parameters. */
enum { UNUSED, DIMS, MODE, NOT_TRUNCATED, ORIGINAL_CONTEXT, BASE, SCALE, EXT_FACTOR, ATTN_FACTOR, FAST, SLOW };
enum { SECTIONS = 11, OFFSET = 15, COORDINATES = 4 };

static bool accepts_rope(const tensor *node) {
    const int mode = node->op_params[MODE];
    if (node->op_params[UNUSED] || (unsigned)node->op_params[NOT_TRUNCATED] > 1) return false;
    if (node->op == GGML_OP_ROPE_BACK && mode & PARITY_ROPE_SECTIONS) return false;
    if (!is_float(node->src[0]) || !is_i32(node->src[1]) || !is_f32_or_absent(node->src[2])) return false;
    return is_float(node) && (mode == PARITY_ROPE_NORMAL || mode == PARITY_ROPE_NEOX || mode == PARITY_ROPE_SECTIONS ||
                              mode == PARITY_ROPE_VISION || mode == PARITY_ROPE_INTERLEAVED);
}

static int64_t rope_tasks(const tensor *node, int threads) {
    return least(tasks_by_size(node, threads), node->ne[2] * node->ne[3]);
}

static bool has_dense_heads(const tensor *t) {
    return is_f32(t) && has_dense_rows(t) && t->nb[1] == t->ne[0] * sizeof(float);
}

static void rotate_token(const tensor *node, int64_t token, const float *x, float *out) {
    const int32_t *p = node->op_params, *positions = node->src[1]->data;
    const float *factors = node->src[2] ? node->src[2]->data : NULL;
#define SETTINGS                                                                                                      \
    factors, out, 1, node->ne[1], node->ne[0], p[DIMS], p[OFFSET], p[MODE], float_param(node, BASE),                  \
        float_param(node, SCALE), float_param(node, ATTN_FACTOR), float_param(node, EXT_FACTOR), p[ORIGINAL_CONTEXT], \
        float_param(node, FAST), float_param(node, SLOW), !p[NOT_TRUNCATED]
    if (p[MODE] & PARITY_ROPE_SECTIONS) {
        int32_t own[COORDINATES];
        for (int c = 0; c < COORDINATES; c++) own[c] = positions[c * node->ne[2] + token];
        parity_rope_multi_f32(x, own, p + SECTIONS, SETTINGS);
    } else if (node->op == GGML_OP_ROPE_BACK) {
        parity_rope_back_f32(x, positions + token, SETTINGS);
    } else {
        parity_rope_ext_f32(x, positions + token, SETTINGS);
    }
}

/* A token's heads share their angles, so they go to the kernel together. */
static void rope(const tensor *node, task t) {
    const tensor *from = node->src[0];
    const int64_t k = node->ne[0], heads = node->ne[1], tokens = node->ne[2] * node->ne[3];
    for (int64_t token = share(t, tokens, 0); token < share(t, tokens, 1); token++) {
        place at = place_of(node, token * heads);
        if (has_dense_heads(from) && has_dense_heads(node)) {
            rotate_token(node, at.i2, row_at(from, at), row_at(node, at));
            continue;
        }
        float *all = room_for_floats(t.scratch, SLOT_WORK, heads * k);
        for (at.i1 = 0; at.i1 < heads; at.i1++)
            memcpy(all + at.i1 * k, float_row(from, at, t.scratch, SLOT_X), k * sizeof *all);
        rotate_token(node, at.i2, all, all);
        for (at.i1 = 0; at.i1 < heads; at.i1++) put_float_row(node, at, all + at.i1 * k, t.scratch);
    }
}
const op rope_op = {.accepts = accepts_rope, .tasks = rope_tasks, .run = rope};
