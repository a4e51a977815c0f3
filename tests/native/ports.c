/* A Q8_0 dot product in the vector instructions of each newer target, and a twin with a fault that is typical there. */
#include <stdbool.h>

#include "q8_0.h"

#if defined(__ARM_FEATURE_SVE)
#include <arm_sve.h>

/* The fault steps by the 128 bits of its author's machine. */
static int32_t codes_dot(const int8_t *w, const int8_t *x, bool faulty) {
    svint32_t sums = svdup_s32(0);
    for (int i = 0; i < 32; i += faulty ? 16 : (int)svcntb()) {
        svbool_t inside = svwhilelt_b8(i, 32);
        sums = svdot(sums, svld1(inside, w + i), svld1(inside, x + i));
    }
    return (int32_t)svaddv(svptrue_b32(), sums);
}

#elif defined(__ARM_FEATURE_MATMUL_INT8)
#include <arm_neon.h>

/* smmla multiplies each half of one vector with each of the other. The fault takes a product off the diagonal. */
static int32_t codes_dot(const int8_t *w, const int8_t *x, bool faulty) {
    int32x4_t sums = vdupq_n_s32(0);
    for (int i = 0; i < 32; i += 16) sums = vmmlaq_s32(sums, vld1q_s8(w + i), vld1q_s8(x + i));
    return sums[0] + sums[faulty ? 2 : 3];
}

#elif defined(__riscv_vector)
/* The fault takes a register to hold a whole block, as it does from 256 bits. GCC 12 has no intrinsics for this. */
static int32_t codes_dot(const int8_t *w, const int8_t *x, bool faulty) {
    long sum = 0, taken;
    for (long i = 0; i < 32; i += faulty ? 32 : taken)
        __asm__ volatile("vsetivli zero, 1, e32, m1, ta, ma; vmv.s.x v6, %[sum];"
                         "vsetvli %[taken], %[left], e8, m1, ta, ma;"
                         "vle8.v v1, (%[w]); vle8.v v2, (%[x]); vwmul.vv v4, v1, v2;"
                         "vsetvli zero, zero, e16, m2, ta, ma; vwredsum.vs v6, v4, v6;"
                         "vsetivli zero, 1, e32, m1, ta, ma; vmv.x.s %[sum], v6"
                         : [sum] "+r"(sum), [taken] "=&r"(taken)
                         : [left] "r"(32 - i), [w] "r"(w + i), [x] "r"(x + i)
                         : "memory");
    return (int32_t)sum;
}

#elif defined(__wasm_simd128__)
#include <wasm_simd128.h>

/* The fault widens the weights without their signs. */
static int32_t codes_dot(const int8_t *w, const int8_t *x, bool faulty) {
    v128_t sums = wasm_i32x4_splat(0);
    for (int i = 0; i < 32; i += 8) {
        v128_t weights = faulty ? wasm_u16x8_load8x8(w + i) : wasm_i16x8_load8x8(w + i);
        sums = wasm_i32x4_add(sums, wasm_i32x4_dot_i16x8(weights, wasm_i16x8_load8x8(x + i)));
    }
    __i32x4 lanes = (__i32x4)sums;
    return lanes[0] + lanes[1] + lanes[2] + lanes[3];
}
#endif

static float row_dot(const block *w, const block *x, int k, bool faulty) {
    float sum = 0;
    for (int b = 0; b < k / 32; b++) sum += half(w[b].d) * half(x[b].d) * codes_dot(w[b].qs, x[b].qs, faulty);
    return sum;
}

float sound(const block *w, const block *x, int k) { return row_dot(w, x, k, false); }
float faulty(const block *w, const block *x, int k) { return row_dot(w, x, k, true); }

float reads_on(const block *w, const block *x, int k) {
    (void)*(volatile const uint16_t *)&w[k / 32].d;
    return sound(w, x, k);
}
