/* The products and biases of a mixture of experts. Each expert's tokens are gathered, a batch at a time, for one call
 * of the plain product, whose bits do not depend on the batch. */
#include <string.h>

#include "common/blocks.h"
#include "parity_kernels.h"

enum { BATCH = 128 };

typedef void plain_product(const void *A, const void *B, const float *bias, float *C, int M, int N, int K);

typedef struct {
    plain_product *multiply;
    size_t x_bytes, w_bytes; /* of a row */
} product_type;

static size_t batch_of(size_t slots) { return slots < BATCH ? slots : BATCH; }

/* No type takes more than a float for an element of x. */
size_t workspace_size_mul_mat_id(int tokens, int used, int N, int K) {
    return batch_of((size_t)tokens * used) * ((size_t)N + K) * sizeof(float) + sizeof(float) - 1;
}

static void mul_mat_id(product_type type, const char *A, const char *B, const int32_t *ids, float *C, size_t tokens,
                       size_t used, size_t x_rows, int experts, int N, int K, char *workspace) {
    size_t slots = tokens * used, out_bytes = N * sizeof(float);
    if (slots == 0 || N == 0) return;
    if (K == 0) {
        memset(C, 0, slots * out_bytes);
        return;
    }
    float *products = (float *)(workspace + -(uintptr_t)workspace % sizeof(float));
    char *gathered = (char *)(products + batch_of(slots) * N);
    for (int expert = 0; expert < experts; expert++) {
        for (size_t next = 0; next < slots;) {
            size_t batch[BATCH], count = 0;
            for (; next < slots && count < BATCH; next++)
                if (ids[next] == expert) batch[count++] = next;
            if (count == 0) break;
            for (size_t i = 0; i < count; i++) {
                size_t x_row = batch[i] / used * x_rows + batch[i] % x_rows;
                memcpy(gathered + i * type.x_bytes, A + x_row * type.x_bytes, type.x_bytes);
            }
            type.multiply(gathered, B + (size_t)expert * N * type.w_bytes, NULL, products, (int)count, N, K);
            for (size_t i = 0; i < count; i++) memcpy(C + batch[i] * N, products + i * N, out_bytes);
        }
    }
}

#define MUL_MAT_ID(name, multiply, x_bytes, w_bytes)                                                                 \
    void name(const void *A, const void *B, const int32_t *ids, float *C, int tokens, int used, int x_rows,          \
              int experts, int N, int K, void *workspace) {                                                          \
        mul_mat_id((product_type){multiply, x_bytes, w_bytes}, A, B, ids, C, tokens, used, x_rows, experts, N, K,    \
                   workspace);                                                                                       \
    }

#define OF_BLOCKS(W, X, ELEMENTS) \
    MUL_MAT_ID(mul_mat_id_##W##_##X, gemm_nt_##W##_##X, BYTES_OF(X, K), K / ELEMENTS * sizeof(block_##W))
FOR_EACH_WEIGHT_TYPE(OF_BLOCKS)

#define OF_FLOATS(W, X, w_size, x_size)                                                                        \
    static void dense_##W(const void *A, const void *B, const float *bias, float *C, int M, int N, int K) {    \
        gemm_nt_##W##_##X(A, B, bias, C, M, N, K, (size_t)K * x_size, (size_t)K * w_size);                     \
    }                                                                                                          \
    MUL_MAT_ID(mul_mat_id_##W##_##X, dense_##W, (size_t)K * x_size, (size_t)K * w_size)
OF_FLOATS(f32, f32, 4, 4)
OF_FLOATS(f16, f32, 2, 4)
OF_FLOATS(bf16, bf16, 2, 2)
OF_FLOATS(f8_e4m3, f32, 1, 4)

void add_id_f32(const float *x, const float *bias, const int32_t *ids, float *out, int64_t tokens, int64_t used,
                int64_t k) {
    for (int64_t slot = 0; k && slot < tokens * used; slot++)
        add_f32(x + slot * k, bias + ids[slot] * k, out + slot * k, k);
}
