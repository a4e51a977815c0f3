/* A plain client of libllama, at its default settings. It reads a prompt of made-up tokens and then takes more one at a
 * time, so that every build does the same work.
 *
 *   llama_client MODEL BACKENDS_FOLDER THREADS PROMPT_TOKENS STEPS RUNS LOGITS_FILE
 *
 * It prints the last run's seconds for the prompt and for the steps, and the peak memory in KiB. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "llama.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void require(int holds, const char *otherwise) {
    if (!holds) fprintf(stderr, "%s\n", otherwise), exit(1);
}

static void log_warnings(enum ggml_log_level level, const char *text, void *data) {
    (void)data;
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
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

/* Returns the seconds that it took, and adds the last token's logits to the file. */
static double decode(struct llama_context *context, llama_token *tokens, int count, int vocabulary, FILE *file) {
    double start = now();
    for (int done = 0, batch; done < count; done += batch) {
        batch = count - done < (int)llama_n_batch(context) ? count - done : (int)llama_n_batch(context);
        require(llama_decode(context, llama_batch_get_one(tokens + done, batch)) == 0, "llama_decode failed");
    }
    const float *logits = llama_get_logits_ith(context, -1);
    double seconds = now() - start;
    require(logits != NULL, "the model gives no logits");
    require(fwrite(logits, sizeof *logits, vocabulary, file) == (size_t)vocabulary, "cannot write the logits");
    return seconds;
}

int main(int argc, char **argv) {
    require(argc == 8, "usage: llama_client MODEL BACKENDS_FOLDER THREADS PROMPT_TOKENS STEPS RUNS LOGITS_FILE");
    const int threads = atoi(argv[3]), prompt = atoi(argv[4]), steps = atoi(argv[5]), runs = atoi(argv[6]);
    llama_log_set(log_warnings, NULL);
    ggml_backend_load_all_from_path(argv[2]);
    require(!getenv("GGML_BACKEND_PATH") || ggml_backend_dev_by_name("Parity"), "llama.cpp did not load our backend");
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(model != NULL, "llama.cpp cannot load the model");
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = prompt + steps;
    settings.n_threads = settings.n_threads_batch = threads;
    struct llama_context *context = llama_init_from_model(model, settings);
    require(context != NULL, "llama.cpp cannot make a context");

    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    llama_token *tokens = malloc(sizeof *tokens * (prompt + steps));
    require(tokens != NULL, "out of memory");
    for (long long i = 0; i < prompt + steps; i++) tokens[i] = (7 * i * i + 3 * i + 5) % vocabulary;
    double prompt_seconds = 0, step_seconds = 0;
    for (int run = 0; run < runs; run++) {
        FILE *file = fopen(argv[7], "wb");
        require(file != NULL, "cannot write the logits");
        llama_memory_clear(llama_get_memory(context), true);
        prompt_seconds = decode(context, tokens, prompt, vocabulary, file);
        step_seconds = 0;
        for (int step = 0; step < steps; step++)
            step_seconds += decode(context, tokens + prompt + step, 1, vocabulary, file);
        require(fclose(file) == 0, "cannot write the logits");
    }
    printf("%.9f %.9f %ld\n", prompt_seconds, step_seconds, peak_kib());
    free(tokens);
    llama_free(context);
    llama_model_free(model);
    llama_backend_free();
    return 0;
}
