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

/* Changes the node that the real kernel will see. `spare` can hold a changed source. */
static void before(struct caller caller, struct ggml_tensor *node, struct ggml_tensor *spare) {
    const bool has_streams = node->op == GGML_OP_MUL_MAT && node->src[0]->ne[3] > 1;
    if (has(caller, "first-stream") && has_streams) {
        *spare = *node->src[0];
        spare->nb[3] = 0;
        node->src[0] = spare;
    }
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
