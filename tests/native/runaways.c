/* Kernels that fork, allocate or print too much. Each stops by itself, so that a failing test harms no machine. */
#define _DEFAULT_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "q8_0.h"

#define KERNEL(name, deed) void name(block *x, float *out, int k) { decode(x, out, k); deed; }
enum { MIB = 1 << 20 };

/* The child holds the test's pipe open for as long as it lives. */
static void leave_a_child(void) {
    static int has_child;
    if (has_child++) return;
    int pipe = open(getenv("CHILD_PIPE"), O_WRONLY);
    if (write(pipe, "!", 1) == 1 && fork() == 0) {
        sleep(60);
        _exit(0);
    }
    close(pipe);
}

static void *volatile kept;

static void leak(int mebibytes) {
    static int leaked;
    for (; mebibytes > 0 && leaked < 256; mebibytes--, leaked++) kept = memset(malloc(MIB), 1, MIB);
}

/* Returns once what it printed has been thrown away. */
static void flood(void) {
    static char text[MIB];
    static int has_flooded;
    if (has_flooded++) return;
    for (int i = 0; i < 32; i++)
        if (write(1, text, MIB) < 0) abort();
    for (struct stat file; fstat(1, &file) == 0 && file.st_size > 9 * MIB;) usleep(1000);
}

KERNEL(leaves_a_child, leave_a_child())
KERNEL(forks_and_aborts, leave_a_child(); abort())
KERNEL(returns_twice, if (fork()) wait(NULL))
KERNEL(allocates, leak(256); sleep(60))
KERNEL(leaks_in_each_call, leak(64); usleep(60000))
KERNEL(floods, flood())
