/* The state, besides registers, that a function must leave as it found it. Each check also mends what it finds. */
#pragma once
#include "calls.h"

#ifdef __x86_64__
enum { SAVED_REGISTERS = 6 };

typedef struct {
    uint32_t mxcsr;
    uint16_t x87_control;
} float_mode;

static inline float_mode current_float_mode(void) {
    float_mode mode;
    __asm__ volatile("stmxcsr %0; fnstcw %1" : "=m"(mode.mxcsr), "=m"(mode.x87_control) : : "memory");
    return mode;
}

static inline int64_t check_float_mode(float_mode clean) {
    enum { FLUSH_BITS = 0x8040, ROUNDING_BITS = 0x6000 };
    uint32_t left = current_float_mode().mxcsr;
    __asm__ volatile("ldmxcsr %0; fnclex; fldcw %1" : : "m"(clean.mxcsr), "m"(clean.x87_control) : "memory");
    return (left & FLUSH_BITS ? FLUSHES_TO_ZERO : 0) | (left & ROUNDING_BITS ? ROUNDS_OTHERWISE : 0);
}

static inline int64_t check_cpu_state(const frame *call) {
    enum { DIRECTION_FLAG = 0x400, ALL_EMPTY = 0xffff, LOW_TAG_BITS = 0x5555 };
    int64_t broken = call->flags & DIRECTION_FLAG ? LEFT_DIRECTION_FLAG : 0;
    struct { uint16_t control, pad0, status, pad1, tags, rest[9]; } x87;
    __asm__ volatile("fnstenv %0; fldcw %0" : "=m"(x87)); /* fnstenv masks every exception */
    if (x87.tags == ALL_EMPTY) return broken;
    __asm__ volatile("fnclex; emms");
    /* A tag of 3 is an empty register. Any MMX instruction fills all eight. */
    return broken | (x87.tags & x87.tags >> 1 & LOW_TAG_BITS ? LEFT_X87_VALUES : LEFT_MMX_ON);
}

#elif defined(__aarch64__)
enum { SAVED_REGISTERS = 19 };

typedef uint64_t float_mode;

static inline float_mode current_float_mode(void) {
    float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode) : : "memory");
    return mode;
}

static inline int64_t check_float_mode(float_mode clean) {
    enum { FLUSH_BITS = 1 << 24 | 1, ROUNDING_BITS = 3 << 22 };
    float_mode left = current_float_mode();
    __asm__ volatile("msr fpcr, %0; msr fpsr, xzr" : : "r"(clean) : "memory");
    return (left & FLUSH_BITS ? FLUSHES_TO_ZERO : 0) | (left & ROUNDING_BITS ? ROUNDS_OTHERWISE : 0);
}

#else
enum { SAVED_REGISTERS = 24 };

typedef uint64_t float_mode; /* the rounding direction; RISC-V has no flush to zero */

static inline float_mode current_float_mode(void) {
    float_mode mode;
    __asm__ volatile("frrm %0" : "=r"(mode) : : "memory");
    return mode;
}

static inline int64_t check_float_mode(float_mode clean) {
    float_mode left = current_float_mode();
    __asm__ volatile("fsrm %0" : : "r"(clean) : "memory");
    return left ? ROUNDS_OTHERWISE : 0;
}
#endif

#ifndef __x86_64__
static inline int64_t check_cpu_state(const frame *call) {
    (void)call;
    return 0;
}
#endif
