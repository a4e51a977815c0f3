/* Gives each index of the grid's first axis a thread, and starts them together so that races show. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "calls.h"

enum { STACK_BYTES = 8 << 20, GUARD_BYTES = 1 << 20, SPINS_BEFORE_YIELDING = 1 << 22 };

typedef struct {
    const request *asked;
    cpu_set_t cores;
    int core_count, first_core;
    atomic_llong arrivals;
    atomic_bool cancelled;
} team;

typedef struct {
    team *team;
    int64_t index, meetings;
    pthread_t thread;
    reply found;
} member;

/* New threads tend to start on one core, where each would finish before the next began. */
static void move_to_own_core(const member *m) {
    const team *t = m->team;
    if (t->core_count < 2) return;
    int core = t->first_core;
    for (int64_t steps = m->index % t->core_count + 1; steps; steps -= CPU_ISSET(core, &t->cores) != 0)
        core = (core + 1) % CPU_SETSIZE;
    cpu_set_t own;
    CPU_ZERO(&own);
    CPU_SET(core, &own);
    sched_setaffinity(0, sizeof own, &own);
    sched_setaffinity(0, sizeof t->cores, &t->cores); /* the kernel may count cores, or start threads of its own */
}

/* False if the others will never come. Spinning keeps the core, which helps only if the others have their own. */
static bool meet(member *m) {
    team *t = m->team;
    int64_t everyone = ++m->meetings * t->asked->threads;
    int64_t spins = t->asked->threads <= t->core_count ? SPINS_BEFORE_YIELDING : 0;
    for (t->arrivals++; t->arrivals < everyone && !t->cancelled;)
        if (spins-- <= 0) sched_yield();
    return !t->cancelled;
}

static void *run_member(void *untyped) {
    member *m = untyped;
    move_to_own_core(m);
    /* Twice, since a thread that waited long at the first meeting may have lost its core by the end of it. */
    for (int64_t repeat = 0; repeat < m->team->asked->repeats && meet(m) && meet(m); repeat++)
        call_grid(m->team->asked, m->index, m->index + 1, &m->found);
    return NULL;
}

reply call_in_threads(const request *asked) {
    member *members = calloc((size_t)asked->threads, sizeof *members);
    if (!members) return (reply){.thread_error = ENOMEM};
    team t = {.asked = asked, .first_core = sched_getcpu()};
    if (sched_getaffinity(0, sizeof t.cores, &t.cores) == 0) t.core_count = CPU_COUNT(&t.cores);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setguardsize(&attributes, GUARD_BYTES);

    reply all = {0};
    int64_t started = 0;
    for (; started < asked->threads; started++) {
        members[started] = (member){.team = &t, .index = started};
        all.thread_error = pthread_create(&members[started].thread, &attributes, run_member, &members[started]);
        if (all.thread_error) break;
    }
    t.cancelled = all.thread_error != 0;
    for (member *m = members; m < members + started; m++) {
        pthread_join(m->thread, NULL);
        all.float_mode |= m->found.float_mode;
        all.broken_conventions |= m->found.broken_conventions;
    }
    pthread_attr_destroy(&attributes);
    free(members);
    return all;
}
