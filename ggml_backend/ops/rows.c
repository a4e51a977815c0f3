/* The ops that make each row from the same row of their sources. */
#include "backend.h"

typedef void one_input(const float *x, float *out, int64_t n);
typedef void two_inputs(const float *x, const float *y, float *out, int64_t n);

static bool is_all_f32(const tensor *node) {
    return is_f32(node) && is_f32(node->src[0]) && is_f32_or_absent(node->src[1]) && has_dense_rows(node);
}

static const float *input(const tensor *node, place at, scratch *s) { return float_row(node->src[0], at, s, SLOT_X); }

static one_input *unary_kernel(const tensor *node) {
#define UNARY_KERNEL(NAME, name) [GGML_UNARY_OP_##NAME] = parity_##name##_f32,
    static one_input *const kernels[GGML_UNARY_OP_COUNT] = {FOR_EACH_UNARY(UNARY_KERNEL)};
    const unsigned kind = node->op_params[0];
    if (node->op == GGML_OP_UNARY) return kind < GGML_UNARY_OP_COUNT ? kernels[kind] : NULL;
    if (node->op == GGML_OP_LOG) return parity_log_f32;
    return node->op == GGML_OP_SQR ? parity_sqr_f32 : parity_sqrt_f32;
}

static bool accepts_unary(const tensor *node) { return is_all_f32(node) && unary_kernel(node); }
static void unary(const tensor *node, place at, scratch *s) {
    unary_kernel(node)(input(node, at, s), row_at(node, at), node->ne[0]);
}
const op unary_op = {.accepts = accepts_unary, .row = unary};

static bool accepts_binary(const tensor *node) {
    return is_float(node) && is_float(node->src[0]) && is_float(node->src[1]);
}

static void binary(const tensor *node, place at, scratch *s) {
    static two_inputs *const kernels[] = {[GGML_OP_ADD] = parity_add_f32, [GGML_OP_SUB] = parity_sub_f32,
                                          [GGML_OP_MUL] = parity_mul_f32, [GGML_OP_DIV] = parity_div_f32};
    const tensor *other = node->src[1];
    const int64_t k = node->ne[0];
    const float *y = float_row(other, wrapped(other, at), s, SLOT_Y);
    if (other->ne[0] < k) {
        float *repeated = room_for_floats(s, SLOT_WORK, k);
        copy_strided(repeated, other->ne[0] * sizeof *y, y, 0, other->ne[0] * sizeof *y, k / other->ne[0]);
        y = repeated;
    }
    float *out = float_row_to_write(node, at, s);
    kernels[node->op](input(node, at, s), y, out, k);
    put_float_row(node, at, out, s);
}
const op binary_op = {.accepts = accepts_binary, .row = binary};

#define GLU_KERNEL(NAME, name) [GGML_GLU_OP_##NAME] = parity_##name##_f32,
static two_inputs *const PLAIN_GLUS[GGML_GLU_OP_COUNT] = {FOR_EACH_PLAIN_GLU(GLU_KERNEL)};

static bool accepts_glu(const tensor *node) {
    const unsigned kind = node->op_params[0], is_swapped = node->op_params[1];
    const bool has_alpha = node->op_params[2], has_limit = node->op_params[3];
    if (!is_all_f32(node) || kind >= GGML_GLU_OP_COUNT || is_swapped > 1) return false;
    if (kind == GGML_GLU_OP_SWIGLU_OAI) return true;
    if (kind == GGML_GLU_OP_SWIGLU_CLAMP) return !has_alpha;
    return PLAIN_GLUS[kind] && !has_alpha && !has_limit;
}

static void glu(const tensor *node, place at, scratch *s) {
    const int64_t k = node->ne[0];
    const int kind = node->op_params[0], is_swapped = node->op_params[1];
    const float alpha = float_param(node, 2), limit = float_param(node, 3), *gate = input(node, at, s), *up;
    if (node->src[1]) up = float_row(node->src[1], at, s, SLOT_Y);
    else if (is_swapped) up = gate, gate += k;
    else up = gate + k;
    float *out = row_at(node, at);
    if (kind == GGML_GLU_OP_SWIGLU_OAI) parity_swiglu_oai_f32(gate, up, out, k, alpha, limit);
    else if (kind == GGML_GLU_OP_SWIGLU_CLAMP) parity_swiglu_clamp_f32(gate, up, out, k, limit);
    else PLAIN_GLUS[kind](gate, up, out, k);
}
const op glu_op = {.accepts = accepts_glu, .row = glu};

