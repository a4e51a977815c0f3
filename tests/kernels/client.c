/* A user's program with an add_f32 of its own. Its threads all make their first call at once. It prints the build's
 * name and each thread's results; with an argument, it first asks whether the library can run. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>

#ifndef PARITY_PREFIXED_ONLY
#define PARITY_PREFIXED_ONLY
#endif
#include <parity_kernels.h>

enum { THREADS = 4 };
static pthread_barrier_t start;

int add_f32(int a, int b) { return a + b; }

static void *work(void *out) {
    const float x = 1, bias[] = {2, 4};
    const int32_t expert = 1;
    pthread_barrier_wait(&start);
    parity_add_id_f32(&x, bias, &expert, out, 1, 1, 1); /* it calls the library's add_f32 */
    return NULL;
}

int main(int count, char **arguments) {
    if (count > 1 && parity_refusal()) return printf("%s: %s", arguments[1], parity_refusal()) < 0;
    pthread_t threads[THREADS];
    float sums[THREADS];
    pthread_barrier_init(&start, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, &sums[i]);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    printf("%s:", parity_gemm_batch_int8_impl_name());
    for (int i = 0; i < THREADS; i++) printf(" %g", sums[i]);
    printf(" %d", add_f32(3, 4));
}
