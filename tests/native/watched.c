/* Functions that show how a worker calls: its arguments, the conventions that it checks, and its threads. */
#define _GNU_SOURCE
#include <fenv.h>
#include <pthread.h>
#include <stdint.h>
#include <unistd.h>

#define NAKED(name, body) __asm__(".text\n.globl " #name "\n.type " #name ", %function\n" #name ":\n" body "\nret\n");

#ifdef __x86_64__
#define SPOIL(name) NAKED(spoil_##name, "btc $40, %" #name)
SPOIL(rbx) SPOIL(rbp) SPOIL(r12) SPOIL(r13) SPOIL(r14) SPOIL(r15)
NAKED(swap_two, "xchg %r12, %r13")
NAKED(spoil_if_one, "cmp $1, %rdi; jne 1f; xor %ebx, %ebx; 1: mov %rdi, %rax")
NAKED(spoil_only_scratch, "xor %r10d, %r10d; xor %r11d, %r11d; pxor %xmm8, %xmm8; pxor %mm0, %mm0; emms")
NAKED(leave_mmx, "pxor %mm0, %mm0")
NAKED(leave_x87, "fld1")
NAKED(leave_direction, "std")
NAKED(leave_all, "xor %ebx, %ebx; fld1; std")
#else
#define SPOIL(name) NAKED(spoil_##name, "eor " #name ", " #name ", 1 << 40")
#define SPOIL_REAL(name) NAKED(spoil_##name, "fmov " #name ", xzr")
SPOIL(x19) SPOIL(x20) SPOIL(x21) SPOIL(x22) SPOIL(x23) SPOIL(x24) SPOIL(x25) SPOIL(x26) SPOIL(x27) SPOIL(x28) SPOIL(x29)
SPOIL_REAL(d8) SPOIL_REAL(d9) SPOIL_REAL(d10) SPOIL_REAL(d11)
SPOIL_REAL(d12) SPOIL_REAL(d13) SPOIL_REAL(d14) SPOIL_REAL(d15)
NAKED(swap_two, "mov x9, x21; mov x21, x22; mov x22, x9")
NAKED(spoil_if_one, "cmp x0, 1; b.ne 1f; mov x19, 0; 1:")
NAKED(spoil_only_scratch, "mov x9, 0; mov x18, 0; mov v8.d[1], xzr") /* only the low half of v8 is saved */
#endif

double long_square(double x) { volatile long double wide = x; return (double)(wide * wide); }

int64_t digits(int64_t a, int64_t b, int64_t c, int64_t d) { return a * 1000 + b * 100 + c * 10 + d; }

float mixed(int a, float b, int64_t c, double d) { return (float)(a + b * c + d); }

#define EIGHT(type, n) type n##0, type n##1, type n##2, type n##3, type n##4, type n##5, type n##6, type n##7
#define LIST(n) n##0, n##1, n##2, n##3, n##4, n##5, n##6, n##7
int64_t pick_integer(EIGHT(int64_t, a), EIGHT(int64_t, b), EIGHT(int64_t, c)) {
    return (int64_t[]){LIST(a), LIST(b), LIST(c)}[a0];
}
double pick_real(int index, EIGHT(double, a)) { return (double[]){LIST(a)}[index]; }

typedef struct { int64_t a, b, c; } triple;
int64_t from_struct(triple t) { return digits(0, t.a, t.b, t.c); }

int64_t count(int64_t *counter) { return __atomic_add_fetch(counter, 1, __ATOMIC_SEQ_CST); }

int64_t thread_id(void) { return (int64_t)pthread_self(); }

void through_static(int64_t value, int64_t *mismatches) {
    static volatile int64_t buffer[64];
    for (int i = 0; i < 64; i++) buffer[i] = value;
    for (int i = 0; i < 64; i++)
        if (buffer[i] != value) count(mismatches);
}

int use_stack(int64_t bytes) {
    volatile char frame[bytes];
    for (int64_t i = bytes - 1; i >= 0; i -= 4096) frame[i] = 1;
    return frame[bytes - 1];
}

void round_up_if(int wanted) { if (wanted) fesetround(FE_UPWARD); }

void hang_if(int wanted) { while (wanted) sleep(1); }

static void *linger(void *wanted) { hang_if(wanted != NULL); return NULL; }

void start_thread(void *leave_running) {
    pthread_t thread;
    pthread_create(&thread, NULL, linger, leave_running);
    if (!leave_running) pthread_join(thread, NULL);
}
