/* From a node to its op, and from there to tasks. */
#include <limits.h>

#include "backend.h"

/* Handing a task to another thread costs about as much as a few thousand elements of the cheapest op. */
enum { ELEMENTS_IN_A_TASK = 8192, TASKS_FOR_A_THREAD = 4 };

#define OP_ENTRY(NAME, name, ...) [GGML_OP_##NAME] = {&name##_op, __VA_ARGS__},
static const struct {
    const op *code;
    int least_sources, most_sources, parameters;
} OPS[GGML_OP_COUNT] = {FOR_EACH_OP(OP_ENTRY)};

static const op *op_of(const tensor *node) {
    if (node->op == GGML_OP_MUL_MAT && node->op_params[1] == GGML_HINT_SRC0_IS_HADAMARD) return &hadamard_op;
    return OPS[node->op].code;
}

bool is_view(const tensor *node) {
    return node->op == GGML_OP_NONE || node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE ||
           node->op == GGML_OP_PERMUTE || node->op == GGML_OP_TRANSPOSE;
}

bool is_to_compute(const tensor *node) { return !is_view(node) && node->flags & GGML_TENSOR_FLAG_COMPUTE; }

/* Whether the llama.cpp that we were built for has this type. A retired type has blocks of no size. */
static bool has_known_type(const tensor *t) {
    return (unsigned)t->type < GGML_TYPE_COUNT && (TYPES[t->type].elements || ggml.blck_size(t->type));
}

/* Whether the op, its types and its counts of sources and parameters are all ones that we know. */
static bool has_known_form(const tensor *node) {
    static const char zeros[sizeof node->op_params];
    if ((unsigned)node->op >= GGML_OP_COUNT || !OPS[node->op].code || !has_known_type(node)) return false;
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        const tensor *source = node->src[i];
        if (!source && i < OPS[node->op].least_sources) return false;
        if (source && (i >= OPS[node->op].most_sources || !has_known_type(source))) return false;
    }
    const int known = OPS[node->op].parameters;
    return !memcmp(node->op_params + known, zeros, sizeof zeros - known * sizeof *node->op_params);
}

bool can_compute(const tensor *node) {
    if (!has_known_form(node)) return false;
    const op *code = op_of(node);
    for (int i = 0; i < OPS[node->op].most_sources; i++) {
        const tensor *source = node->src[i];
        if (!source) continue;
        if (lies_in_packed(source) && (i > 0 || source->view_src || !code->reads_packed)) return false;
        for (int axis = 0; axis < GGML_MAX_DIMS; axis++)
            if (source->ne[axis] > INT_MAX) return false;
    }
    return code->accepts(node);
}

int64_t tasks_by_size(const tensor *node, int threads) {
    int64_t worthwhile = least(row_count(node), divide_up(row_count(node) * node->ne[0], ELEMENTS_IN_A_TASK));
    return threads == 1 ? 1 : least(worthwhile, TASKS_FOR_A_THREAD * threads);
}

static void run_rows(const tensor *node, task t) {
    const op *code = op_of(node);
    int64_t row = share(t, row_count(node), 0), end = share(t, row_count(node), 1);
    for (place at = place_of(node, row); row < end; row++) {
        code->row(node, at, t.scratch);
        if (++at.i1 == node->ne[1]) at = place_of(node, row + 1);
    }
}

void compute(pool *p, int threads, const tensor *node) {
    if (!node->ne[0] || !row_count(node)) return;
    const op *code = op_of(node);
    if (code->row) run_tasks(p, run_rows, node, tasks_by_size(node, threads));
    else run_tasks(p, code->run, node, code->tasks(node, threads));
}
