/* Quantized kernels whose output bits are those of llama.cpp's `x64` build (its generic code: multiply, round,
 * add, round; no FMA), on every ISA, for every batch size and every split of the rows.
 *
 * All functions
 *   - allocate nothing, start no thread, keep no state and use under 128 KiB of stack whatever the sizes;
 *   - touch no byte outside the stated buffers, which must not overlap an output unless it is allowed below;
 *   - take `void *` buffers at any alignment, and `float *` buffers at a float's;
 *   - take sizes that are not negative, 0 included; K and n are multiples of the block's length;
 *   - expect the default floating-point mode: round to nearest, subnormals not flushed.
 * A `_ref` twin is plain scalar code, the same in every build.
 *
 * Names. PARITY_FN(void, add_f32, (...)) declares parity_add_f32, and plain add_f32 as well unless PARITY_PREFIXED_ONLY
 * is defined. Shared libraries have both names, and the static library only the first.
 *
 * The `dispatch` library holds a build for each ISA. Its first call, from any thread, chooses the best that the CPU
 * runs, or the one that the environment's PARITY_KERNELS_ISA names, for the life of the process. It asks Linux for
 * AMX tiles itself. A library for one ISA does not check the CPU, and the caller of `amx` must first get
 * permission for tile data: syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, 18).
 *
 * Blocks are GGUF's, little-endian. Weights W pair with activations X:
 *
 *   W       elements  bytes   X          W       elements  bytes   X          X      elements  bytes
 *   q4_0    32        18      q8_0       q2_k    256       84      q8_k       q8_0   32        34
 *   q4_1    32        20      q8_1       q3_k    256       110     q8_k       q8_1   32        36
 *   q5_0    32        22      q8_0       q4_k    256       144     q8_k       q8_k   256       292
 *   q5_1    32        24      q8_1       q5_k    256       176     q8_k
 *   q8_0    32        34      q8_0       q6_k    256       210     q8_k
 *   iq4_nl  32        18      q8_0       iq4_xs  256       136     q8_k
 *   mxfp4   32        17      q8_0       iq1_s   256       50      q8_k
 *   nvfp4   64        36      q8_0       iq1_m   256       56      q8_k
 *   q1_0    128       18      q8_0       iq2_xxs 256       66      q8_k
 *   q2_0    64        18      q8_0       iq2_xs  256       74      q8_k
 *   tq1_0   256       54      q8_k       iq2_s   256       82      q8_k
 *   tq2_0   256       66      q8_k       iq3_xxs 256       98      q8_k
 *                                        iq3_s   256       110     q8_k
 *
 * Any codes are allowed, -128 too. Scales must be finite, and a Q8_K block's `bsums` true. */
#ifndef PARITY_KERNELS_H
#define PARITY_KERNELS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#ifdef PARITY_PREFIXED_ONLY
#define PARITY_FN(type, name, parameters) type parity_##name parameters
#else
#define PARITY_FN(type, name, parameters) type parity_##name parameters; type name parameters
#endif

/* NULL, or why the `dispatch` library cannot obey PARITY_KERNELS_ISA. Any other function then prints this and aborts. */
const char *parity_refusal(void);

/* The build's name, such as "AVX-512 VNNI". The string is static. */
PARITY_FN(const char *, gemm_batch_int8_impl_name, (void));

/* ---- Matrix products: C[M,N] = A[M,K] x B[N,K]^T ----
 *
 *   A     M rows (tokens) of K elements, as X blocks, rows back to back
 *   B     N rows of K elements, as W blocks, rows back to back
 *   bias  N floats, or NULL. bias[n] is added last, to the finished sum
 *   C     M rows of N floats, all overwritten. With K = 0 that is 0 + bias
 *
 * Float order. Each output starts at s = +0 and takes the blocks in order; every operation rounds to float32.
 * dw and dx are the two blocks' scales, and S is their exact integer dot, sub-block scales included.
 *
 *   q4_0                       s += (S * dw) * dx
 *   q5_0, q8_0, iq4_nl, mxfp4  s += (dw * dx) * S
 *   q4_1, q5_1                 s += (dw * dx) * S + m * sx, with the weights' offset m and Q8_1's stored sum sx
 *   iq4_xs                     s += ((dw * dx) * scale) * S, for each 32 elements, S without their scale
 *   q2_k                       s += (dw * dx) * S - (dmin * dx) * Z, where Z is the exact sum of min * bsum
 *   q3_k, q6_k                 a[l] += (dw * dx) * S[l], where S[l] covers the elements whose index is l mod 8;
 *                              after the last block, s += a[0], s += a[1], ... s += a[7]
 *   q4_k, q5_k                 as q3_k, and each block also does s -= (dmin * dx) * Z
 *   nvfp4                      s += (dw * dx) * S, for each 16 elements
 *   q1_0, q2_0                 s += dw * t, where t starts at +0 and takes dx * S for each 32 elements
 *   tq1_0, tq2_0, iq3_s        s += (dw * dx) * S
 *   iq1_s, iq1_m               the same, with S in exact eighths
 *   iq2_xxs, iq2_xs, iq2_s     the same, and the finished sum is multiplied by 1/8; for iq3_xxs, by 1/4 */
PARITY_FN(void, gemm_nt_q4_0_q8_0, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q4_1_q8_1, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q5_0_q8_0, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q5_1_q8_1, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q8_0_q8_0, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q2_k_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q3_k_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q4_k_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q5_k_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q6_k_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq4_nl_q8_0, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq4_xs_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_mxfp4_q8_0, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_nvfp4_q8_0, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q1_0_q8_0, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q2_0_q8_0, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_tq1_0_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_tq2_0_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq1_s_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq1_m_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq2_xxs_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq2_xs_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq2_s_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq3_xxs_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq3_s_q8_k, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K));

