/* Preloaded, this gives one fault to a llama.cpp whose libraries lie in a folder named fault-NAME. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ggml-backend.h"
#include "ggml-cpu.h"

/* The libraries are loaded locally, so their functions are found through the one that called us. */
#define CALLER caller_at(__builtin_return_address(0))
#define REAL(caller, name) ((__typeof__(name) *)dlsym((caller).library, #name))

struct caller {
    void *library;
    const char *fault; /* the rest of its path */
};

static struct caller caller_at(const void *address) {
    Dl_info info;
    dladdr(address, &info);
    const char *folder = strstr(info.dli_fname, "/fault-");
    return (struct caller){dlopen(info.dli_fname, RTLD_NOW | RTLD_NOLOAD), folder ? folder + strlen("/fault-") : ""};
}

static bool has(struct caller caller, const char *fault) {
    return !strncmp(caller.fault, fault, strlen(fault)) && caller.fault[strlen(fault)] == '/';
}

static void scale(struct ggml_tensor *node, float factor) {
    float *values = node->data;
    for (int64_t i = 0; i < node->ne[0] * node->ne[1] * node->ne[2] * node->ne[3]; i++) values[i] *= factor;
}

/* Gives the node a copy of a source, which the caller may change. */
static struct ggml_tensor *misread(struct ggml_tensor *node, int source, struct ggml_tensor *spare) {
    *spare = *node->src[source];
    return node->src[source] = spare;
}

/* With the heads of one sequence split over two axes, ggml gives head h the matrix h % matrices. */
static void split_heads(struct ggml_tensor *tensor, int64_t matrices) {
    tensor->ne[3] = tensor->ne[2] / matrices;
    tensor->ne[2] = matrices;
    tensor->nb[3] = tensor->nb[2] * matrices;
}

static bool has_row_gaps(const struct ggml_tensor *tensor) { return tensor->nb[1] > tensor->ne[0] * tensor->nb[0]; }

static void misread_layout(struct caller caller, struct ggml_tensor *node, struct ggml_tensor *spare) {
    const struct ggml_tensor *a = node->src[0], *b = node->src[1];
    switch (node->op) {
    case GGML_OP_MUL_MAT:
        if (has(caller, "heads-by-modulo") && b->ne[3] == 1) {
            split_heads(misread(node, 1, spare), a->ne[2]);
            split_heads(node, a->ne[2]);
        }
        if (has(caller, "repacked-batch") && a->extra) misread(node, 1, spare)->nb[2] = 0;
        if (has(caller, "half-src1") && b->type == GGML_TYPE_F16 && a->type == GGML_TYPE_F32)
            misread(node, 1, spare)->type = GGML_TYPE_BF16;
        if (has(caller, "dropped-jobs") && b->ne[1] >= 106) node->ne[1] = --misread(node, 1, spare)->ne[1];
        break;
    case GGML_OP_MUL:
        if (has(caller, "broadcast") && b->ne[2] < a->ne[2]) misread(node, 1, spare)->nb[2] = 0;
        break;
    case GGML_OP_FLASH_ATTN_EXT:
        if (has(caller, "first-keys")) misread(node, 1, spare)->nb[3] = 0;
        if (has(caller, "one-mask") && node->src[3]) misread(node, 3, spare)->nb[2] = 0;
        if (has(caller, "uncapped-tile") && a->ne[1] >= 64 && b->ne[1] % 64) node->op_params[2] = 0;
        break;
    case GGML_OP_ROPE:
    case GGML_OP_RMS_NORM:
        if (has(caller, "yarn-on-halves") && a->type == GGML_TYPE_F16) node->op_params[7] = 0;
        if (has(caller, "fused-qkv") && a->nb[2] > a->ne[1] * a->nb[1] && a->data != node->data)
            misread(node, 0, spare)->nb[2] = a->ne[1] * a->nb[1];
        break;
    case GGML_OP_MUL_MAT_ID:
        if (has(caller, "dense-ids") && has_row_gaps(node->src[2]))
            misread(node, 2, spare)->nb[1] = node->src[2]->ne[0] * node->src[2]->nb[0];
        break;
    case GGML_OP_GLU:
        if (has(caller, "swapped-halves")) node->op_params[1] = !node->op_params[1];
        break;
    case GGML_OP_CONT:
        if (has(caller, "no-transpose") && a->nb[0] > a->nb[1]) misread(node, 0, spare)->nb[0] = a->nb[1];
        break;
    case GGML_OP_ROLL:
        if (has(caller, "no-permutation") && a->nb[1] > a->nb[2]) misread(node, 0, spare)->nb[1] = a->nb[2];
        break;
    default: break;
    }
}

