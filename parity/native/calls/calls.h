/* The library that makes a worker's calls. process.py describes the protocol, and call_table.py the arrays. */
#pragma once

#if !defined(__x86_64__) && !defined(__aarch64__) && !defined(__riscv_float_abi_double)
#error "parity can call kernels only on x86-64, AArch64 and RISC-V"
#endif

/* Where watched_call.S finds the fields of a frame. */
#define FRAME_REALS 8
#define FRAME_INTEGERS 72
#define FRAME_INTEGER_RESULT 264
#define FRAME_REAL_RESULT 272
#define FRAME_FLAGS 280
#define FRAME_SAVED 288

#ifndef __ASSEMBLER__
#include <stddef.h>
#include <stdint.h>

enum { MOST_ARGUMENTS = 24, MOST_REALS = 8, AXES = 4, MOST_SAVED = 24 };
enum { FLUSHES_TO_ZERO = 1, ROUNDS_OTHERWISE = 2 };
/* The bits below these stand for the callee-saved registers, in the order of watched_call.S. */
enum { LEFT_MMX_ON = 1 << 24, LEFT_X87_VALUES = 1 << 25, LEFT_DIRECTION_FLAG = 1 << 26 };

typedef union {
    int64_t integer;
    double real;
    float single;
} slot;

/* An argument that differs between calls. */
typedef struct {
    int64_t position;
    const slot *values;
    int64_t strides[AXES]; /* in slots; 0 along an axis that it is broadcast over */
} array_argument;

typedef struct {
    int64_t function, seconds, threads, repeats;
    char signature[32];
    int64_t shape[AXES], array_count;
    const array_argument *arrays;
    slot *results; /* NULL for a single call, whose result is in the reply */
    slot constants[MOST_ARGUMENTS];
} request;

typedef struct {
    int64_t thread_error, float_mode, broken_conventions;
    slot result;
} reply;

/* One call's registers and stack slots. Linux on each architecture gives integers and floats registers of their
 * own, spills integers to 8-byte slots and keeps a float in the low half, so one frame fits every function. */
typedef struct {
    int64_t function;
    slot reals[MOST_REALS], integers[MOST_ARGUMENTS], integer_result, real_result;
    uint64_t flags;
    uint64_t saved[MOST_SAVED]; /* put in the callee-saved registers, and replaced by what they hold afterwards */
} frame;

_Static_assert(offsetof(frame, reals) == FRAME_REALS && offsetof(frame, integers) == FRAME_INTEGERS &&
                   offsetof(frame, integer_result) == FRAME_INTEGER_RESULT &&
                   offsetof(frame, real_result) == FRAME_REAL_RESULT && offsetof(frame, flags) == FRAME_FLAGS &&
                   offsetof(frame, saved) == FRAME_SAVED,
               "watched_call.S would miss a field");

#pragma GCC visibility push(hidden)
void watched_call(frame *call);
/* Makes the calls whose first index is from `begin` up to `end`, and adds what it finds to the reply. */
void call_grid(const request *asked, int64_t begin, int64_t end, reply *found);
reply call_in_threads(const request *asked);
#pragma GCC visibility pop
#endif