PARITY_FN(void, gemm_nt_q4_0_q8_0_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q4_1_q8_1_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q5_0_q8_0_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q5_1_q8_1_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q8_0_q8_0_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q2_k_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q3_k_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q4_k_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q5_k_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q6_k_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq4_nl_q8_0_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq4_xs_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_mxfp4_q8_0_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_nvfp4_q8_0_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q1_0_q8_0_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_q2_0_q8_0_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_tq1_0_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_tq2_0_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq1_s_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq1_m_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq2_xxs_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq2_xs_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq2_s_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq3_xxs_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));
PARITY_FN(void, gemm_nt_iq3_s_q8_k_ref, (const void *A, const void *B, float *C, int M, int N, int K));

/* ---- Matrix products over weights packed beforehand: the same bits, sooner ----
 *
 * pack_W rearranges B[N,K] into `packed`, and writes all of its packed_size_W(N, K) bytes. The layout and
 * the sizes differ between ISAs and between versions, so never store packed weights or give them to another process,
 * where the `dispatch` library may choose otherwise. They hold no pointers, so they may be moved in memory. A 64-byte
 * boundary is fastest.
 *
 * gemm_packed_W_X takes the N and K that pack_W took. It writes the columns row_begin <= n < row_end of C[M,N]
 * and no others, for any 0 <= row_begin <= row_end <= N; bias and C are still those of the whole matrix.
 * Ranges that start at a multiple of 64 waste no work. `workspace` is workspace_size_W(M, K) bytes, whose
 * contents mean nothing before or after the call. Concurrent calls may share all but the workspace. */
