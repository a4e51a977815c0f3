/* Matrix products. A task takes some tokens and some rows, and quantizes those tokens for itself: that costs less than
 * another hand-off between the threads. */
#include "backend.h"

enum {
    ROW_STEP = 64,        /* the kernels waste no work on ranges that start at a multiple of this */
    TOKENS_IN_A_TASK = 64,
    PLAIN_ROWS = 1024,    /* that go through scratch at once */
    LEAST_TASK_BYTES = 32 << 10, /* of weights, over all of a task's tokens */
    MOST_TASK_BYTES = 1 << 20,   /* of weights, so that a slow thread holds up little */
};

typedef struct { int64_t begin, end; } range;

/* Places in the node's parameters. */
enum { SUM_PRECISION, HINT, UNUSED, ACTIVATION_PRECISION };

/* These allow a device to be less precise, and llama.cpp's CPU ignores them. */
static bool is_known_precision(int precision) {
    return precision == GGML_PREC_UNDEFINED || precision == GGML_PREC_F32 || precision == GGML_PREC_BF16 ||
           precision == GGML_PREC_F16 || precision == GGML_PREC_Q8 || precision == GGML_PREC_Q4;
}

bool has_known_precisions(const tensor *product) {
    const int32_t *parameters = product->op_params;
    return is_known_precision(parameters[SUM_PRECISION]) && is_known_precision(parameters[ACTIVATION_PRECISION]) &&
           !parameters[UNUSED];
}

static bool accepts_product(const tensor *node) {
    if (node->op_params[HINT] != GGML_HINT_NONE || !has_known_precisions(node)) return false;
    if (node->src[2] && !is_i32(node->src[2])) return false;
    const tensor *w = node->src[0], *x = node->src[1];
    const type_kernels *type = &TYPES[w->type];
    if (!(type->gemm || type->float_gemm) || !has_dense_rows(w) || !is_f32(node) || !is_dense(node)) return false;
    return is_f32(x) || x->type == type->activations || (is_float(x) && type->activations == GGML_TYPE_F32);
}

static size_t activation_bytes(const tensor *w) { return bytes_of(TYPES[w->type].activations, w->ne[0]); }

static void convert_token(const tensor *node, place at, void *to, scratch *s) {
    const tensor *w = node->src[0], *x = node->src[1];
    const enum ggml_type wanted = TYPES[w->type].activations;
    if (x->type == wanted) memcpy(to, raw_row(x, at, s, SLOT_X), activation_bytes(w));
    else TYPES[wanted].narrow(float_row(x, at, s, SLOT_X), to, x->ne[0]);
}

/* Writes some columns of C[tokens, all the rows of w], for the matrix (i2, i3) of w. */
static void multiply(const tensor *w, int64_t i2, int64_t i3, range rows, const void *A, int tokens, float *C,
                     scratch *s) {
    const type_kernels *type = &TYPES[w->type];
    const int K = w->ne[0], N = w->ne[1];
    if (is_packed(w)) {
        void *workspace = room(s, SLOT_WORK, type->workspace_size(tokens, K));
        type->gemm_packed(A, packed_matrix(w, i2, i3), NULL, C, tokens, N, K, rows.begin, rows.end, workspace);
        return;
    }
    const size_t row_bytes = bytes_of(w->type, K);
    for (int64_t first = rows.begin, count; (count = least(PLAIN_ROWS, rows.end - first)) > 0; first += count) {
        const void *B = row_at(w, (place){first, i2, i3});
        float *part = room_for_floats(s, SLOT_WORK, tokens * count);
        if (type->float_gemm) {
            type->float_gemm(A, B, NULL, part, tokens, count, K, activation_bytes(w), w->nb[1]);
        } else if (w->nb[1] == row_bytes) {
            type->gemm(A, B, NULL, part, tokens, count, K);
        } else {
            void *gathered = room(s, SLOT_WEIGHTS, count * row_bytes);
            copy_strided(gathered, row_bytes, B, w->nb[1], row_bytes, count);
            type->gemm(A, gathered, NULL, part, tokens, count, K);
        }
        copy_strided(C + first, N * sizeof *C, part, count * sizeof *C, count * sizeof *C, tokens);
    }
}

/* Into how many ranges to cut the rows, when there are `batches` of so many tokens that each need them all. */
static int64_t row_parts(const tensor *w, int64_t batches, int64_t tokens, int threads) {
    const int64_t bytes = bytes_of(w->type, w->ne[0]) * w->ne[1];
    if (threads == 1 || batches % threads == 0 || batches >= 4 * threads) return 1;
    int64_t parts = threads * divide_up(bytes + 1, threads * (int64_t)MOST_TASK_BYTES);
    if (tokens > 1) parts = least(parts, divide_up(4 * threads, batches)); /* each part quantizes them again */
    return least(parts, least(divide_up(w->ne[1], ROW_STEP), bytes * tokens / LEAST_TASK_BYTES + 1));
}

