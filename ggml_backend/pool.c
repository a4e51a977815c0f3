/* Threads that claim tasks. Nobody waits for a thread that holds no task, so one that the system has put aside costs
 * little, where a barrier would stall them all. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "backend.h"

/* About a millisecond: longer than the gap between two tokens' graphs. */
enum { SPINS_BEFORE_SLEEP = 30000, SPINS_BEFORE_YIELD = 2000 };

typedef struct {
    _Alignas(64) pool *pool;
    pthread_t thread;
    scratch scratch;
} worker;

struct pool {
    /* The job is written before `unclaimed`, and stays until `unfinished` is 0, so whoever claims a task may read it.
     */
    _Alignas(64) atomic_int_fast64_t unclaimed;
    task_function *run;
    const tensor *node;
    int64_t count;
    _Alignas(64) atomic_int_fast64_t unfinished;
    _Alignas(64) atomic_int sleepers;
    atomic_bool is_stopping;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    pid_t process;
    int threads, started;
    worker workers[]; /* the first is the caller */
};

static void pause_briefly(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static bool do_one_task(worker *self) {
    pool *p = self->pool;
    int_fast64_t left = atomic_load_explicit(&p->unclaimed, memory_order_relaxed);
    do {
        if (!left) return false;
    } while (!atomic_compare_exchange_weak(&p->unclaimed, &left, left - 1));
    p->run(p->node, (task){p->count - left, p->count, p->threads, &self->scratch});
    atomic_fetch_sub(&p->unfinished, 1);
    return true;
}

static void *work(void *argument) {
    worker *self = argument;
    pool *p = self->pool;
    for (int spins = 0; !p->is_stopping;) {
        if (do_one_task(self)) {
            spins = 0;
        } else if (++spins < SPINS_BEFORE_SLEEP) {
            pause_briefly();
            if (spins % SPINS_BEFORE_YIELD == 0) sched_yield();
        } else {
            pthread_mutex_lock(&p->lock);
            p->sleepers++;
            while (!p->unclaimed && !p->is_stopping) pthread_cond_wait(&p->wake, &p->lock);
            p->sleepers--;
            pthread_mutex_unlock(&p->lock);
            spins = 0;
        }
    }
    return NULL;
}

static void wake_all(pool *p) {
    pthread_mutex_lock(&p->lock);
    pthread_cond_broadcast(&p->wake);
    pthread_mutex_unlock(&p->lock);
}

pool *start_pool(int threads) {
    size_t bytes = sizeof(pool) + threads * sizeof(worker);
    pool *p = aligned_alloc(_Alignof(pool), bytes);
    if (!p) fail(NULL, "out of memory");
    memset(p, 0, bytes);
    pthread_mutex_init(&p->lock, NULL);
    pthread_cond_init(&p->wake, NULL);
    p->process = getpid();
    p->threads = threads;
    for (int i = 0; i < threads; i++) p->workers[i].pool = p;
    /* If the system refuses a thread, the others do its share. */
    for (p->started = 1; p->started < threads; p->started++)
        if (pthread_create(&p->workers[p->started].thread, NULL, work, &p->workers[p->started])) break;
    return p;
}

void run_tasks(pool *p, task_function *run, const tensor *node, int64_t count) {
    if (count == 1 || p->started == 1) {
        for (int64_t i = 0; i < count; i++) run(node, (task){i, count, p->threads, &p->workers[0].scratch});
        return;
    }
    p->run = run, p->node = node, p->count = count;
    atomic_store_explicit(&p->unfinished, count, memory_order_relaxed);
    p->unclaimed = count;
    if (p->sleepers) wake_all(p);
    while (do_one_task(&p->workers[0])) continue;
    for (unsigned spins = 1; p->unfinished; spins++) {
        pause_briefly();
        if (spins % SPINS_BEFORE_YIELD == 0) sched_yield();
    }
}

bool is_inherited(const pool *p) { return p->process != getpid(); }

void stop_pool(pool *p) {
    if (!p) return;
    /* After a fork the threads are gone, and one of them may have held the lock or waited on the condition. */
    if (!is_inherited(p)) {
        p->is_stopping = true;
        wake_all(p);
        for (int i = 1; i < p->started; i++) pthread_join(p->workers[i].thread, NULL);
        pthread_mutex_destroy(&p->lock);
        pthread_cond_destroy(&p->wake);
    }
    for (int i = 0; i < p->threads; i++) free_scratch(&p->workers[i].scratch);
    free(p);
}
