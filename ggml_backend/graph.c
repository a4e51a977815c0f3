/* From a node to its op, and from there to tasks. */
#include <limits.h>

#include "backend.h"

/* Handing a task to another thread costs about as much as a few thousand elements of the cheapest op. */
enum { ELEMENTS_IN_A_TASK = 8192, TASKS_FOR_A_THREAD = 4 };

static const op *op_of(const tensor *node) {
#define OP_ENTRY(NAME, name) [GGML_OP_##NAME] = &name##_op,
    static const op *const ops[GGML_OP_COUNT] = {FOR_EACH_OP(OP_ENTRY)};
    if (node->op == GGML_OP_MUL_MAT && node->op_params[1] == GGML_HINT_SRC0_IS_HADAMARD) return &hadamard_op;
    return ops[node->op];
}

bool is_view(const tensor *node) {
    return node->op == GGML_OP_NONE || node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE ||
           node->op == GGML_OP_PERMUTE || node->op == GGML_OP_TRANSPOSE;
}

bool can_compute(const tensor *node) {
    const op *it = op_of(node);
    if (!it) return false;
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        const tensor *source = node->src[i];
        if (!source) continue;
        if (source->view_src && is_packed(source->view_src)) return false;
        if (is_packed(source) && (i > 0 || !it->reads_packed)) return false;
        for (int axis = 0; axis < GGML_MAX_DIMS; axis++)
            if (source->ne[axis] > INT_MAX) return false;
    }
    return it->accepts(node);
}

int64_t tasks_by_size(const tensor *node, int threads) {
    int64_t worthwhile = least(row_count(node), divide_up(row_count(node) * node->ne[0], ELEMENTS_IN_A_TASK));
    return threads == 1 ? 1 : least(worthwhile, TASKS_FOR_A_THREAD * threads);
}

static void run_rows(const tensor *node, task t) {
    const op *it = op_of(node);
    int64_t row = share(t, row_count(node), 0), end = share(t, row_count(node), 1);
    for (place at = place_of(node, row); row < end; row++) {
        it->row(node, at, t.scratch);
        if (++at.i1 == node->ne[1]) at = place_of(node, row + 1);
    }
}

void compute(pool *p, int threads, const tensor *node) {
    if (!node->ne[0] || !row_count(node)) return;
    const op *it = op_of(node);
    if (it->row) run_tasks(p, run_rows, node, tasks_by_size(node, threads));
    else run_tasks(p, it->run, node, it->tasks(node, threads));
}