PARITY_FN(size_t, packed_size_q4_0, (int N, int K));
PARITY_FN(size_t, workspace_size_q4_0, (int M, int K));
PARITY_FN(void, pack_q4_0, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_q4_0_q8_0, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_q4_1, (int N, int K));
PARITY_FN(size_t, workspace_size_q4_1, (int M, int K));
PARITY_FN(void, pack_q4_1, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_q4_1_q8_1, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_q5_0, (int N, int K));
PARITY_FN(size_t, workspace_size_q5_0, (int M, int K));
PARITY_FN(void, pack_q5_0, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_q5_0_q8_0, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_q5_1, (int N, int K));
PARITY_FN(size_t, workspace_size_q5_1, (int M, int K));
PARITY_FN(void, pack_q5_1, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_q5_1_q8_1, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_q8_0, (int N, int K));
PARITY_FN(size_t, workspace_size_q8_0, (int M, int K));
PARITY_FN(void, pack_q8_0, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_q8_0_q8_0, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_q2_k, (int N, int K));
PARITY_FN(size_t, workspace_size_q2_k, (int M, int K));
PARITY_FN(void, pack_q2_k, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_q2_k_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_q3_k, (int N, int K));
PARITY_FN(size_t, workspace_size_q3_k, (int M, int K));
PARITY_FN(void, pack_q3_k, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_q3_k_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_q4_k, (int N, int K));
PARITY_FN(size_t, workspace_size_q4_k, (int M, int K));
PARITY_FN(void, pack_q4_k, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_q4_k_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_q5_k, (int N, int K));
PARITY_FN(size_t, workspace_size_q5_k, (int M, int K));
PARITY_FN(void, pack_q5_k, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_q5_k_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_q6_k, (int N, int K));
PARITY_FN(size_t, workspace_size_q6_k, (int M, int K));
PARITY_FN(void, pack_q6_k, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_q6_k_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_iq4_nl, (int N, int K));
PARITY_FN(size_t, workspace_size_iq4_nl, (int M, int K));
PARITY_FN(void, pack_iq4_nl, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_iq4_nl_q8_0, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_iq4_xs, (int N, int K));
PARITY_FN(size_t, workspace_size_iq4_xs, (int M, int K));
PARITY_FN(void, pack_iq4_xs, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_iq4_xs_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_mxfp4, (int N, int K));
PARITY_FN(size_t, workspace_size_mxfp4, (int M, int K));
PARITY_FN(void, pack_mxfp4, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_mxfp4_q8_0, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_nvfp4, (int N, int K));
PARITY_FN(size_t, workspace_size_nvfp4, (int M, int K));
PARITY_FN(void, pack_nvfp4, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_nvfp4_q8_0, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_q1_0, (int N, int K));
PARITY_FN(size_t, workspace_size_q1_0, (int M, int K));
PARITY_FN(void, pack_q1_0, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_q1_0_q8_0, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_q2_0, (int N, int K));
PARITY_FN(size_t, workspace_size_q2_0, (int M, int K));
PARITY_FN(void, pack_q2_0, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_q2_0_q8_0, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_tq1_0, (int N, int K));
PARITY_FN(size_t, workspace_size_tq1_0, (int M, int K));
PARITY_FN(void, pack_tq1_0, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_tq1_0_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_tq2_0, (int N, int K));
PARITY_FN(size_t, workspace_size_tq2_0, (int M, int K));
PARITY_FN(void, pack_tq2_0, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_tq2_0_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_iq1_s, (int N, int K));
PARITY_FN(size_t, workspace_size_iq1_s, (int M, int K));
PARITY_FN(void, pack_iq1_s, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_iq1_s_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_iq1_m, (int N, int K));
PARITY_FN(size_t, workspace_size_iq1_m, (int M, int K));
PARITY_FN(void, pack_iq1_m, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_iq1_m_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_iq2_xxs, (int N, int K));
PARITY_FN(size_t, workspace_size_iq2_xxs, (int M, int K));
PARITY_FN(void, pack_iq2_xxs, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_iq2_xxs_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_iq2_xs, (int N, int K));
PARITY_FN(size_t, workspace_size_iq2_xs, (int M, int K));
PARITY_FN(void, pack_iq2_xs, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_iq2_xs_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_iq2_s, (int N, int K));
PARITY_FN(size_t, workspace_size_iq2_s, (int M, int K));
PARITY_FN(void, pack_iq2_s, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_iq2_s_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_iq3_xxs, (int N, int K));
PARITY_FN(size_t, workspace_size_iq3_xxs, (int M, int K));
PARITY_FN(void, pack_iq3_xxs, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_iq3_xxs_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

PARITY_FN(size_t, packed_size_iq3_s, (int N, int K));
PARITY_FN(size_t, workspace_size_iq3_s, (int M, int K));
PARITY_FN(void, pack_iq3_s, (const void *B, void *packed, int N, int K));
PARITY_FN(void, gemm_packed_iq3_s_q8_k, (const void *A, const void *packed, const float *bias, float *C, int M, int N,
          int K, int row_begin, int row_end, void *workspace));

/* Undoes pack_W for the rows row_begin <= n < row_end, and writes them from the start of `rows`. */
PARITY_FN(void, unpack_q4_0, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_q4_1, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_q5_0, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_q5_1, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_q8_0, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_q2_k, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_q3_k, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_q4_k, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_q5_k, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_q6_k, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_iq4_nl, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_iq4_xs, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_mxfp4, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_nvfp4, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_q1_0, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_q2_0, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_tq1_0, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_tq2_0, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_iq1_s, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_iq1_m, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_iq2_xxs, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_iq2_xs, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_iq2_s, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_iq3_xxs, (const void *packed, void *rows, int K, int row_begin, int row_end));
PARITY_FN(void, unpack_iq3_s, (const void *packed, void *rows, int K, int row_begin, int row_end));

/* ---- Dequantizers: n elements, as blocks in src, to n floats in dst ----
 *
 * q is an element's integer value: its code less the type's zero point, or its table entry.
 *
 *   q4_0, q5_0, q8_0, iq4_nl, mxfp4   d * q
 *   q4_1, q5_1                        d * q + m
 *   q3_k, q6_k, iq4_xs                (d * scale) * q
 *   q2_k, q4_k, q5_k                  (d * scale) * q - dmin * min
 *   nvfp4, q1_0, q2_0, tq1_0, tq2_0   d * q
 *   iq1, iq2 and iq3 types            d * scale * q, which is exact
 *   f16, bf16, f8_e4m3                the same value; n is any count. A NaN stays a NaN */
PARITY_FN(void, dequant_q4_0, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q4_1, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q5_0, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q5_1, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q8_0, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q2_k, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q3_k, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q4_k, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q5_k, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q6_k, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq4_nl, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq4_xs, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_mxfp4, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_nvfp4, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q1_0, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q2_0, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_tq1_0, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_tq2_0, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq1_s, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq1_m, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq2_xxs, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq2_xs, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq2_s, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq3_xxs, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq3_s, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_f16, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_bf16, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_f8_e4m3, (const void *src, float *dst, int64_t n));

PARITY_FN(void, dequant_q4_0_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q4_1_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q5_0_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q5_1_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q8_0_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q2_k_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q3_k_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q4_k_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q5_k_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q6_k_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq4_nl_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq4_xs_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_mxfp4_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_nvfp4_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q1_0_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_q2_0_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_tq1_0_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_tq2_0_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq1_s_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq1_m_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq2_xxs_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq2_xs_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq2_s_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq3_xxs_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_iq3_s_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_f16_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_bf16_ref, (const void *src, float *dst, int64_t n));
PARITY_FN(void, dequant_f8_e4m3_ref, (const void *src, float *dst, int64_t n));

/* ---- Quantizers: n floats in src to n elements, as blocks in dst ----
 *
 *   q8_0       d = max|x| / 127, stored as a half. q = x * (1 / d), rounded with ties away from zero; 0 if d is 0
 *   q8_1       as q8_0, and the half of d * sum(q), from the unrounded d
 *   q8_k       k = -127 / v, for the first element v of largest magnitude. q = k * x, rounded with ties to even.
 *              d = 1 / k, and `bsums` holds the sum of each 16 codes. A block of zeros becomes zero bytes
 *   f16, bf16  rounded with ties to even; n is any count. A NaN stays a NaN
 *   f8_e4m3    the same, and anything larger than 448 becomes 448, with its sign
 *
 * A block's input must be finite, and its largest magnitude 0 or at least 1e-35. Other input is safe, but the
 * bytes of that block are unspecified, as they are in llama.cpp. */
PARITY_FN(void, quant_q8_0, (const float *src, void *dst, int64_t n));
PARITY_FN(void, quant_q8_1, (const float *src, void *dst, int64_t n));
PARITY_FN(void, quant_q8_k, (const float *src, void *dst, int64_t n));
PARITY_FN(void, quant_f16, (const float *src, void *dst, int64_t n));
PARITY_FN(void, quant_bf16, (const float *src, void *dst, int64_t n));
PARITY_FN(void, quant_f8_e4m3, (const float *src, void *dst, int64_t n));

PARITY_FN(void, quant_q8_0_ref, (const float *src, void *dst, int64_t n));
PARITY_FN(void, quant_q8_1_ref, (const float *src, void *dst, int64_t n));
PARITY_FN(void, quant_q8_k_ref, (const float *src, void *dst, int64_t n));
PARITY_FN(void, quant_f16_ref, (const float *src, void *dst, int64_t n));
PARITY_FN(void, quant_bf16_ref, (const float *src, void *dst, int64_t n));
PARITY_FN(void, quant_f8_e4m3_ref, (const float *src, void *dst, int64_t n));

/* ---- The rest of a decoder. None of these has a `_ref` twin; the `scalar` build has them in scalar code ----
 *
 * In place. From add_f32 to rope_multi_f32, and in add_id_f32, `out` may be the very buffer that is `x`, `y`, `gate`
 * or `up`, or a `mask` of its own shape; in rope_qk_f32, `out` may be `x` and `y_out` may be `y`. That covers every op
 * that ggml runs in place. The bits are the same. A partial overlap is never allowed.
 *
 * Rows lie back to back, and k is any count. Every operation rounds to float32 unless it is said to be in double.
 * sinf, cosf, powf, expf and logf are the host's libm, as in llama.cpp, so their bits are the host's too. So are tanhf,
 * log1pf and erff, except on Arm, where we take the steps of x86-64's glibc. */

/* As the products above, for attention and for unquantized weights. The strides are the bytes from one row to the
 * next. The products w * x are summed in element order from +0: in double, or for f8_e4m3 in float32. */
PARITY_FN(void, gemm_nt_f32_f32, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K,
          size_t a_stride, size_t b_stride));
