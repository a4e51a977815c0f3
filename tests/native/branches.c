/* Kernels for test_line_coverage.py, which finds lines by the comments that end them. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

volatile long sink, other_sink;

__attribute__((cold, noinline)) void complain(long rows) { other_sink = rows; }

static inline __attribute__((always_inline)) void split(long rows) {
    sink = rows / 3; /* inlined */
}

long dispatch(long rows) {
    if (rows > 1000000) {
        sink = rows * 5; /* large */
        sink ^= 77; /* large */
        split(rows); /* call */
    }
    if (rows < 0) {
        complain(rows); /* cold */
        other_sink += 9; /* cold */
    }
    return rows + 1;
}

long other(long rows) {
    if (rows == 7)
        other_sink = 11; /* seven */
    return rows;
}

long crash(long how) {
    if (how == 1) {
        other_sink = 13; /* before the crash */
        abort();
    }
    if (how == 2)
        __builtin_trap();
    if (how == 3)
        raise(SIGTRAP);
    if (how == 4)
#ifdef __x86_64__
        __asm__ volatile("int3");
#else
        __asm__ volatile("brk #0");
#endif
    if (how == 5)
        *(volatile char *)"a constant" = 0;
    return 0;
}

enum { THREADS = 8 };
static pthread_barrier_t barrier;

static void *run_together(void *result) {
    pthread_barrier_wait(&barrier);
    *(long *)result = dispatch(2000000) + dispatch(-1);
    return NULL;
}

long threads(void) {
    pthread_t all[THREADS];
    long results[THREADS], sum = 0;
    pthread_barrier_init(&barrier, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) pthread_create(&all[i], NULL, run_together, &results[i]);
    for (int i = 0; i < THREADS; i++) pthread_join(all[i], NULL);
    for (int i = 0; i < THREADS; i++) sum += results[i];
    return sum;
}

#ifdef __x86_64__
long intrinsics(__m128i *vectors) {
    if (vectors)
        _mm_storeu_si128(vectors, _mm_add_epi32(_mm_loadu_si128(vectors), _mm_loadu_si128(vectors + 1))); /* simd */
    return 0;
}
#endif
