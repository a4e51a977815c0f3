/* worker.py for libraries that need QEMU: calls an address, many times over. process.py describes the protocol. */
#define _DEFAULT_SOURCE
#include <dlfcn.h>
#include <fenv.h>
#include <float.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef union {
    int64_t integer;
    double real;
    float single;
} slot;

typedef struct {
    int64_t words[3];
} small_struct;

typedef struct {
    int64_t address, count, seconds;
    char signature[32];
} request;

enum { FLUSHES_TO_ZERO = 1, ROUNDS_OTHERWISE = 2, LOST_CHANNEL = 173 };

/* Linux on x86-64 and AArch64 gives integers and floats registers of their own, spills integers to 8-byte stack
 * slots and keeps a float in the low half of its register. So one prototype fits every function. */
#define EIGHT(type) type, type, type, type, type, type, type, type
#define SPREAD(a, i, as) a[i].as, a[i + 1].as, a[i + 2].as, a[i + 3].as, a[i + 4].as, a[i + 5].as, a[i + 6].as, a[i + 7].as
#define CALL(result)                                                                      \
    ((result(*)(EIGHT(int64_t), EIGHT(int64_t), EIGHT(int64_t), EIGHT(double)))address)( \
        SPREAD(integers, 0, integer), SPREAD(integers, 8, integer), SPREAD(integers, 16, integer), SPREAD(reals, 0, real))

static slot call(int64_t address, const char *signature, const slot *arguments) {
    if (signature[1] == 's')
        return (slot){.integer = ((int64_t(*)(small_struct))address)(*(small_struct *)arguments->integer)};
    slot integers[32] = {0}, reals[32] = {0}, *next_integer = integers, *next_real = reals;
    for (const char *kind = signature + 1; *kind; kind++, arguments++) {
        if (*kind == 'f') next_real++->single = (float)arguments->real;
        else if (*kind == 'd') *next_real++ = *arguments;
        else *next_integer++ = *arguments;
    }
    switch (signature[0]) {
    case 'f': return (slot){.real = CALL(float)};
    case 'd': return (slot){.real = CALL(double)};
    case 'i': return (slot){.integer = CALL(int32_t)};
    default: return (slot){.integer = CALL(int64_t)};
    }
}

static int64_t float_mode(void) {
    volatile double subnormal = DBL_MIN / 2, negligible = 0x1p-80;
    return FLUSHES_TO_ZERO * (subnormal * 1.5 == 0) + ROUNDS_OTHERWISE * (1 + negligible != 1 - negligible);
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    FILE *requests = fdopen(atoi(argv[1]), "r"), *replies = fdopen(dup(atoi(argv[1])), "w");
    fenv_t clean_mode;
    fegetenv(&clean_mode);
    int64_t loader[] = {(int64_t)dlopen, (int64_t)dlsym, (int64_t)dlerror, (int64_t)mmap, (int64_t)mprotect};
    fwrite(loader, sizeof loader, 1, replies);
    request asked;
    while (fflush(replies) == 0 && fread(&asked, sizeof asked, 1, requests) == 1) {
        size_t count = (size_t)asked.count, arity = strlen(asked.signature) - 1;
        slot *reply = malloc((1 + count + count * arity) * sizeof(slot)), *arguments = reply + 1 + count;
        if (!reply || fread(arguments, sizeof(slot), count * arity, requests) != count * arity) return 2;
        alarm((unsigned)asked.seconds);
        for (size_t i = 0; i < count; i++) reply[1 + i] = call(asked.address, asked.signature, arguments + i * arity);
        alarm(0);
        reply[0].integer = float_mode();
        fesetenv(&clean_mode);
        fwrite(reply, sizeof(slot), 1 + count, replies);
        free(reply);
    }
    return ferror(replies) ? LOST_CHANNEL : 0;
}