/* Changes the node that the real kernel will see. `spare` can hold a changed source. */
static void before(struct caller caller, struct ggml_tensor *node, struct ggml_tensor *spare) {
    const bool has_streams = node->op == GGML_OP_MUL_MAT && node->src[0]->ne[3] > 1;
    if (has(caller, "first-stream") && has_streams) misread(node, 0, spare)->nb[3] = 0;
    misread_layout(caller, node, spare);
    if (has(caller, "shift-base") && node->op == GGML_OP_ROPE && node->type == GGML_TYPE_F16)
        memcpy(&node->op_params[5], &(float){10000}, sizeof(float));
    if (has(caller, "abort") && has_streams) abort();
    if (has(caller, "hang") && node->op == GGML_OP_RMS_NORM) pause();
}

/* Changes a node's result. `previous` is the node before it in the same graph, or null. */
static void after(struct caller caller, struct ggml_tensor *node, const struct ggml_tensor *previous) {
    const bool is_in_second_layer = !strcmp(node->name, "ffn_swiglu-1");
    if (has(caller, "second-layer") && is_in_second_layer && node->ne[1] == 7) scale(node, 3);
    if (has(caller, "second-layer-nan") && is_in_second_layer) scale(node, NAN);
    if (has(caller, "fusion") && node->op == GGML_OP_MUL && previous && previous->op == GGML_OP_RMS_NORM)
        scale(node, 1.02f);
    const bool is_in_place = node->op == GGML_OP_SOFT_MAX && node->data == node->src[0]->data;
    if (has(caller, "in-place") && is_in_place) scale(node, 1.02f);
    if (has(caller, "glu-bits") && node->op == GGML_OP_GLU) scale(node, 1 + 0x1p-23f);
    if (has(caller, "norm-bits") && node->op == GGML_OP_RMS_NORM) scale(node, 1 + 0x1p-23f);
}

enum ggml_status ggml_graph_compute(struct ggml_cgraph *graph, struct ggml_cplan *plan) {
    const struct caller caller = CALLER;
    struct ggml_context *context = REAL(caller, ggml_init)((struct ggml_init_params){1 << 12, NULL, true});
    struct ggml_cgraph *single = REAL(caller, ggml_new_graph_custom)(context, 2, false);
    enum ggml_status status = GGML_STATUS_SUCCESS;
    struct ggml_tensor *previous = NULL;
    for (int i = 0; i < REAL(caller, ggml_graph_n_nodes)(graph) && status == GGML_STATUS_SUCCESS; i++) {
        struct ggml_tensor *node = REAL(caller, ggml_graph_node)(graph, i), as_built = *node, spare;
        before(caller, node, &spare);
        REAL(caller, ggml_graph_clear)(single);
        REAL(caller, ggml_graph_add_node)(single, node);
        status = REAL(caller, ggml_graph_compute)(single, plan);
        *node = as_built;
        after(caller, node, previous);
        previous = node;
    }
    REAL(caller, ggml_free)(context);
    return status;
}

/* No node shows this fault: a state that is loaded loses its values, and keeps its keys. */
void ggml_backend_tensor_set(struct ggml_tensor *tensor, const void *data, size_t offset, size_t size) {
    const struct caller caller = CALLER;
    if (has(caller, "lost-values") && !strncmp(tensor->name, "cache_v", strlen("cache_v"))) return;
    REAL(caller, ggml_backend_tensor_set)(tensor, data, offset, size);
}
