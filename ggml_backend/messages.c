/* What the user must hear. It goes to stderr, since llama-cli shows none of the warnings in llama.cpp's log. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend.h"

typedef struct warning {
    const char *op; /* an entry of one of ggml's tables of names */
    enum ggml_type type;
    struct warning *next;
} warning;

static bool is_lacking(enum ggml_type type) {
    return type != GGML_TYPE_I64 && ((unsigned)type >= GGML_TYPE_COUNT || !TYPES[type].elements);
}

/* A type that we lack, if the node has one. */
static enum ggml_type type_to_blame(const tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (node->src[i] && is_lacking(node->src[i]->type)) return node->src[i]->type;
    return node->src[0] && !is_lacking(node->type) ? node->src[0]->type : node->type;
}

/* Adds the pair to those already given, unless it is there. It takes no lock, which a fork could inherit while held. */
static bool is_first_warning(const char *op, enum ggml_type type) {
    static warning *_Atomic given;
    for (;;) {
        warning *newest = given;
        for (const warning *earlier = newest; earlier; earlier = earlier->next)
            if (earlier->op == op && earlier->type == type) return false;
        warning *added = malloc(sizeof *added);
        if (!added) fail(NULL, "out of memory");
        *added = (warning){op, type, newest};
        if (atomic_compare_exchange_strong(&given, &newest, added)) return true;
        free(added);
    }
}

void say_left_to_llama(const tensor *node) {
    const char *op = ggml.op_desc(node);
    const enum ggml_type type = type_to_blame(node);
    if (is_first_warning(op, type))
        fprintf(stderr, "parity: %s on %s is left to llama.cpp, so its bits may depend on the CPU\n", op,
                ggml.type_name(type));
}

void say_not_invariant(const tensor *node, const char *why) {
    fprintf(stderr, "parity: PARITY_BATCH_INVARIANT=1 cannot be kept for %s on %s (%s): %s\n", ggml.op_desc(node),
            ggml.type_name(type_to_blame(node)), node->name, why);
}

void fail(const tensor *node, const char *why) {
    fprintf(stderr, "parity: %s%s%s\n", node ? node->name : "", node ? ": " : "", why);
    abort();
}
