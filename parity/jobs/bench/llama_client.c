/* A plain client of libllama. It reads a prompt of made-up tokens and then takes more one at a time, so that every
 * build does the same work. The prompt comes after CONTEXT tokens, which are not timed.
 *
 *   llama_client MODEL BACKENDS_FOLDER LOGITS_FILE THREADS CONTEXT PROMPT STEPS BATCH FLASH_ATTENTION REPACK
 *
 * A BATCH of 0 leaves the batch sizes as they are.
 * It prints the seconds for the prompt and for the steps, and the peak memory in KiB. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "llama.h"

enum { WARM_UP_TOKENS = 32 };

typedef struct {
    const char *model, *backends, *logits;
    int threads, context, prompt, steps, batch;
    bool flash_attention, repack;
} arguments;

static void require(int holds, const char *otherwise) {
    if (!holds) fprintf(stderr, "%s\n", otherwise), exit(1);
}

/* What differs between llama.cpp and ik_llama.cpp, which keeps the API from before backends were libraries. */
#ifdef IK_LLAMA
static void prepare(const arguments *given, struct llama_model_params *model, struct llama_context_params *context) {
    model->repack_tensors = given->repack;
    model->use_mmap = !given->repack; /* it repacks in place */
    model->flash_attn = context->flash_attn = given->flash_attention;
}

static void forget(struct llama_context *context) { llama_kv_cache_clear(context); }
static void free_model(struct llama_model *model) { llama_free_model(model); }
#else
static void prepare(const arguments *given, struct llama_model_params *model, struct llama_context_params *context) {
    ggml_backend_load_all_from_path(given->backends);
    require(!getenv("GGML_BACKEND_PATH") || ggml_backend_dev_by_name("Parity"), "llama.cpp did not load our backend");
    model->use_extra_bufts = given->repack;
    if (!given->flash_attention) context->flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
}

static void forget(struct llama_context *context) { llama_memory_clear(llama_get_memory(context), true); }
static void free_model(struct llama_model *model) { llama_model_free(model); }
#endif

static void log_warnings(enum ggml_log_level level, const char *text, void *data) {
    (void)data;
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

/* On one thread CPU time is as good as the wall clock, and other programs disturb it less. */
static double now(int threads) {
    struct timespec time;
    clock_gettime(threads == 1 ? CLOCK_PROCESS_CPUTIME_ID : CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* getrusage would include the parent's memory from before the exec. */
static long peak_kib(void) {
    FILE *status = fopen("/proc/self/status", "r");
    require(status != NULL, "cannot read /proc/self/status");
    char line[256];
    long peak = 0;
    while (fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %ld", &peak);
    fclose(status);
    return peak;
}

/* Reads the tokens at `count` positions from `first` on, and returns the last one's logits. */
static const float *decode(struct llama_context *context, int vocabulary, int first, int count) {
    const int most = llama_n_batch(context), end = first + count;
    struct llama_batch batch = llama_batch_init(count < most ? count : most, 0, 1);
    for (long long position = first; position < end;) {
        int i = 0;
        for (; i < most && position < end; i++, position++) {
            batch.token[i] = (7 * position * position + 3 * position + 5) % vocabulary;
            batch.pos[i] = position;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = 0;
            batch.logits[i] = i == most - 1 || position == end - 1;
        }
        batch.n_tokens = i;
        require(llama_decode(context, batch) == 0, "llama_decode failed");
    }
    llama_batch_free(batch);
    const float *logits = llama_get_logits_ith(context, -1);
    require(logits != NULL, "the model gives no logits");
    return logits;
}

/* Returns the seconds that it took, and adds the last token's logits to the file. */
static double timed_decode(struct llama_context *context, int threads, int vocabulary, int first, int count, FILE *file) {
    const double start = now(threads);
    const float *logits = decode(context, vocabulary, first, count);
    const double seconds = now(threads) - start;
    require(fwrite(logits, sizeof *logits, vocabulary, file) == (size_t)vocabulary, "cannot write the logits");
    return seconds;
}

int main(int argc, char **argv) {
    require(argc == 11, "usage: see the top of llama_client.c");
    const arguments given = {
        .model = argv[1], .backends = argv[2], .logits = argv[3], .threads = atoi(argv[4]),
        .context = atoi(argv[5]), .prompt = atoi(argv[6]), .steps = atoi(argv[7]),
        .batch = atoi(argv[8]), .flash_attention = atoi(argv[9]), .repack = atoi(argv[10]),
    };
    llama_log_set(log_warnings, NULL);
    struct llama_model_params model_params = llama_model_default_params();
    struct llama_context_params context_params = llama_context_default_params();
    context_params.n_ctx = given.context + given.prompt + given.steps;
    context_params.n_threads = context_params.n_threads_batch = given.threads;
    if (given.batch) context_params.n_batch = context_params.n_ubatch = given.batch;
    prepare(&given, &model_params, &context_params);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(given.model, model_params);
    require(model != NULL, "llama.cpp cannot load the model");
    struct llama_context *context = llama_init_from_model(model, context_params);
    require(context != NULL, "llama.cpp cannot make a context");
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

    /* The first batch pages the weights in. */
    decode(context, vocabulary, 0, given.prompt < WARM_UP_TOKENS ? given.prompt : WARM_UP_TOKENS);
    forget(context);
    if (given.context) decode(context, vocabulary, 0, given.context);

    FILE *file = fopen(given.logits, "wb");
    require(file != NULL, "cannot write the logits");
    const double prompt_seconds = timed_decode(context, given.threads, vocabulary, given.context, given.prompt, file);
    double step_seconds = 0;
    for (int step = 0; step < given.steps; step++)
        step_seconds += timed_decode(context, given.threads, vocabulary, given.context + given.prompt + step, 1, file);
    require(fclose(file) == 0, "cannot write the logits");
    printf("%.9f %.9f %ld\n", prompt_seconds, step_seconds, peak_kib());
    llama_free(context);
    free_model(model);
    llama_backend_free();
    return 0;
}
