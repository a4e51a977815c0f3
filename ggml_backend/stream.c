/* A ggml backend, which runs one graph at a time. Our threads compute the nodes that we have kernels for, and a backend
 * of llama.cpp's CPU computes the others. */
#include <stdlib.h>

#include "backend.h"

enum { MOST_LEFT_NODES = 64 }; /* that llama.cpp gets in one graph */

typedef struct {
    struct ggml_backend backend; /* first, so that its address is the stream's */
    pool *pool;
    int threads;
    ggml_abort_callback should_stop;
    void *stop_data;
    ggml_backend_t cpu;     /* null in a program that has not loaded llama.cpp's CPU */
    bool is_reference;      /* test-backend-ops wants llama.cpp's own results from the CPU */
    invariance *invariance; /* null without PARITY_BATCH_INVARIANT */
    struct ggml_context *context;
    struct ggml_cgraph *left; /* consecutive nodes that wait for `cpu`; it lies in `context` */
} stream;

static enum ggml_status compute_left_nodes(stream *self) {
    if (!ggml.graph_n_nodes(self->left)) return GGML_STATUS_SUCCESS;
    enum ggml_status status = self->cpu->iface.graph_compute(self->cpu, self->left);
    ggml.graph_clear(self->left);
    return status;
}

static enum ggml_status compute_or_leave(stream *self, tensor *node);

/* Only products and GET_ROWS read a packed matrix as it lies. Any other use of one gets a copy of the rows it needs. */
static enum ggml_status compute_on_unpacked(stream *self, const tensor *node) {
    tensor copy = *node, sources[GGML_MAX_SRC];
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        if (!node->src[i] || !lies_in_packed(node->src[i])) continue;
        sources[i] = unpacked_copy(node->src[i]);
        copy.src[i] = &sources[i];
    }
    enum ggml_status status = compute_or_leave(self, &copy);
    if (status == GGML_STATUS_SUCCESS) status = compute_left_nodes(self);
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (copy.src[i] != node->src[i]) free(sources[i].data);
    return status;
}

static enum ggml_status compute_or_leave(stream *self, tensor *node) {
    if (!self->is_reference && can_compute(node)) {
        enum ggml_status status = compute_left_nodes(self);
        if (status != GGML_STATUS_SUCCESS) return status;
        if (self->invariance) compute_invariant(self->invariance, self->pool, self->threads, node);
        else compute(self->pool, self->threads, node);
        return self->should_stop && self->should_stop(self->stop_data) ? GGML_STATUS_ABORTED : GGML_STATUS_SUCCESS;
    }
    if (!is_stand_in(self->backend.device) || !self->cpu) return GGML_STATUS_FAILED;
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (node->src[i] && lies_in_packed(node->src[i])) return compute_on_unpacked(self, node);
    if (self->invariance && !self->is_reference) {
        say_not_invariant(node, "we have no kernel for it, and llama.cpp's may depend on the batch and the CPU");
        return GGML_STATUS_FAILED;
    }
    if (!self->is_reference) say_left_to_llama(node);
    ggml.graph_add_node(self->left, node);
    return ggml.graph_n_nodes(self->left) < MOST_LEFT_NODES ? GGML_STATUS_SUCCESS : compute_left_nodes(self);
}

static void drop_pool(stream *self) {
    stop_pool(self->pool);
    self->pool = NULL;
}

static enum ggml_status compute_nodes(stream *self, struct ggml_cgraph *graph) {
    tensor **nodes = ggml.graph_nodes(graph);
    for (int i = 0, count = ggml.graph_n_nodes(graph); i < count; i++) {
        if (!is_to_compute(nodes[i])) continue;
        enum ggml_status status = compute_or_leave(self, nodes[i]);
        if (status != GGML_STATUS_SUCCESS) return status;
    }
    return compute_left_nodes(self);
}

static enum ggml_status graph_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    stream *self = (stream *)backend;
    if (self->pool && is_inherited(self->pool)) drop_pool(self);
    if (!self->pool) self->pool = start_pool(self->threads);
    if (!self->invariance) return compute_nodes(self, graph);
    const bool is_possible = begin_invariant_graph(self->invariance, graph);
    const enum ggml_status status = is_possible ? compute_nodes(self, graph) : GGML_STATUS_FAILED;
    end_invariant_graph(self->invariance, status == GGML_STATUS_SUCCESS);
    return status;
}

void set_threads(ggml_backend_t backend, int threads) {
    stream *self = (stream *)backend;
    if (threads < 1) threads = GGML_DEFAULT_N_THREADS;
    if (threads == self->threads) return;
    drop_pool(self);
    self->threads = threads;
    ggml_backend_set_n_threads_t set_on_cpu = host_cpu_function("ggml_backend_set_n_threads");
    if (self->cpu && set_on_cpu) set_on_cpu(self->cpu, threads);
}

void set_abort_callback(ggml_backend_t backend, ggml_abort_callback should_stop, void *data) {
    stream *self = (stream *)backend;
    self->should_stop = should_stop;
    self->stop_data = data;
    ggml_backend_set_abort_callback_t set_on_cpu = host_cpu_function("ggml_backend_set_abort_callback");
    if (self->cpu && set_on_cpu) set_on_cpu(self->cpu, should_stop, data);
}

void set_use_reference(ggml_backend_t backend, bool is_reference) {
    stream *self = (stream *)backend;
    self->is_reference = is_reference;
    void (*set_on_cpu)(ggml_backend_t, bool) = host_cpu_function("ggml_backend_cpu_set_use_ref");
    if (self->cpu && set_on_cpu) set_on_cpu(self->cpu, is_reference);
}

static const char *stream_name(ggml_backend_t backend) { return backend->device->iface.get_name(backend->device); }

static void close_stream(ggml_backend_t backend) {
    stream *self = (stream *)backend;
    drop_pool(self);
    if (self->cpu) self->cpu->iface.free(self->cpu);
    if (self->invariance) stop_invariance(self->invariance);
    ggml.free(self->context);
    free(self);
}

ggml_backend_t open_stream(ggml_backend_dev_t device, const char *parameters) {
    static ggml_guid guid = "parity-x64-bits";
    stream *self = calloc(1, sizeof *self);
    if (!self) return NULL;
    const struct ggml_backend_i functions = {
        .get_name = stream_name, .free = close_stream, .graph_compute = graph_compute};
    self->backend = (struct ggml_backend){&guid, functions, device, NULL};
    self->threads = GGML_DEFAULT_N_THREADS;
    if (is_batch_invariant()) self->invariance = start_invariance();
    const size_t graph_bytes = ggml.graph_overhead_custom(MOST_LEFT_NODES, false);
    self->context = ggml.init((struct ggml_init_params){.mem_size = graph_bytes});
    self->left = ggml.new_graph_custom(self->context, MOST_LEFT_NODES, false);

    ggml_backend_dev_t cpu = host_cpu();
    self->cpu = cpu ? cpu->iface.init_backend(cpu, parameters) : NULL;
    if (self->cpu) {
        /* So that the CPU's own functions, such as the one that attaches a thread pool, work on this backend. */
        self->backend.guid = self->cpu->guid;
        self->backend.context = self->cpu->context;
    }
    return &self->backend;
}