PARITY_FN(void, gemm_nt_f16_f32, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K,
          size_t a_stride, size_t b_stride));
PARITY_FN(void, gemm_nt_bf16_bf16, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K,
          size_t a_stride, size_t b_stride));
PARITY_FN(void, gemm_nt_f8_e4m3_f32, (const void *A, const void *B, const float *bias, float *C, int M, int N, int K,
          size_t a_stride, size_t b_stride));

/* out[i] = table[indices[i]], dequantized, for i < rows. Every index must be a row of the table. */
PARITY_FN(void, get_rows_q4_0, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_q4_1, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_q5_0, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_q5_1, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_q8_0, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_q2_k, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_q3_k, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_q4_k, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_q5_k, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_q6_k, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_iq4_nl, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_iq4_xs, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_mxfp4, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_nvfp4, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_q1_0, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_q2_0, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_tq1_0, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_tq2_0, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_iq1_s, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_iq1_m, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_iq2_xxs, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_iq2_xs, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_iq2_s, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_iq3_xxs, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_iq3_s, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_f32, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_f16, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_bf16, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));
PARITY_FN(void, get_rows_f8_e4m3, (const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k));

/* The KV store: cache[indices[i]] = x[i], rounded as by quant_f16, for i < rows. Other rows are left alone. */
PARITY_FN(void, set_rows_f32, (const float *x, const int64_t *indices, void *cache, int64_t rows, int64_t k));
PARITY_FN(void, set_rows_f16, (const float *x, const int64_t *indices, void *cache, int64_t rows, int64_t k));

/* The same for other caches. bf16, f8_e4m3 and q8_0 are as by their quantizers above. For the others k is a
 * multiple of 32, x is finite, `peak` is a block's first value of largest magnitude, and 1 / 0 counts as 0.
 * d and m are stored as halves.
 *
 *   q4_0, q5_0   d = peak / -z, where z is 8 or 16;  code = x * (1 / d) + (z + 0.5), cut toward 0, at most 2z - 1
 *   q4_1, q5_1   m = min(x);  d = (max(x) - m) / top, where top is 15 or 31;  code = (x - m) * (1 / d) + 0.5, cut
 *   iq4_nl       q = the level nearest to x * (1 / (peak / -127)), the higher at a tie;  w = (x * x) * q;
 *                d = sum(w * x) / sum(w * q), each in element order. Below a peak of 1e-15 the block is all zeros */
PARITY_FN(void, set_rows_bf16, (const float *x, const int64_t *indices, void *cache, int64_t rows, int64_t k));
PARITY_FN(void, set_rows_f8_e4m3, (const float *x, const int64_t *indices, void *cache, int64_t rows, int64_t k));
PARITY_FN(void, set_rows_q8_0, (const float *x, const int64_t *indices, void *cache, int64_t rows, int64_t k));
PARITY_FN(void, set_rows_q4_0, (const float *x, const int64_t *indices, void *cache, int64_t rows, int64_t k));
PARITY_FN(void, set_rows_q4_1, (const float *x, const int64_t *indices, void *cache, int64_t rows, int64_t k));
PARITY_FN(void, set_rows_q5_0, (const float *x, const int64_t *indices, void *cache, int64_t rows, int64_t k));
PARITY_FN(void, set_rows_q5_1, (const float *x, const int64_t *indices, void *cache, int64_t rows, int64_t k));
PARITY_FN(void, set_rows_iq4_nl, (const float *x, const int64_t *indices, void *cache, int64_t rows, int64_t k));

PARITY_FN(void, add_f32, (const float *x, const float *y, float *out, int64_t n));
PARITY_FN(void, mul_f32, (const float *x, const float *y, float *out, int64_t n));
PARITY_FN(void, sub_f32, (const float *x, const float *y, float *out, int64_t n));
PARITY_FN(void, div_f32, (const float *x, const float *y, float *out, int64_t n));
PARITY_FN(void, neg_f32, (const float *x, float *out, int64_t n));
PARITY_FN(void, sqr_f32, (const float *x, float *out, int64_t n));
PARITY_FN(void, sqrt_f32, (const float *x, float *out, int64_t n));
PARITY_FN(void, abs_f32, (const float *x, float *out, int64_t n));
PARITY_FN(void, ceil_f32, (const float *x, float *out, int64_t n));

/* A half goes away from 0. */
PARITY_FN(void, round_f32, (const float *x, float *out, int64_t n));

