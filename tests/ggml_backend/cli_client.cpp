// Starts as llama-cli does, with llama.cpp's own argument parser, log, fit pass and thread pools, then does one thing.
//
//   cli_client ACTION LOGITS_FILE [llama-cli's arguments...]
//
// Each line that it prints is a name and a value.
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <iostream>

#include "arg.h"
#include "common.h"
#include "fit.h"
#include "log.h"
#include "mtmd-subcontext.h"

enum { PROMPT_TOKENS = 70, STEPS = 2, SECONDS_FOR_THE_CHILD = 20, UNKNOWN = 12345 };

// The one variable that the file with mtmd's backends needs from the rest of mtmd.
decltype(g_logger_state) g_logger_state = {[](ggml_log_level, const char *, void *) {}, nullptr};

static long status_value(const std::string &key) {
    std::ifstream status("/proc/self/status");
    long value = -1;
    for (std::string word; status >> word;)
        if (word == key) status >> value;
    return value;
}

// Reads made-up tokens from the start of the context, and writes the logits after the prompt and after each step.
static void decode(llama_context *context, const char *path) {
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    std::vector<llama_token> tokens;
    for (int i = 0; i < PROMPT_TOKENS + STEPS; i++) tokens.push_back((7 * i * i + 3 * i + 5) % vocabulary);
    std::ofstream file(path, std::ios::binary);
    llama_memory_clear(llama_get_memory(context), false);
    for (size_t done = 0, count = PROMPT_TOKENS; done < tokens.size(); done += count, count = 1) {
        GGML_ASSERT(llama_decode(context, llama_batch_get_one(&tokens[done], count)) == 0);
        file.write((const char *)llama_get_logits_ith(context, -1), vocabulary * sizeof(float));
    }
}

static void report(llama_context *context) {
    std::cout << "context " << llama_n_ctx(context) << "\n";
    for (const auto &row : common_memory_breakdown_rows(context))
        std::cout << "memory " << row.name << " " << row.model << " " << row.context << " " << row.compute << "\n";
    std::cout << "locked_kib " << status_value("VmLck:") << "\npeak_kib " << status_value("VmHWM:") << "\n";
}

// The child frees a context that its parent has used, and may decode with it first.
static void use_after_fork(llama_context *context, const char *path, bool decodes) {
    decode(context, decodes ? "/dev/null" : path);
    usleep(300000);  // for our threads to fall asleep: the child then inherits a condition that has waiters
    if (fork() == 0) {
        alarm(SECONDS_FOR_THE_CHILD);
        if (decodes) decode(context, path);
        llama_free(context);
        _exit(0);
    }
    int status;
    wait(&status);
    std::cout << "child_status " << status << "\n";
}

// Runs a product on the backends of mtmd's encoders. As mtmd does, it gives the thread count to the CPU alone.
static void encode(const common_params &params) {
    const int threads = params.cpuparams.n_threads;
    mtmd_backends backends(mtmd_select_device(params.mmproj_use_gpu, nullptr), threads, 64, nullptr, nullptr);
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(backends.backend_cpu));
    auto set_threads = ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads");
    ((ggml_backend_set_n_threads_t)set_threads)(backends.backend_cpu, threads);

    ggml_context_ptr context(ggml_init({1 << 20, nullptr, true}));
    ggml_tensor *matrix = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, 256, 256);
    ggml_backend_buffer_ptr weights(ggml_backend_alloc_ctx_tensors(context.get(), backends.backend));
    ggml_backend_buffer_clear(weights.get(), 0);
    ggml_cgraph *graph = ggml_new_graph_custom(context.get(), 8, false);
    ggml_build_forward_expand(graph, ggml_mul_mat(context.get(), matrix, matrix));
    const long before = status_value("Threads:");
    GGML_ASSERT(ggml_backend_sched_graph_compute(backends.sched.get(), graph) == GGML_STATUS_SUCCESS);
    std::cout << "threads_started " << status_value("Threads:") - before << "\n";
}

// Alters each node as another llama.cpp might, and prints the alterations that the device `Parity` still accepts.
static bool offer_altered(ggml_tensor *node, bool, void *) {
    if (node->view_src && node->op != GGML_OP_CPY && node->op != GGML_OP_SET_ROWS) return false;
    ggml_tensor altered;
    auto offer = [&](const char *what, int index) {
        if (ggml_backend_dev_supports_op(ggml_backend_dev_by_name("Parity"), &altered))
            std::cout << "accepted " << ggml_op_name(node->op) << " " << what << " " << index << "\n";
        altered = *node;
    };
    altered = *node;
    offer("unaltered", 0);
    for (int past_the_end : {0, 1, (int)UNKNOWN}) {
        altered.op = (ggml_op)(GGML_OP_COUNT + past_the_end);
        offer("op", past_the_end);
        altered.type = (ggml_type)(GGML_TYPE_COUNT + past_the_end);
        offer("type", past_the_end);
        if (node->op == GGML_OP_UNARY || node->op == GGML_OP_GLU) {
            const int kinds = node->op == GGML_OP_GLU ? (int)GGML_GLU_OP_COUNT : GGML_UNARY_OP_COUNT;
            altered.op_params[0] = kinds + past_the_end;
            offer("kind", past_the_end);
        }
    }
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        ggml_tensor source = node->src[i] ? *node->src[i] : *node;
        if (node->src[i]) source.type = GGML_TYPE_COUNT;
        altered.src[i] = &source;
        offer(node->src[i] ? "source_type" : "source", i);
    }
    for (size_t i = 0; i < std::size(node->op_params); i++) {
        altered.op_params[i] = UNKNOWN;
        offer("parameter", i);
    }
    return false;
}

int main(int argc, char **argv) {
    const std::string action = argv[1];
    const char *logits = argv[2];
    common_params params;
    params.verbosity = LOG_LEVEL_ERROR;
    common_init();
    if (!common_params_parse(argc - 2, argv + 2, params, LLAMA_EXAMPLE_CLI)) return 1;
    llama_backend_init();
    llama_numa_init(params.numa);
    if (action == "encode") {
        encode(params);
        return 0;
    }

    if (action == "alter") params.cb_eval = offer_altered;
    common_init_result_ptr started = common_init_from_params(params);
    if (!started->context()) return 1;
    if (action == "decode" || action == "alter") {
        decode(started->context(), logits);
    } else {
        // Another context of the same model, with no thread pool of llama.cpp's, which would not survive a fork.
        llama_context_ptr second(llama_init_from_model(started->model(), common_context_params_to_llama(params)));
        use_after_fork(second.get(), logits, action == "decode_after_fork");
    }
    report(started->context());
    return 0;
}
