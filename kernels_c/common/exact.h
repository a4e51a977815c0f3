/* Keeps every float operation as it is written, whatever the compiler's flags, or refuses them. Each source includes
 * this before it defines a function, most of them through numbers.h or blocks.h. */
#ifndef PARITY_EXACT_H
#define PARITY_EXACT_H

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || \
    defined(__NO_SIGNED_ZEROS__)
#error "parity_kernels cannot be exact with -ffast-math, -Ofast or their parts: add -fno-fast-math for these sources"
#endif

/* 16 differs from 0 only for _Float16. */
#if __FLT_EVAL_METHOD__ != 0 && __FLT_EVAL_METHOD__ != 16
#error "parity_kernels cannot be exact with x87 arithmetic, which rounds twice: compile with -msse2 -mfpmath=sse"
#endif

_Static_assert(sizeof 0.5 == sizeof(double), "parity_kernels cannot be exact with -fsingle-precision-constant");

#ifdef __clang__
#ifdef __x86_64__
/* No macro tells of -funsafe-math-optimizations or -ffp-contract=fast. The first pragma undoes one. The other fuses
 * in spite of `contract(off)`, but not operations that may trap; those are a little slower, so the Makefile opts out. */
#pragma float_control(precise, on)
#if (defined(__FMA__) || defined(__FMA4__)) && !defined(PARITY_CONTRACTION_IS_OFF)
#pragma clang fp exceptions(maytrap)
#endif
#endif
#pragma clang fp contract(off)
#else
/* GCC 12.2's vectorizer gets the Q5_0 loops wrong for VNNI. */
#pragma GCC optimize("fp-contract=off", "no-tree-loop-vectorize", "no-tree-slp-vectorize")
#endif

#endif