/* 1 where x is above 0, and for sgn -1 where it is below. Elsewhere +0, for a NaN too. */
PARITY_FN(void, step_f32, (const float *x, float *out, int64_t n));
PARITY_FN(void, sgn_f32, (const float *x, float *out, int64_t n));

/* x * scale + shift, not fused. A shift of 0 is not added. */
PARITY_FN(void, scale_f32, (const float *x, float *out, int64_t n, float scale, float shift));

/* A NaN becomes `max`. */
PARITY_FN(void, clamp_f32, (const float *x, float *out, int64_t n, float min, float max));

/* x, and gate * up, where x or the gate is above 0. Elsewhere +0. */
PARITY_FN(void, relu_f32, (const float *x, float *out, int64_t n));
PARITY_FN(void, reglu_f32, (const float *gate, const float *up, float *out, int64_t n));

/* These call libm for each element. Below, g = min(gate, limit), and u is `up` clamped to -limit and limit.
 *
 *   sigmoid       1 / (1 + expf(-x))
 *   softplus      x above 20, else log1pf(expf(x))
 *   gelu_erf      0.5 * x * (1 + erff(x * sqrt(0.5)))
 *   geglu_erf     gelu_erf(gate) * up
 *   swiglu_clamp  g / (1 + expf(-g)) * u
 *   swiglu_oai    g / (1 + expf(alpha * -g)) * (u + 1) */
PARITY_FN(void, exp_f32, (const float *x, float *out, int64_t n));
PARITY_FN(void, log_f32, (const float *x, float *out, int64_t n));
PARITY_FN(void, tanh_f32, (const float *x, float *out, int64_t n));
PARITY_FN(void, sigmoid_f32, (const float *x, float *out, int64_t n));
PARITY_FN(void, softplus_f32, (const float *x, float *out, int64_t n));
PARITY_FN(void, gelu_erf_f32, (const float *x, float *out, int64_t n));
PARITY_FN(void, geglu_erf_f32, (const float *gate, const float *up, float *out, int64_t n));
PARITY_FN(void, swiglu_clamp_f32, (const float *gate, const float *up, float *out, int64_t n, float limit));
PARITY_FN(void, swiglu_oai_f32, (const float *gate, const float *up, float *out, int64_t n, float alpha, float limit));

/* For each row, x * (1 / max(sqrtf(sum), eps)). The squares x * x are summed in element order in double. */
PARITY_FN(void, l2_norm_f32, (const float *x, float *out, int64_t rows, int64_t k, float eps));

/* For each row, (x * (1 / sqrt(mean + eps))) * weight. `weight` is k floats, or NULL. The squares x * x are summed
 * in element order in double, and divided by k in double to give the mean. */
PARITY_FN(void, rms_norm_f32, (const float *x, const float *weight, float *out, int64_t rows, int64_t k, float eps));

/* For each row, ((x - mean) * (1 / sqrt(variance + eps))) * weight + bias. `weight` and `bias` are k floats, or NULL.
 * The mean is a sum in double, rounded to float and divided by k. The variance is summed and divided by k in double;
 * its terms are the squares of x - mean, grouped as the terms of soft_max's sum are. */
PARITY_FN(void, layer_norm_f32, (const float *x, const float *weight, const float *bias, float *out, int64_t rows,
          int64_t k, float eps));

/* Each row times 1 / sqrtf(k), and then (u, v) becomes (u + v, u - v) at the distances 1, 2, 4, ... k is a power of two. */
PARITY_FN(void, hadamard_f32, (const float *x, float *out, int64_t rows, int64_t k));

/* 0 up to -10, and x from 10. Between them, with h = x rounded to half precision, and rounded to it again:
 * 0.5 * h * (1 + tanhf(sqrt(2 / pi) * h * (1 + 0.044715 * h * h))) */
PARITY_FN(void, gelu_f32, (const float *x, float *out, int64_t k));

/* gelu(gate) * up, but +0 for a gate up to -10. */
PARITY_FN(void, geglu_f32, (const float *gate, const float *up, float *out, int64_t k));

/* These take one row: x / (1 + exp(-1.702 * x)) with llama.cpp's polynomial exp, but x * (1 / (1 + expf(-1.702 * x)))
 * for the last k % 4 elements; and that of the gate, times `up`. */
PARITY_FN(void, gelu_quick_f32, (const float *x, float *out, int64_t k));
PARITY_FN(void, geglu_quick_f32, (const float *gate, const float *up, float *out, int64_t k));

/* These take one row. exp is llama.cpp's polynomial for all but the last k % 4 elements, which take expf.
 *
 *   silu      x / (1 + exp(-x))
 *   swiglu    silu(gate) * up
 *   soft_max  v = x * scale + mask, where `mask` is k floats or NULL; e = exp(v - max(v)); out = e * (1 / sum).
 *             The sum and its reciprocal are in double. Its terms are (e0 + e1) + (e2 + e3) for each whole group of
 *             four, then the last k % 4 elements */
PARITY_FN(void, silu_f32, (const float *x, float *out, int64_t k));
PARITY_FN(void, swiglu_f32, (const float *gate, const float *up, float *out, int64_t k));
PARITY_FN(void, soft_max_f32, (const float *x, const float *mask, float *out, int64_t k, float scale));

/* soft_max on attention's scores x[heads, tokens, k], with v = x * scale + bias * slope. `mask` is [tokens, k] or NULL,
 * and `sinks` is [heads] or NULL. Token t's own key is n_past + t, and must be below k if `causal` or `window` is set.
 *
 *   bias   the mask, or 0. With `causal` it is -Inf after the own key, and with a `window`, which implies `causal`, also
 *          from that many keys before it. If causal and max_bias > 0, the distance to the own key is taken off it
 *   slope  1 if max_bias is 0. Otherwise, with n the largest power of two up to `heads`, powf(powf(2, -max_bias / n),
 *          head + 1) for the first n heads, and powf(powf(2, -max_bias / 2 / n), 2 * (head - n) + 1) for the others
 *   sink   counts towards max(v), and expf(sink - max) is the sum's last term */
