/* Uses our backend through ggml alone, and aborts where it does wrong.
 *
 *   ggml_client CHECK TYPE LIBRARY...    loads the libraries in that order */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ggml-alloc.h"
#include "ggml-backend-impl.h"

typedef struct ggml_tensor tensor;
enum { K = 512, MOST_ROWS_IN_A_GROUP = 64 };

static struct ggml_context *new_context(void) { return ggml_init((struct ggml_init_params){1 << 20, NULL, true}); }

static void *function_of(ggml_backend_dev_t device, const char *name) {
    return ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), name);
}

/* Small enough that no scale of a block is infinite or a NaN. */
static char *random_bytes(size_t size) {
    char *bytes = malloc(size);
    for (size_t i = 0; i < size; i++) bytes[i] = rand() % 64;
    return bytes;
}

static tensor *new_weight(enum ggml_type type, int rows, int matrices, bool is_packed) {
    ggml_backend_dev_t device = ggml_backend_dev_by_name("Parity");
    ggml_backend_dev_get_extra_bufts_t extra_types = function_of(device, "ggml_backend_dev_get_extra_bufts");
    struct ggml_context *context = new_context();
    tensor *weight = ggml_new_tensor_3d(context, type, K, rows, matrices);
    ggml_backend_buffer_type_t buffer_type = is_packed ? extra_types(device)[0] : ggml_backend_cpu_buffer_type();
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type);
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    GGML_ASSERT(ggml_backend_buffer_is_host(weight->buffer) != is_packed);
    return weight;
}

static void assert_reads(const tensor *weight, const char *wanted, size_t offset, size_t size) {
    char *got = malloc(size);
    ggml_backend_tensor_get(weight, got, offset, size);
    GGML_ASSERT(!memcmp(got, wanted + offset, size));
    free(got);
}

static void any_range_reads_back(enum ggml_type type) {
    tensor *weight = new_weight(type, 75, 3, true);
    const size_t total = ggml_nbytes(weight);
    char *wanted = random_bytes(total);
    ggml_backend_tensor_set(weight, wanted, 0, total);
    for (int trial = 0; trial < 200; trial++) {
        const size_t unit = trial % 2 ? weight->nb[1] : 1, units = total / unit, first = rand() % units;
        const size_t offset = first * unit, size = (1 + rand() % (units - first) / (trial % 3 ? 1 : 100)) * unit;
        assert_reads(weight, wanted, offset, size);
        memcpy(wanted + offset, random_bytes(size), size);
        ggml_backend_tensor_set(weight, wanted + offset, offset, size);
    }
    assert_reads(weight, wanted, 0, total);
}

/* All of the matrix but the row's own group is made inaccessible. */
static void one_row_touches_no_other_group(enum ggml_type type) {
    const size_t row = 20 * MOST_ROWS_IN_A_GROUP + 5, page = sysconf(_SC_PAGESIZE);
    tensor *weight = new_weight(type, 40 * MOST_ROWS_IN_A_GROUP, 1, true);
    char *wanted = random_bytes(ggml_nbytes(weight));
    ggml_backend_tensor_set(weight, wanted, 0, ggml_nbytes(weight));
    const size_t row_bytes = weight->nb[1], group_bytes = MOST_ROWS_IN_A_GROUP * row_bytes;
    const uintptr_t begin = GGML_PAD((uintptr_t)weight->data, page), group = (uintptr_t)weight->data + 20 * group_bytes;
    GGML_ASSERT(!mprotect((void *)begin, (ggml_nbytes(weight) / page - 1) * page, PROT_NONE));
    GGML_ASSERT(!mprotect((void *)(group - group % page), group % page + group_bytes, PROT_READ | PROT_WRITE));
    assert_reads(weight, wanted, row * row_bytes, row_bytes);
    ggml_backend_tensor_set(weight, wanted + row * row_bytes, row * row_bytes, row_bytes);
}

