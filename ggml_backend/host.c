/* The ggml that loaded us: finding its functions and its CPU, and making sure that it is the one we were built for. */
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <strings.h>

#include "backend.h"

struct host ggml;

__attribute__((format(printf, 1, 2))) static bool refuse(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("parity: ", stderr);
    vfprintf(stderr, format, arguments);
    fprintf(stderr,
            ". This backend was built for another llama.cpp, with backend API version %d, and will not be used. "
            "Build it with `make ggml-backend LLAMA_SOURCE=DIR` for this one.\n",
            GGML_BACKEND_API_VERSION);
    va_end(arguments);
    return false;
}

static bool is_same_name(const char *kind, int number, const char *theirs, const char *ours) {
    if (theirs && !strcasecmp(theirs, ours)) return true;
    return refuse("this ggml's %s %d is %s, not %s", kind, number, theirs ? theirs : "unnamed", ours);
}

/* ggml renumbers its ops without changing the API version. Each list goes up, so the first difference comes before the
 * host's table ends. */
static bool has_our_numbers(void) {
#define CHECK(kind, name_of, PREFIX, NAME) \
    if (!is_same_name(kind, PREFIX##NAME, ggml.name_of(PREFIX##NAME), #NAME)) return false;
#define CHECK_OP(NAME, ...) CHECK("op", op_name, GGML_OP_, NAME)
#define CHECK_UNARY(NAME, ...) CHECK("unary op", unary_op_name, GGML_UNARY_OP_, NAME)
#define CHECK_GLU(NAME, ...) CHECK("GLU", glu_op_name, GGML_GLU_OP_, NAME)
    FOR_EACH_OP(CHECK_OP)
    FOR_EACH_UNARY(CHECK_UNARY)
    FOR_EACH_PLAIN_GLU(CHECK_GLU)
    CHECK_GLU(SWIGLU_OAI)
    CHECK_GLU(SWIGLU_CLAMP)
    return true;
}

/* A fork may give a type's number, or its name, to blocks of another layout. */
static bool has_our_types(void) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        const type_kernels *ours = &TYPES[type];
        if (!ours->name) continue;
        if (!is_same_name("type", type, ggml.type_name(type), ours->name)) return false;
        if (ggml.blck_size(type) != ours->elements || ggml.type_size(type) != (size_t)ours->bytes)
            return refuse("this ggml's %s has blocks of another size", ours->name);
    }
    return true;
}

/* Another reference to the library that holds this address, or null if there is none. */
static void *library_of(const void *address) {
    Dl_info found;
    return dladdr(address, &found) ? dlopen(found.dli_fname, RTLD_NOW | RTLD_NOLOAD) : NULL;
}

bool meet_host(const void *caller) {
    void *library = library_of(caller);
#define LOOK_UP(name) ggml.name = dlsym(library ? library : RTLD_DEFAULT, "ggml_" #name);
#define REQUIRE(name) if (!ggml.name) return refuse("found no ggml_" #name);
    FOR_EACH_REGISTRY_FUNCTION(LOOK_UP)
    /* The CPU's registry entry is made by the host's own headers. */
    ggml_backend_reg_t cpu = ggml.backend_reg_by_name ? ggml.backend_reg_by_name("CPU") : NULL;
    if (cpu && cpu->api_version != GGML_BACKEND_API_VERSION)
        return refuse("this llama.cpp has backend API version %d", cpu->api_version);
    if (ggml.backend_reg_by_name) {
        FOR_EACH_REGISTRY_FUNCTION(REQUIRE)
    }
    FOR_EACH_BASE_FUNCTION(LOOK_UP)
    FOR_EACH_BASE_FUNCTION(REQUIRE)
    if (!has_our_numbers() || !has_our_types()) return false;
    const char *refusal = read_batch_invariance() ? parity_refusal() : "PARITY_BATCH_INVARIANT must be 0 or 1";
    if (refusal) fprintf(stderr, "parity: this backend will not be used: %s\n", refusal);
    return !refusal;
}

ggml_backend_dev_t host_cpu(void) { return ggml.backend_dev_by_name ? ggml.backend_dev_by_name("CPU") : NULL; }

void *host_cpu_function(const char *name) {
    ggml_backend_dev_t cpu = host_cpu();
    return cpu ? cpu->reg->iface.get_proc_address(cpu->reg, name) : NULL;
}

static ggml_backend_reg_t take_out_of_registry(ggml_backend_dev_t device) {
    ggml_backend_reg_t entry = device->reg;
    library_of(entry); /* or unloading would close it */
    ggml.backend_unload(entry);
    return entry;
}

/* llama.cpp's CPU is the first device of that type in the registry, which can only append. So each one that is ahead of
 * ours is taken out and appended again. An accelerator, such as BLAS, stays out: llama.cpp would hand it products
 * without being asked, and they would get its bits. */
void take_the_cpus_place(ggml_backend_dev_t device) {
    if (!ggml.backend_device_register) return;
    ggml.backend_device_register(device);
    for (size_t left = ggml.backend_dev_count(); left; left--) {
        ggml_backend_dev_t first_cpu = ggml.backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
        if (first_cpu != device) ggml.backend_register(take_out_of_registry(first_cpu));
        ggml_backend_dev_t accelerator = ggml.backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_ACCEL);
        if (accelerator) take_out_of_registry(accelerator);
    }
}