PARITY_FN(void, soft_max_ext_f32, (const float *x, const float *mask, const float *sinks, float *out, int heads,
          int tokens, int k, float scale, float max_bias, int causal, int window, int n_past));

/* Rotates the first `dims` elements (an even count, at most k) of each head of x[tokens, heads, k], and copies the
 * others. Pair i is the elements (2i, 2i + 1), or for NeoX (i, i + dims / 2). `factors` is dims / 2 floats, or NULL.
 *
 *   theta = positions[token], multiplied i times over by powf(freq_base, -2 / dims)
 *   angle = freq_scale * (theta / factors[i]);  c = cosf(angle) * attn_factor;  s = sinf(angle) * attn_factor
 *   (a, b) becomes (a * c - b * s, a * s + b * c) */
enum { PARITY_ROPE_NORMAL = 0, PARITY_ROPE_NEOX = 2 };
PARITY_FN(void, rope_f32, (const float *x, const int32_t *positions, const float *factors, float *out, int tokens,
          int heads, int k, int dims, int mode, float freq_base, float freq_scale, float attn_factor));

/* The same from element `offset` on (even, and at most k - dims), and with YaRN unless ext_factor is 0:
 *
 *   end(turns) = dims * logf(n_ctx_orig / (turns * 2 * pi)) / (2 * logf(freq_base))
 *   low = max(end(beta_fast), 0), high = min(end(beta_slow), dims - 1); `truncate` first rounds them down and up
 *   mix = (1 - clamp((i - low) / max(high - low, 0.001), 0, 1)) * ext_factor;  t = theta / factors[i]
 *   angle = (freq_scale * t) * (1 - mix) + t * mix;  attn_factor is multiplied by 1 + 0.1 * logf(1 / freq_scale) */
PARITY_FN(void, rope_ext_f32, (const float *x, const int32_t *positions, const float *factors, float *out, int tokens,
          int heads, int k, int dims, int offset, int mode, float freq_base, float freq_scale, float attn_factor,
          float ext_factor, int n_ctx_orig, float beta_fast, float beta_slow, int truncate));

/* rope_ext_f32 the other way round: s has the other sign. */
PARITY_FN(void, rope_back_f32, (const float *x, const int32_t *positions, const float *factors, float *out, int tokens,
          int heads, int k, int dims, int offset, int mode, float freq_base, float freq_scale, float attn_factor,
          float ext_factor, int n_ctx_orig, float beta_fast, float beta_slow, int truncate));

/* rope_ext_f32 on the queries x and the keys y[tokens, kv_heads, k], which share the sines and cosines. */
PARITY_FN(void, rope_qk_f32, (const float *x, const float *y, const int32_t *positions, const float *factors,
          float *out, float *y_out, int tokens, int heads, int kv_heads, int k, int dims, int offset, int mode,
          float freq_base, float freq_scale, float attn_factor, float ext_factor, int n_ctx_orig, float beta_fast,
          float beta_slow, int truncate));

/* rope_ext_f32 on NeoX's pairs, with positions[4, tokens]. `sections` has four counts of pairs, not all 0, and
 * p = i % their sum chooses the position for pair i.
 *
 *   SECTIONS     that of the section in which p lies
 *   INTERLEAVED  p % 3 while p < 3 * sections[p % 3], and otherwise the fourth
 *   VISION       as SECTIONS, but there are dims = k / 2 pairs, and as many factors. `offset` is 0. theta starts again
 *                from the position with each section that does not follow an empty one */
enum { PARITY_ROPE_SECTIONS = 8, PARITY_ROPE_VISION = 24, PARITY_ROPE_INTERLEAVED = 40 };
PARITY_FN(void, rope_multi_f32, (const float *x, const int32_t *positions, const int32_t *sections,
          const float *factors, float *out, int tokens, int heads, int k, int dims, int offset, int mode,
          float freq_base, float freq_scale, float attn_factor, float ext_factor, int n_ctx_orig, float beta_fast,
          float beta_slow, int truncate));

/* ---- Attention ----
 *
 *   q        [tokens, heads, k]                 mask   [tokens, keys], or NULL. -inf hides a key
 *   k_cache  [keys, kv_heads, k] of k_type      sinks  [heads], or NULL: a score that has no value
 *   v_cache  [keys, kv_heads, v_size] of v_type out    [tokens, heads, v_size]; zeros for a query that sees no key
 *
 * Head h uses KV head h / (heads / kv_heads). A score is dot * scale, or with a softcap other than 0
 * softcap * tanhf(dot * (scale / softcap)), plus the mask times the head's ALiBi slope, which is 1 for a max_bias of 0.
 * Sums are rescaled whenever the largest score rises, and multiplied at the end by the reciprocal of the weights' total.
 *
 * `order` is the path of llama.cpp. All but the first need both caches in F16, or both in F32.
 *   PARITY_ATTN_BY_KEY  Key after key, with expf. A dot is that of the products above, on q converted as for them
 *   PARITY_ATTN_TILED   64 keys at a time, with soft_max's exp and sum. A dot is summed in float32, in element order
 *   n > 0               From 512 keys, n equal stretches go key after key and are then merged, as on n threads */
enum { PARITY_F32 = 0, PARITY_F16 = 1, PARITY_Q4_0 = 2, PARITY_Q4_1 = 3, PARITY_Q5_0 = 6, PARITY_Q5_1 = 7,
       PARITY_Q8_0 = 8, PARITY_IQ4_NL = 20, PARITY_BF16 = 30, PARITY_F8_E4M3 = 43 }; /* ggml's numbers */
