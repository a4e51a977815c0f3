/* Included before the client, it does what --cpu-moe does. */
#define _POSIX_C_SOURCE 200809L
#include "llama.h"

static struct llama_model_params with_experts_on_the_cpu(void) {
    static struct llama_model_tensor_buft_override overrides[2] = {{"_exps"}};
    overrides[0].buft = ggml_backend_cpu_buffer_type();
    struct llama_model_params params = llama_model_default_params();
    params.tensor_buft_overrides = overrides;
    return params;
}
#define llama_model_default_params with_experts_on_the_cpu
