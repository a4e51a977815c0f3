/* Stands in for a fork that is one libggml with the API of 2024. It forwards to a current libggml-cpu, which it loads
 * privately, and differs from it in the ways that such forks do. The test generates "forwarded.h". */
#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

static void *current;
#define CURRENT(type, name) ((type (*)())dlsym(current, name))

#define FORWARD(name)                             \
    __attribute__((used)) static void *to_##name; \
    __asm__(".pushsection .text\n.globl " #name "\n" #name ": jmp *to_" #name "(%rip)\n.popsection");
#include "forwarded.h"
#undef FORWARD

__attribute__((constructor)) static void load(void) {
    dlopen(BASE_LIBRARY, RTLD_NOW);
    current = dlopen(CPU_LIBRARY, RTLD_NOW);
#define FORWARD(name) to_##name = dlsym(current, #name);
#include "forwarded.h"
}

enum { Q4_0 = 2, Q8_1 = 9, Q8_K = 15 };
typedef struct { int32_t type; void *buffer; int64_t ne[4]; } Tensor;
typedef struct { size_t size; void *memory; bool no_alloc; } InitParams;
typedef struct { void *from_float, *vec_dot; int32_t vec_dot_type; } CpuTraits;
typedef struct { int64_t other_fields[9]; void *vec_dot; int32_t vec_dot_type; int64_t rows; } Traits;

/* The first context fills the tables. */
void *ggml_init(InitParams params) {
    CURRENT(void, "ggml_cpu_init")();
    return CURRENT(void *, "ggml_init")(params);
}

/* The registry has backends by number, and no devices. */
size_t ggml_backend_reg_get_count(void) { return 1; }
const char *ggml_backend_reg_get_name(void) { return "CPU"; }
void *ggml_backend_reg_init_backend(void) { return CURRENT(void *, "ggml_backend_cpu_init")(); }

/* A block with a further field. */
size_t ggml_type_size(int type) { return CURRENT(size_t, "ggml_type_size")(type) + (type == Q8_K ? 4 : 0); }

/* A dot product that keeps its name, and takes other activations. */
void ggml_vec_dot_q4_0_q8_0(void) { abort(); }

Traits ggml_internal_get_type_traits(int type) {
    const CpuTraits *traits = CURRENT(const CpuTraits *, "ggml_get_type_traits_cpu")(type);
    if (type == Q4_0) return (Traits){.vec_dot = (void *)ggml_vec_dot_q4_0_q8_0, .vec_dot_type = Q8_1};
    return (Traits){.vec_dot = traits->vec_dot, .vec_dot_type = traits->vec_dot_type};
}

/* A builder with more operands. */
Tensor *ggml_ssm_conv(void *context, Tensor *state, Tensor *x, Tensor *weights) {
    (void)context;
    return weights->ne[0] ? state : x;
}

/* A mask must be padded. */
typedef Tensor *Attention(void *, Tensor *, Tensor *, Tensor *, Tensor *, float, float, float);
Tensor *ggml_flash_attn_ext(void *context, Tensor *q, Tensor *k, Tensor *v, Tensor *mask, float scale, float max_bias,
                            float softcap) {
    if (mask && mask->ne[1] < (q->ne[1] + 15) / 16 * 16) abort();
    return ((Attention *)dlsym(current, "ggml_flash_attn_ext"))(context, q, k, v, mask, scale, max_bias, softcap);
}

/* Its operands in the other order, and an enum with other numbers. */
Tensor *ggml_silu_back(void *context, Tensor *x, Tensor *gradient) {
    return CURRENT(Tensor *, "ggml_silu_back")(context, gradient, x);
}

Tensor *ggml_tri(void *context, Tensor *x, int part) { return CURRENT(Tensor *, "ggml_tri")(context, x, 3 - part); }

/* A result that is a view with gaps. */
Tensor *ggml_top_k(void *context, Tensor *x, int k) { return CURRENT(Tensor *, "ggml_argsort_top_k")(context, x, k); }

/* A quantizer that needs ggml_quantize_init, and a builder "in place" that takes the result as a further operand. */
void quantize_row_iq3_xxs(void) { abort(); }
Tensor *ggml_concat_inplace(void) { abort(); }

/* And a fault, which stays one. */
Tensor *ggml_sum_rows(void *context, Tensor *x) { return CURRENT(Tensor *, "ggml_mean")(context, x); }