enum { PARITY_ATTN_TILED = -1, PARITY_ATTN_BY_KEY = 0, PARITY_ATTN_SPLIT_KEYS = 512 };
PARITY_FN(size_t, flash_attn_scratch, (int k, int v_size));
PARITY_FN(void, flash_attn_f32, (const float *q, const void *k_cache, const void *v_cache, const float *mask,
          const float *sinks, float *out, void *scratch, int tokens, int heads, int kv_heads, int keys, int k,
          int v_size, int k_type, int v_type, float scale, float max_bias, float softcap, int order));

/* The same for operands with strides, and for some of the tokens and heads, so that threads can share the work. Each
 * needs its own scratch. Strides are in bytes. q is F32, and the mask F32 or F16. `out` is that of all tokens and heads.
 * With `key_rows`, key i is the caches' row key_rows[i]; the mask must hide a key whose row is negative. */
typedef struct {
    const void *data;
    int type;
    size_t row_stride, head_stride; /* a row is a token's or a key's */
} parity_heads;
typedef struct {
    parity_heads q, k_cache, v_cache, mask;
    const int32_t *key_rows;
    const float *sinks;
    float *out;
    int heads, kv_heads, keys, k, v_size, order;
    float scale, max_bias, softcap;
} parity_attention;
PARITY_FN(void, flash_attn_part, (const parity_attention *whole, int token_begin, int token_end, int head_begin,
          int head_end, void *scratch));

/* The recurrent ops take each sequence's state and tokens, and give an output for each token and the state after the
 * last. `new_state` may be `state`, unless there are `ids`. Every sum starts from 0 and goes in element order.
 *
 * x and out are [sequences, tokens, channels], weight is [channels, k], and the state is each channel's k - 1 earlier
 * inputs, oldest first. out = the sum of the last k inputs times their weights, + bias (or NULL), then the activation,
 * as silu_f32 on each token. */
enum { PARITY_ACTIVATION_NONE = 0, PARITY_ACTIVATION_SILU = 1 };
PARITY_FN(void, ssm_conv_f32, (const float *x, const float *state, const float *weight, const float *bias, float *out,
          float *new_state, int sequences, int tokens, int channels, int k, int activation));

/* x and out are [sequences, tokens, heads, head_dim], dt is [sequences, tokens, heads], b and c are
 * [sequences, tokens, groups, k], and a state is [heads, head_dim, k]. a is [heads] (Mamba 2) or [heads, k] (Mamba 1).
 * Sequence s starts from state[ids[s]], or with NULL from state[s]. Head h has the group h / (heads / groups).
 * dt_bias and skip are [heads], or NULL.
 *
 *   d = dt + dt_bias;  step = d > 20 ? d : logf(1 + expf(d))
 *   row = row * expf(step * a) + b * (x * step);  out = (sum of row * c) + x * skip */
enum { PARITY_DECAY_HEAD = 0, PARITY_DECAY_ELEMENT = 1 };
PARITY_FN(void, ssm_scan_f32, (const float *x, const float *dt, const float *dt_bias, const float *a, const float *b,
          const float *c, const float *skip, const float *state, const int32_t *ids, float *out, float *new_state,
          int sequences, int tokens, int heads, int head_dim, int groups, int k, int decay));

/* value and out are [sequences, tokens, heads, k], query and key are [sequences, tokens, key_heads, k], beta has a
 * float for each head of each token, and gate one or k. A state is [heads, k, k]: a row for each element of value.
 * Head h has the key head h % key_heads (tiled) or h / (heads / key_heads). A dot sums float products in double.
 *
 *   row = row * expf(gate);  row = row + key * ((value - dot(row, key)) * beta)
 *   out = dot(row, query) * (1 / sqrt(k)) */
enum { PARITY_GROUPING_TILED = 0, PARITY_GROUPING_CONSECUTIVE = 1 };
PARITY_FN(void, gated_delta_net_f32, (const float *query, const float *key, const float *value, const float *gate,
          const float *beta, const float *state, float *out, float *new_state, int sequences, int tokens, int heads,
          int key_heads, int k, int decay, int grouping));

/* ---- A mixture of experts ----
 *
 * Each token has `used` slots, and ids[tokens, used] names an expert for each, from 0 up. Any may repeat.
 *
 * C[token, slot, n] = A[token, slot % x_rows] . B[ids[token, slot], n], with the bits of gemm_nt_W_X. B is
 * [experts, N, K]. x_rows is 1 where a token's slots share a row of A, and `used` where each has its own.
 * `workspace` is workspace_size_mul_mat_id(tokens, used, N, K) bytes, whose contents mean nothing. */
