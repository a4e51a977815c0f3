/* Answers requests on the worker's socket. */
#define _DEFAULT_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "calls.h"

enum { LOST_CHANNEL = 173 };

static bool is_a_fork;
static void note_fork(void) { is_a_fork = true; }

/* Unbuffered, so that what follows a job's request is left for Python to read. */
static void receive(int channel, void *into, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = recv(channel, (char *)into + done, size - done, 0);
        if (count > 0) done += (size_t)count;
        else if (count == 0 || errno != EINTR) _exit(LOST_CHANNEL);
    }
}

static void transmit(int channel, const void *from, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = send(channel, (const char *)from + done, size - done, MSG_NOSIGNAL);
        if (count >= 0) done += (size_t)count;
        else if (errno != EINTR) _exit(LOST_CHANNEL);
    }
}

static reply answer(const request *asked) {
    if (asked->threads > 1) return call_in_threads(asked);
    reply found = {0};
    for (int64_t repeat = 0; repeat < asked->repeats; repeat++) call_grid(asked, 0, asked->shape[0], &found);
    return found;
}

/* Returns only when a Python job is announced, with that job's time limit. */
int64_t parity_serve(int channel) {
    int64_t loader[] = {(int64_t)dlopen, (int64_t)dlsym, (int64_t)dlerror, (int64_t)mmap, (int64_t)mprotect};
    pthread_atfork(NULL, NULL, note_fork);
    transmit(channel, loader, sizeof loader);
    for (;;) {
        request asked;
        receive(channel, &asked, sizeof asked);
        if (!asked.signature[0]) return asked.seconds;
        alarm((unsigned)asked.seconds); /* ends a hung kernel even if the parent is gone */
        reply found = answer(&asked);
        if (is_a_fork) _exit(0); /* a kernel's child that returns from the kernel must not answer too */
        alarm(0);
        transmit(channel, &found, sizeof found);
    }
}
