/* Chooses an ISA, once for the process. */
#define _DEFAULT_SOURCE /* for syscall */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dispatch/cpu.h"
#include "dispatch/table.h"

#define VARIABLE "PARITY_KERNELS_ISA"

#define ISA(name, table, needs_tiles, has_features) extern const function_table table;
#include "isas.inc"
#undef ISA

typedef struct {
    const char *name;
    const function_table *functions;
    bool needs_tiles, has_features;
} isa;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static const function_table *_Atomic chosen;
static char refusal[512];

static void add_to_refusal(const char *text) {
    size_t length = strlen(refusal);
    snprintf(refusal + length, sizeof refusal - length, "%s", text);
}

static void refuse(const char *wanted, const isa *isas, int count) {
    const char *why = "this library has no such build";
    for (int i = 0; i < count; i++)
        if (!strcmp(wanted, isas[i].name))
            why = isas[i].has_features ? "Linux does not grant AMX tiles" : "this CPU cannot run that build";
    snprintf(refusal, sizeof refusal, VARIABLE " is '%.64s', but %s. Unset it, or choose from:", wanted, why);
    for (int i = 0; i < count; i++) {
        if (!isas[i].has_features || !strcmp(wanted, isas[i].name)) continue;
        add_to_refusal(" ");
        add_to_refusal(isas[i].name);
    }
}

static void choose(void) {
    const cpu_features cpu = read_cpu();
    (void)cpu; /* `scalar` may be the only build */
    const isa isas[] = {
#define ISA(name, table, needs_tiles, has_features) {name, &table, needs_tiles, has_features},
#include "isas.inc"
    };
    const int count = sizeof isas / sizeof *isas;
    const char *wanted = getenv(VARIABLE);
    for (int i = count - 1; i >= 0; i--) {
        if (wanted && *wanted && strcmp(wanted, isas[i].name)) continue;
        /* Tiles enlarge every signal frame of the process, so they are asked for only when they would be used. */
        if (isas[i].has_features && (!isas[i].needs_tiles || tiles_granted())) {
            chosen = isas[i].functions;
            return;
        }
    }
    refuse(wanted ? wanted : "", isas, count);
}

const char *parity_refusal(void) {
    pthread_once(&once, choose);
    return chosen ? NULL : refusal;
}

const function_table *parity_chosen_functions(void) {
    if (!chosen && parity_refusal()) {
        fprintf(stderr, "parity_kernels: %s\n", refusal);
        abort();
    }
    return chosen;
}
