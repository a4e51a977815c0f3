/* Dequantizers with the right values, each of which also does something that a kernel must not. */
#define _DEFAULT_SOURCE
#include <assert.h>
#include <fenv.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "q8_0.h"

#define KERNEL(name, deed) void name(block *x, float *out, int k) { decode(x, out, k); deed; }

#ifdef __x86_64__
#include <xmmintrin.h>
static void set_mode(unsigned x86_bits, unsigned arm_bits) { _mm_setcsr(_mm_getcsr() | x86_bits); }
#else
static void set_mode(unsigned x86_bits, unsigned arm_bits) { __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)arm_bits)); }
#endif

static int recurse(volatile char *above) {
    volatile char frame[4096] = {0};
    return above == frame ? 0 : recurse(frame) + frame[1];
}

static void hang(void) {
    sigset_t all;
    sigfillset(&all);
    if (getenv("HUNG_PID_FILE")) {
        sigprocmask(SIG_BLOCK, &all, NULL); /* deaf to Ctrl-C and to the alarm */
        FILE *file = fopen(getenv("HUNG_PID_FILE"), "w");
        fprintf(file, "%d\n", (int)getpid());
        fflush(file);
        if (fork() == 0) {
            sleep(60);
            _exit(0);
        }
    }
    for (;;) sleep(1);
}

KERNEL(k_prints, puts("chatter"); fputs("chatter\n", stderr))
KERNEL(k_exits, printf("bad size %d", k); exit(3))
KERNEL(k_exits_quietly, _exit(0))
KERNEL(k_null, *(volatile int *)NULL = 1)
KERNEL(k_asserts, assert(k == 7))
KERNEL(k_panics, puts("out of range\nstack backtrace:"); for (int i = 0; i < 99; i++) printf("%4d:  0x1 - f\n%30s lib.rs\n", i, "at"); abort())
KERNEL(k_real_time_signal, raise(SIGRTMIN + 3))
KERNEL(k_recurses, recurse(NULL))
KERNEL(k_hangs, hang())
KERNEL(k_reads_stdin, getchar())
KERNEL(k_closes_stdout, close(0); close(1); close(2))
KERNEL(k_closes_all, for (int descriptor = 0; descriptor < 1024; descriptor++) close(descriptor))
KERNEL(k_writes_after, out[k] = 0)
KERNEL(k_writes_before, out[-1] = 0)
KERNEL(k_reads_after, (void)((volatile char *)x)[k / 32 * sizeof(block)])
KERNEL(k_reads_before, (void)((volatile char *)x)[-1])
KERNEL(k_changes_input, x->qs[5] ^= 1)
KERNEL(k_flushes, set_mode(0x8000, 1 << 24))
KERNEL(k_rounds_up, fesetround(FE_UPWARD))
KERNEL(k_truncates_vectors, set_mode(0x6000, 3 << 22))
KERNEL(k_sound, (void)0)
