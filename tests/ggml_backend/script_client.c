/* A client of libllama that does what a script on its input says, as a server would for several requests.
 *
 *   script_client MODEL BACKENDS_FOLDER LOGITS_FILE
 *
 *   context THREADS TOKENS SEQUENCES BATCH UNIFIED FULL_SWA FLASH_ATTENTION CACHE_TYPE     starts a new one
 *   decode COUNT (SEQUENCE POSITION TOKEN)...     prints its status, and adds each token's logits to the file
 *   remove SEQUENCE FROM_POSITION | copy FROM TO | shift SEQUENCE BY | save SEQUENCE | restore SEQUENCE */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

static void require(int holds, const char *otherwise) {
    if (!holds) fprintf(stderr, "%s\n", otherwise), exit(1);
}

static int number(void) {
    int value;
    require(scanf("%d", &value) == 1, "the script lacks a number");
    return value;
}

static void log_errors(enum ggml_log_level level, const char *text, void *data) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static struct llama_context *new_context(struct llama_model *model) {
    struct llama_context_params settings = llama_context_default_params();
    settings.n_threads = settings.n_threads_batch = number();
    settings.n_ctx = settings.n_batch = number();
    settings.n_seq_max = number();
    settings.n_ubatch = number();
    settings.kv_unified = number();
    settings.swa_full = number();
    settings.flash_attn_type = number() ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.type_k = settings.type_v = number();
    struct llama_context *context = llama_init_from_model(model, settings);
    require(context != NULL, "llama.cpp cannot make a context");
    return context;
}

static void decode(struct llama_context *context, FILE *file) {
    const struct llama_model *model = llama_get_model(context);
    const int count = number(), vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    for (batch.n_tokens = 0; batch.n_tokens < count; batch.n_tokens++) {
        const int i = batch.n_tokens;
        batch.seq_id[i][0] = number();
        batch.pos[i] = number();
        batch.token[i] = number() % vocabulary;
        batch.n_seq_id[i] = batch.logits[i] = 1;
    }
    const int status = llama_decode(context, batch);
    printf("%d\n", status);
    for (int i = 0; status == 0 && i < count; i++) {
        const float *logits = llama_get_logits_ith(context, i);
        require(logits && fwrite(logits, sizeof *logits, vocabulary, file) == (size_t)vocabulary, "no logits");
    }
    llama_batch_free(batch);
}

int main(int argc, char **argv) {
    require(argc == 4, "usage: script_client MODEL BACKENDS_FOLDER LOGITS_FILE");
    llama_log_set(log_errors, NULL);
    ggml_backend_load_all_from_path(argv[2]);
    require(!getenv("GGML_BACKEND_PATH") || ggml_backend_dev_by_name("Parity"), "llama.cpp did not load our backend");
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    FILE *file = fopen(argv[3], "wb");
    require(model && file, "cannot open the model or the logits' file");

    struct llama_context *context = NULL;
    uint8_t *saved = NULL;
    size_t saved_bytes = 0;
    for (char word[16]; scanf("%15s", word) == 1;) {
        if (!strcmp(word, "context")) {
            llama_free(context);
            context = new_context(model);
            continue;
        }
        if (!strcmp(word, "decode")) {
            decode(context, file);
            continue;
        }
        const llama_memory_t memory = llama_get_memory(context);
        const int sequence = number();
        if (!strcmp(word, "remove")) {
            require(llama_memory_seq_rm(memory, sequence, number(), -1), "cannot remove those tokens");
        } else if (!strcmp(word, "copy")) {
            llama_memory_seq_cp(memory, sequence, number(), -1, -1);
        } else if (!strcmp(word, "shift")) {
            llama_memory_seq_add(memory, sequence, -1, -1, number());
        } else if (!strcmp(word, "save")) {
            saved = realloc(saved, saved_bytes = llama_state_seq_get_size(context, sequence));
            require(llama_state_seq_get_data(context, saved, saved_bytes, sequence) > 0, "cannot save the sequence");
        } else {
            require(!strcmp(word, "restore"), "the script has an unknown word");
            require(llama_state_seq_set_data(context, saved, saved_bytes, sequence) > 0, "cannot restore the sequence");
        }
    }
    require(fclose(file) == 0, "cannot write the logits");
    free(saved);
    llama_free(context);
    llama_model_free(model);
    llama_backend_free();
    return 0;
}