static void scale(const tensor *node, place at, scratch *s) {
    parity_scale_f32(input(node, at, s), row_at(node, at), node->ne[0], float_param(node, 0), float_param(node, 1));
}
const op scale_op = {.accepts = is_all_f32, .row = scale};

static void clamp(const tensor *node, place at, scratch *s) {
    parity_clamp_f32(input(node, at, s), row_at(node, at), node->ne[0], float_param(node, 0), float_param(node, 1));
}
const op clamp_op = {.accepts = is_all_f32, .row = clamp};

static void sum_rows(const tensor *node, place at, scratch *s) {
    const int64_t k = node->src[0]->ne[0];
    if (node->op == GGML_OP_MEAN) parity_mean_f32(input(node, at, s), row_at(node, at), 1, k);
    else parity_sum_rows_f32(input(node, at, s), row_at(node, at), 1, k);
}
const op sum_rows_op = {.accepts = is_all_f32, .row = sum_rows};

static bool accepts_argmax(const tensor *node) { return is_f32(node->src[0]) && is_i32(node) && has_dense_rows(node); }

/* The node's one row has a place for each row of its source. */
static void argmax(const tensor *node, place at, scratch *s) {
    int32_t *places = row_at(node, at);
    for (int64_t row = 0; row < node->ne[0]; row++)
        parity_argmax_f32(input(node, (place){row, 0, 0}, s), places + row, 1, node->src[0]->ne[0]);
}
const op argmax_op = {.accepts = accepts_argmax, .row = argmax};

static bool accepts_sort(const tensor *node) {
    const int order = node->op_params[0];
    return is_f32(node->src[0]) && is_i32(node) && (order == GGML_SORT_ORDER_ASC || order == GGML_SORT_ORDER_DESC);
}
static void sort(const tensor *node, place at, scratch *s) {
    const int k = node->src[0]->ne[0];
    if (node->op == GGML_OP_TOP_K) parity_top_k_f32(input(node, at, s), row_at(node, at), 1, k, node->ne[0]);
    else parity_argsort_f32(input(node, at, s), row_at(node, at), 1, k, node->op_params[0]);
}
const op sort_op = {.accepts = accepts_sort, .row = sort};

static bool accepts_hadamard(const tensor *node) {
    if (!is_f32(node) || !has_known_precisions(node)) return false;
    return is_float(node->src[1]) && node->ne[0] == node->src[1]->ne[0] && !(node->ne[0] & (node->ne[0] - 1));
}
static void hadamard(const tensor *node, place at, scratch *s) {
    parity_hadamard_f32(float_row(node->src[1], at, s, SLOT_X), row_at(node, at), 1, node->ne[0]);
}
const op hadamard_op = {.accepts = accepts_hadamard, .row = hadamard};

/* A row's sum waits on itself, so the kernels do best with many rows at once. */
static void norm(const tensor *node, task t) {
    const int64_t k = node->ne[0], begin = share(t, row_count(node), 0), end = share(t, row_count(node), 1);
    const int64_t step = is_dense(node) && is_dense(node->src[0]) ? end - begin : 1;
    const float eps = float_param(node, 0);
    for (int64_t row = begin; row < end; row += step) {
        const float *x = input(node, place_of(node, row), t.scratch);
        float *out = row_at(node, place_of(node, row));
        if (node->op == GGML_OP_RMS_NORM) parity_rms_norm_f32(x, NULL, out, step, k, eps);
        else if (node->op == GGML_OP_NORM) parity_layer_norm_f32(x, NULL, NULL, out, step, k, eps);
        else parity_l2_norm_f32(x, out, step, k, eps);
    }
}
const op norm_op = {.accepts = is_all_f32, .tasks = tasks_by_size, .run = norm};