/* A product with some rows of the weight, which we compute, and an outer product with all, which llama.cpp does. */
static char *results_on(ggml_backend_t backend, tensor *weight, size_t *size) {
    struct ggml_context *context = new_context();
    tensor *x = ggml_sin(context, ggml_arange(context, 0, K, 1));
    tensor *some_rows = ggml_view_2d(context, weight, K, 9, weight->nb[1], 21 * weight->nb[1]);
    tensor *outer = ggml_out_prod(context, weight, ggml_view_2d(context, x, 1, weight->ne[1], sizeof(float), 0));
    tensor *results = ggml_concat(context, ggml_mul_mat(context, some_rows, x), outer, 0);
    struct ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, results);
    ggml_backend_sched_t scheduler = ggml_backend_sched_new(&backend, NULL, 1, GGML_DEFAULT_GRAPH_SIZE, false, false);
    GGML_ASSERT(ggml_backend_sched_graph_compute(scheduler, graph) == GGML_STATUS_SUCCESS);
    *size = ggml_nbytes(results);
    return results->data;
}

static void any_op_can_read_a_packed_weight(enum ggml_type type) {
    tensor *packed = new_weight(type, 40, 1, true), *plain = new_weight(type, 40, 1, false);
    char *bytes = random_bytes(ggml_nbytes(plain));
    ggml_backend_tensor_set(packed, bytes, 0, ggml_nbytes(plain));
    ggml_backend_tensor_set(plain, bytes, 0, ggml_nbytes(plain));
    ggml_backend_t ours = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    GGML_ASSERT(!strcmp(ggml_backend_name(ours), "Parity_CPU"));
    size_t size;
    char *wanted = results_on(ggml_backend_init_by_name("CPU", NULL), plain, &size);
    GGML_ASSERT(!memcmp(results_on(ours, packed, &size), wanted, size));
}

/* test-backend-ops takes the first CPU, in its reference mode, for the truth. That must not be our kernels. */
static void the_reference_mode_is_llama_cpp(enum ggml_type type) {
    tensor *weight = new_weight(type, 40, 1, false);
    ggml_backend_tensor_set(weight, random_bytes(ggml_nbytes(weight)), 0, ggml_nbytes(weight));
    ggml_backend_t ours = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    size_t size;
    char *wanted = results_on(ggml_backend_init_by_name("CPU", NULL), weight, &size);
    GGML_ASSERT(memcmp(results_on(ours, weight, &size), wanted, size));
    void (*use_reference)(ggml_backend_t, bool) = function_of(ours->device, "ggml_backend_cpu_set_use_ref");
    use_reference(ours, true);
    GGML_ASSERT(!memcmp(results_on(ours, weight, &size), wanted, size));
}

static enum ggml_backend_dev_type accelerator_type(ggml_backend_dev_t device) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; }
static const char *accelerator_name(ggml_backend_dev_t device) { return "BLAS"; }
static const char *entry_name(ggml_backend_reg_t entry) { return "BLAS"; }
static size_t device_count(ggml_backend_reg_t entry) { return 1; }
static ggml_backend_dev_t only_device(ggml_backend_reg_t entry, size_t index) {
    static struct ggml_backend_device device = {{.get_name = accelerator_name, .get_type = accelerator_type}};
    device.reg = entry;
    return &device;
}

int main(int argc, char **argv) {
    /* As in a llama.cpp that has BLAS built in, which would take large products from the CPU. */
    static struct ggml_backend_reg blas = {GGML_BACKEND_API_VERSION, {entry_name, device_count, only_device}};
    ggml_backend_register(&blas);
    for (int i = 3; i < argc; i++) GGML_ASSERT(ggml_backend_load(argv[i]));
    GGML_ASSERT(!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_ACCEL));
    const enum ggml_type type = atoi(argv[2]);
    if (!strcmp(argv[1], "ranges")) any_range_reads_back(type);
    else if (!strcmp(argv[1], "one_row")) one_row_touches_no_other_group(type);
    else if (!strcmp(argv[1], "any_op")) any_op_can_read_a_packed_weight(type);
    else if (!strcmp(argv[1], "reference")) the_reference_mode_is_llama_cpp(type);
    else return 2;
    return 0;
}
