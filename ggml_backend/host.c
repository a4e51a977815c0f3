/* The ggml that loaded us: finding its functions, making sure that it is the one we were built for, and its log. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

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

/* ggml renumbers its ops without changing the API version. Going up, the first difference comes before the host's
 * table ends. */
static bool has_our_numbers(void) {
#define OP_NAME(NAME, name) [GGML_OP_##NAME] = #NAME,
    static const char *const names[GGML_OP_COUNT] = {FOR_EACH_OP(OP_NAME)};
    for (int number = 0; number < GGML_OP_COUNT; number++)
        if (names[number] && strcmp(names[number], ggml.op_name(number)))
            return refuse("this ggml's op %d is %s, not %s", number, ggml.op_name(number), names[number]);
    if (strcmp(ggml.unary_op_name(GGML_UNARY_OP_GELU_ERF), "GELU_ERF") ||
        strcmp(ggml.glu_op_name(GGML_GLU_OP_GEGLU_QUICK), "GEGLU_QUICK"))
        return refuse("this ggml numbers its activation functions differently");
    return true;
}

bool meet_host(const void *caller) {
    Dl_info loader;
    void *library = dladdr(caller, &loader) ? dlopen(loader.dli_fname, RTLD_NOW | RTLD_NOLOAD) : NULL;
#define LOOK_UP(name) \
    if (!(ggml.name = dlsym(library ? library : RTLD_DEFAULT, "ggml_" #name))) return refuse("found no ggml_" #name);
    FOR_EACH_HOST_FUNCTION(LOOK_UP)
    /* The CPU's registry entry is made by the host's own headers. */
    __typeof__(ggml_backend_reg_by_name) *by_name = dlsym(library ? library : RTLD_DEFAULT, "ggml_backend_reg_by_name");
    ggml_backend_reg_t cpu = by_name ? by_name("CPU") : NULL;
    if (cpu && cpu->api_version != GGML_BACKEND_API_VERSION)
        return refuse("this llama.cpp has backend API version %d", cpu->api_version);
    if (!has_our_numbers()) return false;
    if (parity_refusal()) fprintf(stderr, "parity: this backend will not be used: %s\n", parity_refusal());
    return !parity_refusal();
}

/* A type that we lack, if the node has one. */
static enum ggml_type type_to_blame(const tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        const tensor *source = node->src[i];
        if (source && source->type != GGML_TYPE_I64 && !TYPES[source->type].elements) return source->type;
    }
    return node->src[0] && TYPES[node->type].elements ? node->src[0]->type : node->type;
}

void say_left_to_llama(const tensor *node) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool said[GGML_OP_COUNT + GGML_UNARY_OP_COUNT][GGML_TYPE_COUNT];
    enum ggml_type type = type_to_blame(node);
    bool *was_said = &said[node->op == GGML_OP_UNARY ? GGML_OP_COUNT + node->op_params[0] : (int)node->op][type];
    pthread_mutex_lock(&lock);
    bool is_new = !*was_said;
    *was_said = true;
    pthread_mutex_unlock(&lock);
    if (!is_new) return;

    char text[160];
    snprintf(text, sizeof text, "parity: %s on %s is left to llama.cpp, so its bits may depend on the CPU\n",
             ggml.op_desc(node), ggml.type_name(type));
    ggml_log_callback log;
    void *log_data;
    ggml.log_get(&log, &log_data);
    log(GGML_LOG_LEVEL_WARN, text, log_data);
}

void fail(const tensor *node, const char *why) {
    fprintf(stderr, "parity: %s%s%s\n", node ? node->name : "", node ? ": " : "", why);
    abort();
}