PARITY_FN(size_t, workspace_size_mul_mat_id, (int tokens, int used, int N, int K));
PARITY_FN(void, mul_mat_id_q4_0_q8_0, (const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used,
          int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_q4_1_q8_1, (const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used,
          int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_q5_0_q8_0, (const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used,
          int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_q5_1_q8_1, (const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used,
          int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_q8_0_q8_0, (const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used,
          int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_q2_k_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used,
          int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_q3_k_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used,
          int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_q4_k_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used,
          int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_q5_k_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used,
          int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_q6_k_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used,
          int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_iq4_nl_q8_0, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_iq4_xs_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_mxfp4_q8_0, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_nvfp4_q8_0, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_q1_0_q8_0, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_q2_0_q8_0, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_tq1_0_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_tq2_0_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_iq1_s_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_iq1_m_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_iq2_xxs_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_iq2_xs_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_iq2_s_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_iq3_xxs_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_iq3_s_q8_k, (const void *A, const void *B, const int32_t *ids, float *C, int tokens,
          int used, int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_f32_f32, (const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used,
          int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_f16_f32, (const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used,
          int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_bf16_bf16, (const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used,
          int x_rows, int experts, int N, int K, void *workspace));
PARITY_FN(void, mul_mat_id_f8_e4m3_f32, (const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used,
          int x_rows, int experts, int N, int K, void *workspace));

/* out[token, slot] = x[token, slot] + bias[ids[token, slot]], in rows of k floats. */
PARITY_FN(void, add_id_f32, (const float *x, const float *bias, const int32_t *ids, float *out, int64_t tokens,
          int64_t used, int64_t k));

/* For each row, the places of its k values in sorted order; or of its top <= k largest, from the largest down, but
 * with the first two exchanged. Equal values come as in a llama.cpp that is built with libstdc++. A row with a NaN
 * gives distinct places in no stated order. */
enum { PARITY_ASCENDING = 0, PARITY_DESCENDING = 1 };
PARITY_FN(void, argsort_f32, (const float *x, int32_t *out, int64_t rows, int k, int order));
PARITY_FN(void, top_k_f32, (const float *x, int32_t *out, int64_t rows, int k, int top));

/* out[row] is the row's sum, in element order in double, from +0. */
PARITY_FN(void, sum_rows_f32, (const float *x, float *out, int64_t rows, int64_t k));

/* That sum, rounded to float and divided by k. */
PARITY_FN(void, mean_f32, (const float *x, float *out, int64_t rows, int64_t k));

/* out[row] is the last place of the row's largest value. After a NaN, the search starts afresh. */
PARITY_FN(void, argmax_f32, (const float *x, int32_t *out, int64_t rows, int k));

/* To the nearest float; and toward 0, with INT32_MIN for a NaN and for what is out of range, as on x86. */
PARITY_FN(void, i32_to_f32, (const int32_t *x, float *out, int64_t n));
PARITY_FN(void, f32_to_i32, (const float *x, int32_t *out, int64_t n));

/* As get_rows_f32, for a table of expert ids. */
PARITY_FN(void, get_rows_i32, (const int32_t *table, const int32_t *indices, int32_t *out, int64_t rows, int64_t k));

/* ---- Pooling ----
 *
 * A window of `kernel` elements starts `padding` before each row of x[rows, k], and moves on by `stride` (both at least
 * 1). That gives (k + 2 * padding - kernel) / stride + 1 outputs a row. The padding holds no values. A maximum starts
 * from -FLT_MAX. An average is a sum in element order, divided by the count of values in the window, or +0 with none. */
enum { PARITY_POOL_MAX = 0, PARITY_POOL_AVERAGE = 1 };
PARITY_FN(void, pool_1d_f32, (const float *x, float *out, int64_t rows, int k, int mode, int kernel, int stride,
          int padding));

/* The same on each plane of x[planes, height, k]. The settings that end in 0 are along k, and the others along the
 * height. Here an average is divided by kernel0 * kernel1, however much of the window is padding. */
PARITY_FN(void, pool_2d_f32, (const float *x, float *out, int64_t planes, int height, int k, int mode, int kernel0,
          int kernel1, int stride0, int stride1, int padding0, int padding1));

/* ---- Hyper-connections, as in DeepSeek V4: each token (a row) has several residual streams ----
 *
 * x[rows, streams, k] becomes a layer's input out[rows, k]. Each sum starts from +0 and takes the streams in order.
 *
 *   hc_pre        sum of x * weights[rows, streams]
 *   hc_pre_gated  scale * (sum of x * sigmoid(gate[rows, streams, k])), with the sigmoid of sigmoid_f32 */
PARITY_FN(void, hc_pre_f32, (const float *x, const float *weights, float *out, int64_t rows, int streams, int64_t k));
PARITY_FN(void, hc_pre_gated_f32, (const float *x, const float *gate, float *out, int64_t rows, int streams, int64_t k,
          float scale));

/* A layer's output x[rows, k] joins residual[rows, streams, k] in out[rows, streams, k]. Stream s starts from
 * x * post[rows, s]. hc_add adds residual[s], and hc_post adds residual[from] * comb[rows, from, s] for each stream. */
PARITY_FN(void, hc_add_f32, (const float *x, const float *residual, const float *post, float *out, int64_t rows,
          int streams, int64_t k));
PARITY_FN(void, hc_post_f32, (const float *x, const float *residual, const float *post, const float *comb, float *out,
          int64_t rows, int streams, int64_t k));

/* comb[rows, 4, 4], by Sinkhorn's iteration on the last 16 of x[rows, 24] * scale[2] + base[24]. Each line of 4 gets a
 * softmax with expf, plus eps. Then the columns are normalized, and `iterations` - 1 more times the lines and the
 * columns: each is multiplied by the reciprocal of its sum, which starts from eps. */
enum { PARITY_HC_STREAMS = 4, PARITY_HC_MIXES = 24 };
PARITY_FN(void, hc_comb_f32, (const float *x, const float *scale, const float *base, float *out, int64_t rows,
          float eps, int iterations));

/* ---- The lightning indexer of DeepSeek's sparse attention ----
 *
 * out[tokens, keys] = (sum of max(dot, 0) * weights[tokens, heads], from +0 and in the order of the heads) + mask.
 * A dot is gemm_nt_f32_f32's, of x[tokens, heads, k] with k_cache[keys, k]. `mask` is [tokens, keys] of F16. */
PARITY_FN(void, lightning_indexer_f32, (const float *x, const float *k_cache, const float *weights, const void *mask,
          float *out, int tokens, int heads, int keys, int k));

#undef PARITY_FN
#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
