/* What llama.cpp sees: a registry entry with two devices.
 *
 * `Parity_CPU` takes the place of llama.cpp's CPU. It accepts whatever that does, and hands on the nodes that we have
 * no kernel for. llama.cpp treats any other kind of device as having memory of its own, which misleads --fit, and gives
 * it another graph where it lacks an op or a layer. As the CPU we get the same context, graph and threads as x64.
 * `Parity` accepts only what our kernels compute, so it is the one to test. llama.cpp does not choose it by itself. */
#include <unistd.h>

#include "backend.h"

enum { KERNELS_ONLY, STAND_IN, DEVICES };
static struct ggml_backend_device devices[DEVICES];

bool is_stand_in(ggml_backend_dev_t device) { return device == &devices[STAND_IN]; }
static const char *device_name(ggml_backend_dev_t device) { return is_stand_in(device) ? "Parity_CPU" : "Parity"; }
static const char *description(ggml_backend_dev_t device) { return parity_gemm_batch_int8_impl_name(); }

static void get_memory(ggml_backend_dev_t device, size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = *total_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

static enum ggml_backend_dev_type get_type(ggml_backend_dev_t device) { return GGML_BACKEND_DEVICE_TYPE_CPU; }

static void get_props(ggml_backend_dev_t device, struct ggml_backend_dev_props *props) {
    *props = (struct ggml_backend_dev_props){
        .name = device_name(device),
        .description = description(device),
        .type = get_type(device),
        .caps = {.buffer_from_host_ptr = true, .mmap_support = true},
    };
    get_memory(device, &props->memory_free, &props->memory_total);
}

static ggml_backend_buffer_type_t get_buffer_type(ggml_backend_dev_t device) { return ggml.backend_cpu_buffer_type(); }

static ggml_backend_buffer_t buffer_from_host_ptr(ggml_backend_dev_t device, void *memory, size_t size, size_t most) {
    return ggml.backend_cpu_buffer_from_ptr(memory, size);
}

static ggml_backend_buffer_type_t *get_extra_buffer_types(ggml_backend_dev_t device) {
    static ggml_backend_buffer_type_t types[] = {&offered_buffer_type, NULL};
    return types;
}

/* The model loader puts a weight in an empty buffer of each type in turn, and keeps the first that the op accepts. The
 * empty buffers of the fit pass, which hold weights already placed, are marked as such. */
static bool is_on_trial(const tensor *weight) {
    const ggml_backend_buffer_t buffer = weight ? weight->buffer : NULL;
    return buffer && buffer->buft == &offered_buffer_type && buffer->usage != GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

static bool supports_op(ggml_backend_dev_t device, const tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (is_on_trial(node->src[i])) return belongs_in_our_buffer(node->src[i]) && can_compute(node);
    if (is_view(node) || can_compute(node)) return true;
    if (!is_stand_in(device) || lies_in_packed(node)) return false;
    ggml_backend_dev_t cpu = host_cpu();
    return cpu && cpu->iface.supports_op(cpu, node);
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
    if (!strcmp(name, "ggml_backend_cpu_set_use_ref")) return set_use_reference;
    if (!strcmp(name, "ggml_backend_dev_get_extra_bufts")) return get_extra_buffer_types;
    if (!strcmp(name, "ggml_backend_get_features")) return NULL; /* llama.cpp's CPU lists its own */
    return host_cpu_function(name);                              /* thread pools and NUMA */
}

static struct ggml_backend_reg registry = {
    .api_version = GGML_BACKEND_API_VERSION,
    .iface = {registry_name, device_count, get_device, get_proc_address},
};

__attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init(void) {
    if (!meet_host(__builtin_return_address(0))) return NULL;
    const struct ggml_backend_device_i functions = {
        .get_name = device_name, .get_description = description, .get_memory = get_memory, .get_type = get_type,
        .get_props = get_props, .init_backend = open_stream, .get_buffer_type = get_buffer_type,
        .buffer_from_host_ptr = buffer_from_host_ptr, .supports_op = supports_op, .supports_buft = supports_buffer_type,
    };
    for (int i = 0; i < DEVICES; i++) devices[i] = (struct ggml_backend_device){functions, &registry, NULL};
    offered_buffer_type.device = packed_buffer_type.device = &devices[STAND_IN];
    take_the_cpus_place(&devices[STAND_IN]);
    return &registry;
}
