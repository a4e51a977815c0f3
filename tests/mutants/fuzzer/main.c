/* fuzzer KERNEL ORIGINAL.so MUTANT.so prints the worst effect that it finds (none, rounding, values or crash), then
   the first call that shows it. */
#include "fuzzer.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CPU_SECONDS_A_CALL = 3 };

typedef enum { NONE, ROUNDING, VALUES, CRASH } effect;

/* What the child leaves for its parent, however it ends. */
typedef struct {
    effect worst;
    bool mutant_ran, finished;
    trial now, witness;
} progress;

/* Or a mutant that reads a variable before it is set would find the original's value there. */
__attribute__((noinline)) static void poison_stack(void) {
    char area[1 << 15];
    memset(area, POISON, sizeof area);
    __asm__ volatile("" : : "r"(area) : "memory");
}

/* The alarm counts CPU time, so a busy machine does not set it off. */
static void *run(const op *kernel, const trial *t, void *library) {
    void *out = guarded(t->out_bytes, kernel->byte_output ? sizeof(half) : sizeof(float));
    setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_sec = CPU_SECONDS_A_CALL}, NULL);
    poison_stack();
    kernel->call(t, library, out);
    setitimer(ITIMER_PROF, &(struct itimerval){0}, NULL);
    return out;
}

static effect compare(const op *kernel, const trial *t, const char *original, const char *mutant) {
    static const char UNWRITTEN[] = {POISON, POISON, POISON, POISON};
    if (!memcmp(original, mutant, t->out_bytes)) return NONE;
    effect worst = NONE;
    size_t width = kernel->byte_output ? 1 : sizeof(float);
    for (size_t at = 0; at < t->out_bytes / width; at++) {
        const void *a = original + at * width, *b = mutant + at * width;
        if (!memcmp(a, b, width)) continue;
        if (!kernel->byte_output && !memcmp(a, UNWRITTEN, width)) return VALUES;
        double want = kernel->byte_output ? *(int8_t *)a : *(float *)a;
        double got = kernel->byte_output ? *(int8_t *)b : *(float *)b;
        if (isnan(want) && isnan(got)) continue;
        if (!isfinite(want) || !(fabs(got - want) <= kernel->slack(t, at, want))) return VALUES;
        worst = ROUNDING;
    }
    return worst;
}

static void search(const op *kernel, void *original, void *mutant, progress *shared) {
    for (int number = 0; number < TRIALS && shared->worst <= ROUNDING; number++) {
        trial t = {0};
        start_trial(number);
        kernel->draw(&t);
        seal_buffers();
        shared->now = t;
        const void *want = run(kernel, &t, original);
        if (!margins_intact()) return;
        shared->mutant_ran = true; /* for good: a smashed stack may fault only after the call */
        const void *got = run(kernel, &t, mutant);
        effect found = margins_intact() ? compare(kernel, &t, want, got) : CRASH;
        if (found > shared->worst) {
            shared->worst = found;
            shared->witness = t;
        }
        free_buffers();
    }
    shared->finished = true;
}

int main(int argc, char **argv) {
    static const char *const NAMES[] = {"none", "rounding", "values", "crash"};
    const op *kernel = argc == 4 ? find_op(argv[1]) : NULL;
    void *original = kernel ? dlopen(argv[2], RTLD_NOW) : NULL, *mutant = original ? dlopen(argv[3], RTLD_NOW) : NULL;
    progress *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (!mutant || shared == MAP_FAILED) {
        fprintf(stderr, "%s\n", kernel ? dlerror() : "usage: fuzzer KERNEL ORIGINAL.so MUTANT.so");
        return 2;
    }
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    pid_t child = fork();
    if (child == 0) {
        search(kernel, original, mutant, shared);
        _exit(0);
    }
    int status = 0;
    waitpid(child, &status, 0);
    if (shared->finished) {
        const char *note = shared->worst == CRASH ? ": wrote outside a buffer" : "";
        printf("%s %s%s\n", NAMES[shared->worst], shared->witness.text, note);
    } else if (shared->mutant_ran && WIFSIGNALED(status) && WTERMSIG(status) != SIGKILL) {
        printf("crash %s: %s\n", shared->now.text, WTERMSIG(status) == SIGPROF ? "hung" : strsignal(WTERMSIG(status)));
    } else {
        fprintf(stderr, "the fuzzer or the original failed at %s\n", shared->now.text);
        return 2;
    }
    return 0;
}
