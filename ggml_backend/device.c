/* What llama.cpp sees: a registry entry, two devices and their backends.
 *
 * `Parity` calls itself an integrated GPU, because llama.cpp turns flash attention off unless the device that runs it
 * also owns the layer. It works in the CPU's own buffers, so an op that it leaves to llama.cpp costs no copy.
 * Some weights llama.cpp keeps from a GPU: the token embedding, which many models also use as their output matrix, and
 * any that the user overrides. `Parity_weights` is an accelerator that claims those for the packed buffer. So a tied
 * embedding is stored once, and none is repacked for llama.cpp's own kernels. */
#include <stdlib.h>
#include <unistd.h>

#include "backend.h"

enum { MAIN_DEVICE, WEIGHTS_DEVICE, DEVICES };
static struct ggml_backend_device devices[DEVICES];

typedef struct {
    struct ggml_backend backend;
    pool *pool;
    int threads;
    ggml_abort_callback should_stop;
    void *stop_data;
} stream;

static bool is_main(ggml_backend_dev_t device) { return device == &devices[MAIN_DEVICE]; }
static const char *device_name(ggml_backend_dev_t device) { return is_main(device) ? "Parity" : "Parity_weights"; }
static const char *backend_name(ggml_backend_t backend) { return device_name(backend->device); }

static void free_backend(ggml_backend_t backend) {
    stream *self = backend->context;
    stop_pool(self->pool);
    free(self);
}

static enum ggml_status graph_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    stream *self = backend->context;
    if (!self->pool) self->pool = start_pool(self->threads);
    tensor **nodes = ggml.graph_nodes(graph);
    for (int i = 0, count = ggml.graph_n_nodes(graph); i < count; i++) {
        if (is_view(nodes[i]) || !(nodes[i]->flags & GGML_TENSOR_FLAG_COMPUTE)) continue;
        if (!can_compute(nodes[i])) return GGML_STATUS_FAILED;
        compute(self->pool, self->threads, nodes[i]);
        if (self->should_stop && self->should_stop(self->stop_data)) return GGML_STATUS_ABORTED;
    }
    return GGML_STATUS_SUCCESS;
}

static void set_threads(ggml_backend_t backend, int threads) {
    stream *self = backend->context;
    if (threads < 1) threads = GGML_DEFAULT_N_THREADS;
    if (threads == self->threads) return;
    stop_pool(self->pool);
    self->pool = NULL;
    self->threads = threads;
}

static void set_abort_callback(ggml_backend_t backend, ggml_abort_callback should_stop, void *data) {
    stream *self = backend->context;
    self->should_stop = should_stop;
    self->stop_data = data;
}

static ggml_backend_t init_backend(ggml_backend_dev_t device, const char *parameters) {
    static ggml_guid guid = "parity-x64-bits";
    stream *self = calloc(1, sizeof *self);
    if (!self) return NULL;
    const struct ggml_backend_i functions = {
        .get_name = backend_name, .free = free_backend, .graph_compute = graph_compute};
    self->backend = (struct ggml_backend){&guid, functions, device, self};
    self->threads = GGML_DEFAULT_N_THREADS;
    return &self->backend;
}

static const char *description(ggml_backend_dev_t device) { return parity_gemm_batch_int8_impl_name(); }

static void get_memory(ggml_backend_dev_t device, size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = *total_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

static enum ggml_backend_dev_type get_type(ggml_backend_dev_t device) {
    return is_main(device) ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

/* It claims no support for mmap, since the mapped file would be a second copy of the weights. */
static void get_props(ggml_backend_dev_t device, struct ggml_backend_dev_props *props) {
    *props = (struct ggml_backend_dev_props){.name = device_name(device), .description = description(device),
                                             .type = get_type(device)};
    get_memory(device, &props->memory_free, &props->memory_total);
}

static ggml_backend_buffer_type_t get_buffer_type(ggml_backend_dev_t device) {
    return is_main(device) ? ggml.backend_cpu_buffer_type() : &packed_buffer_type;
}

static ggml_backend_buffer_type_t *get_extra_buffer_types(ggml_backend_dev_t device) {
    static ggml_backend_buffer_type_t types[] = {&packed_buffer_type, NULL};
    return is_main(device) ? types : types + 1;
}

/* The model loader puts a weight in an empty buffer of each type in turn, and keeps the first that the op accepts. */
static bool is_offered_unpacked(const tensor *weight) {
    return weight && is_packable(weight) && weight->buffer && !weight->buffer->size && !is_packed(weight);
}

static bool supports_op(ggml_backend_dev_t device, const tensor *node) {
    if (!is_main(device)) return node->src[0] && is_packed(node->src[0]) && can_compute(node);
    if (is_view(node)) return true;
    if (can_compute(node)) return !is_offered_unpacked(node->src[0]);
    say_left_to_llama(node);
    return false;
}

static bool supports_buffer_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    return type == &packed_buffer_type || (type->iface.is_host && type->iface.is_host(type));
}

static const char *registry_name(ggml_backend_reg_t registry) { return "Parity"; }
static size_t device_count(ggml_backend_reg_t registry) { return DEVICES; }
static ggml_backend_dev_t get_device(ggml_backend_reg_t registry, size_t index) { return &devices[index]; }

static void *get_proc_address(ggml_backend_reg_t registry, const char *name) {
    if (!strcmp(name, "ggml_backend_set_n_threads")) return set_threads;
    if (!strcmp(name, "ggml_backend_set_abort_callback")) return set_abort_callback;
    if (!strcmp(name, "ggml_backend_dev_get_extra_bufts")) return get_extra_buffer_types;
    return NULL;
}

__attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init(void) {
    static struct ggml_backend_reg registry = {
        .api_version = GGML_BACKEND_API_VERSION,
        .iface = {registry_name, device_count, get_device, get_proc_address},
    };
    if (!meet_host(__builtin_return_address(0))) return NULL;
    const struct ggml_backend_device_i functions = {
        .get_name = device_name, .get_description = description, .get_memory = get_memory, .get_type = get_type,
        .get_props = get_props, .init_backend = init_backend, .get_buffer_type = get_buffer_type,
        .supports_op = supports_op, .supports_buft = supports_buffer_type,
    };
    for (int i = 0; i < DEVICES; i++) devices[i] = (struct ggml_backend_device){functions, &registry, NULL};
    packed_buffer_type.device = &devices[MAIN_DEVICE];
    return &registry;
}