static range rows_of_part(const tensor *w, int64_t part, int64_t parts) {
    const int64_t steps = divide_up(w->ne[1], ROW_STEP);
    return (range){divide_up(steps * part, parts) * ROW_STEP,
                   least(divide_up(steps * (part + 1), parts) * ROW_STEP, w->ne[1])};
}

static int64_t batches_in_a_matrix(const tensor *node) { return divide_up(node->ne[1], TOKENS_IN_A_TASK); }
static int64_t batch_count(const tensor *node) { return batches_in_a_matrix(node) * node->ne[2] * node->ne[3]; }

static int64_t mul_mat_tasks(const tensor *node, int threads) {
    return batch_count(node) *
           row_parts(node->src[0], batch_count(node), least(node->ne[1], TOKENS_IN_A_TASK), threads);
}

static void mul_mat(const tensor *node, task t) {
    const tensor *w = node->src[0];
    const int64_t parts = t.count / batch_count(node), batch = t.index / parts, batches = batches_in_a_matrix(node);
    const task among_tokens = {.index = batch % batches, .count = batches};
    const place first = {share(among_tokens, node->ne[1], 0), batch / batches % node->ne[2],
                         batch / batches / node->ne[2]};
    const int tokens = share(among_tokens, node->ne[1], 1) - first.i1;
    const size_t bytes = activation_bytes(w);
    char *A = room(t.scratch, SLOT_ACTIVATIONS, tokens * bytes);
    for (int i = 0; i < tokens; i++)
        convert_token(node, (place){first.i1 + i, first.i2, first.i3}, A + i * bytes, t.scratch);
    multiply(w, first.i2 / (node->ne[2] / w->ne[2]), first.i3 / (node->ne[3] / w->ne[3]),
             rows_of_part(w, t.index % parts, parts), A, tokens, row_at(node, first), t.scratch);
}
const op mul_mat_op = {.accepts = accepts_product, .tasks = mul_mat_tasks, .run = mul_mat, .reads_packed = true};

/* ---- Experts. The node's row (slot, token) is that token times the expert which the slot names ---- */

static int32_t expert_at(const tensor *node, place at) {
    const tensor *ids = node->src[2];
    int32_t expert = *(const int32_t *)((const char *)ids->data + at.i1 * ids->nb[0] + at.i2 * ids->nb[1]);
    if (expert < NO_EXPERT || expert >= node->src[0]->ne[2]) fail(node, "an expert's id is out of range");
    return expert;
}

/* For a lone token a task takes one slot, and otherwise all the slots of one expert, or those of none. */
static bool goes_by_slot(const tensor *node) { return node->ne[2] == 1; }
static int64_t expert_batches(const tensor *node) { return goes_by_slot(node) ? node->ne[1] : node->src[0]->ne[2] + 1; }

static int64_t mul_mat_id_tasks(const tensor *node, int threads) {
    const int64_t tokens = divide_up(row_count(node), expert_batches(node));
    return expert_batches(node) * row_parts(node->src[0], expert_batches(node), tokens, threads);
}

static void multiply_slots(const tensor *node, int32_t expert, range rows, const place *slots, int count, scratch *s) {
    const tensor *w = node->src[0];
    const size_t bytes = activation_bytes(w), out_bytes = (rows.end - rows.begin) * sizeof(float);
    if (expert == NO_EXPERT) {
        for (int i = 0; i < count; i++) memset((float *)row_at(node, slots[i]) + rows.begin, 0, out_bytes);
        return;
    }
    char *A = room(s, SLOT_ACTIVATIONS, count * bytes);
    float *C = room_for_floats(s, SLOT_OUT, count * w->ne[1]);
    for (int i = 0; i < count; i++) convert_token(node, wrapped(node->src[1], slots[i]), A + i * bytes, s);
    multiply(w, expert, 0, rows, A, count, C, s);
    for (int i = 0; i < count; i++)
        memcpy((float *)row_at(node, slots[i]) + rows.begin, C + i * w->ne[1] + rows.begin, out_bytes);
}

static void mul_mat_id(const tensor *node, task t) {
    const int64_t parts = t.count / expert_batches(node), batch = t.index / parts;
    const range rows = rows_of_part(node->src[0], t.index % parts, parts);
    place slots[TOKENS_IN_A_TASK] = {{batch, 0, 0}};
    if (goes_by_slot(node)) {
        multiply_slots(node, expert_at(node, slots[0]), rows, slots, 1, t.scratch);
        return;
    }
    const int32_t expert = NO_EXPERT + batch;
    int count = 0;
    for (place at = {0}; at.i2 < node->ne[2]; at.i2++) {
        for (at.i1 = 0; at.i1 < node->ne[1]; at.i1++) {
            if (expert_at(node, at) == expert) slots[count++] = at;
            if (count == TOKENS_IN_A_TASK) multiply_slots(node, expert, rows, slots, count, t.scratch), count = 0;
        }
    }
    if (count) multiply_slots(node, expert, rows, slots, count, t.scratch);
}
const op mul_mat_id_op = {
    .accepts = accepts_product, .tasks = mul_mat_id_tasks, .run = mul_mat_id, .reads_packed = true};
