// Lets many threads share a few cores. ggml's threads spin at its barriers, so with more threads than cores each one
// would burn a whole time slice there. Preloaded into a worker, this makes every busy thread yield often.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifndef sigev_notify_thread_id
#define sigev_notify_thread_id _sigev_un._tid
#endif

#define TURN_NANOSECONDS 100000
#define TURN_SIGNAL (SIGRTMIN + 5)
// A signal handler may not allocate, as the first use of other thread-local storage can.
#define PER_THREAD static _Thread_local __attribute__((tls_model("initial-exec")))

typedef void *Routine(void *);
typedef struct {
    Routine *routine;
    void *argument;
} Start;

static bool is_on;
PER_THREAD bool has_timer;
PER_THREAD int timer;
PER_THREAD long long turn_began;

static long long cpu_nanoseconds(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return used.tv_sec * 1000000000LL + used.tv_nsec;
}

// The timers are system calls, since an older C library has their functions only in librt.
static void begin_turn(void) {
    if (!has_timer) {
        struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = TURN_SIGNAL};
        event.sigev_notify_thread_id = (int)syscall(SYS_gettid);
        has_timer = syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer) == 0;
    }
    if (has_timer) {
        const struct itimerspec once = {.it_value.tv_nsec = TURN_NANOSECONDS};
        turn_began = cpu_nanoseconds();
        syscall(SYS_timer_settime, timer, 0, &once, NULL);
    }
}

static void end_turn(int signal) {
    (void)signal;
    const int saved_errno = errno;
    // A thread that slept through its turn is not spinning, and is left alone from here on.
    if (has_timer && cpu_nanoseconds() - turn_began > TURN_NANOSECONDS / 4) {
        sched_yield();
        begin_turn();
    }
    errno = saved_errno;
}

static void *run_in_turns(void *allocated) {
    const Start start = *(Start *)allocated;
    free(allocated);
    begin_turn();
    void *result = start.routine(start.argument);
    if (has_timer) {
        has_timer = false;
        syscall(SYS_timer_delete, timer);
    }
    return result;
}

// Applies to the threads that start after this call.
void parity_share_cores(void) {
    const struct sigaction action = {.sa_handler = end_turn, .sa_flags = SA_RESTART};
    is_on = sigaction(TURN_SIGNAL, &action, NULL) == 0;
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, Routine *routine, void *argument) {
    int (*create)(pthread_t *, const pthread_attr_t *, Routine *, void *);
    *(void **)&create = dlsym(RTLD_NEXT, "pthread_create");
    Start *start = is_on ? malloc(sizeof *start) : NULL;
    if (!start) {
        return create(thread, attributes, routine, argument);
    }
    *start = (Start){routine, argument};
    const int error = create(thread, attributes, run_in_turns, start);
    if (error) {
        free(start);
    }
    begin_turn();
    return error;
}
