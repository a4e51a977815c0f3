/* Loaded into a worker, where it makes and times calls with no Python between them. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

enum { INTEGERS = 24, REALS = 8, MOST_THREADS = 64, EVERY_THREAD_WAITS = -1 };

/* A grid of calls by one thread. Integer argument i is first[i] + row * by_row[i] + token * by_token[i]. */
typedef struct {
    int64_t function, thread, rows, tokens, integers;
    int64_t first[INTEGERS], by_row[INTEGERS], by_token[INTEGERS];
    double reals[REALS]; /* a float lies in the low half */
} step;

typedef struct {
    const step *steps;
    int64_t count, repeats, threads;
    atomic_llong started, arrivals;
} job;

/* Integers and floats take their registers independently, and spare arguments do no harm. */
#define EIGHT(type) type, type, type, type, type, type, type, type
#define SPREAD(a) (a)[0], (a)[1], (a)[2], (a)[3], (a)[4], (a)[5], (a)[6], (a)[7]
typedef void short_call(EIGHT(int64_t), EIGHT(double));
typedef void long_call(EIGHT(int64_t), EIGHT(int64_t), EIGHT(int64_t), EIGHT(double));

static void run_step(const step *s) {
    int64_t a[INTEGERS] = {0};
    for (int64_t row = 0; row < s->rows; row++) {
        for (int64_t token = 0; token < s->tokens; token++) {
            for (int i = 0; i < s->integers; i++) a[i] = s->first[i] + row * s->by_row[i] + token * s->by_token[i];
            if (s->integers <= 8) ((short_call *)s->function)(SPREAD(a), SPREAD(s->reals));
            else ((long_call *)s->function)(SPREAD(a), SPREAD(a + 8), SPREAD(a + 16), SPREAD(s->reals));
        }
    }
}

static void *run_thread(void *shared) {
    job *j = shared;
    int64_t thread = j->started++, expected = 0;
    for (int64_t repeat = 0; repeat < j->repeats; repeat++) {
        for (const step *s = j->steps; s < j->steps + j->count; s++) {
            if (s->thread == thread) run_step(s);
            if (s->thread != EVERY_THREAD_WAITS) continue;
            j->arrivals++;
            for (expected += j->threads; j->arrivals < expected;) sched_yield();
        }
    }
    return NULL;
}

static double now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Writes the CPU seconds of the whole process, then the elapsed seconds. Returns 0, or pthread_create's error. */
int time_steps(const step *steps, int64_t count, int64_t repeats, int64_t threads, double seconds[2]) {
    static job j; /* outlives the call, for threads that were left waiting by an error */
    j = (job){steps, count, repeats, threads, 0, 0};
    pthread_t others[MOST_THREADS];
    double cpu = now(CLOCK_PROCESS_CPUTIME_ID), wall = now(CLOCK_MONOTONIC);
    for (int t = 1, error; t < threads; t++)
        if ((error = pthread_create(&others[t], NULL, run_thread, &j))) return error;
    run_thread(&j);
    for (int t = 1; t < threads; t++) pthread_join(others[t], NULL);
    seconds[1] = now(CLOCK_MONOTONIC) - wall;
    seconds[0] = now(CLOCK_PROCESS_CPUTIME_ID) - cpu;
    return 0;
}
