/* Included before each file of the mutated library. WITH_MUTANT=A17 turns that mutant on: its name is a hex number.
 * With a name that began with GGML_, the variable would make `parity compare` check its base anew for each mutant. */
#include <stdlib.h>

static long ggml_mutant;

__attribute__((constructor(101))) static void ggml_choose_mutant(void) {
    const char *name = getenv("WITH_MUTANT");
    ggml_mutant = name ? strtol(name, NULL, 16) : 0;
}

/* test-backend-ops loads this library beside the unmutated one, and tells devices apart by their names. */
static inline const char *ggml_mutant_device_name(void) {
    const char *name = getenv("WITH_MUTANT_DEVICE");
    return name ? name : "CPU";
}
