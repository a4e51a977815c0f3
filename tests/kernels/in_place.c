/* Calls each function with an output of its own and then with an input as its output. Prints each call's name, and
 * `differs` after it unless the bits are the same. */
#include <stdio.h>
#include <string.h>

#define PARITY_PREFIXED_ONLY
#include "parity_kernels.h"

enum { TOKENS = 2, HEADS = 3, LONGEST = 600, SIZE = TOKENS * HEADS * LONGEST };
static float x[SIZE], y[SIZE], z[SIZE], apart[SIZE], other[SIZE];

static void fill(void) {
    unsigned seed = 1;
    for (int i = 0; i < 3 * SIZE; i++) {
        seed = seed * 1664525 + 1013904223;
        (float *[]){x, y, z}[i % 3][i / 3] = (float)(seed >> 8) / (1 << 22) - 2;
    }
}

/* `apart` starts with other values than the input has, so a function that skips a copy is caught as well. */
#define OVER(input, count, function, ...)                                                            \
    do {                                                                                             \
        fill();                                                                                      \
        memset(apart, 0x55, sizeof apart);                                                           \
        for (int is_in_place = 0; is_in_place < 2; is_in_place++) {                                  \
            float *out = is_in_place ? input : apart;                                                \
            parity_##function(__VA_ARGS__);                                                          \
        }                                                                                            \
        const char *verdict = memcmp(apart, input, (count) * sizeof(float)) ? "differs" : "";        \
        printf("%s %s %s\n", #function, #input, verdict);                                            \
    } while (0)
#define UNARY(function, ...) OVER(x, k, function, x, out, __VA_ARGS__)
#define BINARY(function, ...)                     \
    OVER(x, k, function, x, y, out, __VA_ARGS__); \
    OVER(y, k, function, x, y, out, __VA_ARGS__)

static void rows(int k) {
    BINARY(add_f32, k);
    BINARY(sub_f32, k);
    BINARY(mul_f32, k);
    BINARY(div_f32, k);
    BINARY(reglu_f32, k);
    BINARY(geglu_f32, k);
    BINARY(geglu_erf_f32, k);
    BINARY(geglu_quick_f32, k);
    BINARY(swiglu_f32, k);
    BINARY(swiglu_clamp_f32, k, 1);
    BINARY(swiglu_oai_f32, k, 1.7f, 1);
    BINARY(soft_max_f32, k, 0.3f);
    UNARY(neg_f32, k);
    UNARY(sqr_f32, k);
    UNARY(sqrt_f32, k);
    UNARY(abs_f32, k);
    UNARY(ceil_f32, k);
    UNARY(round_f32, k);
    UNARY(step_f32, k);
    UNARY(sgn_f32, k);
    UNARY(log_f32, k);
    UNARY(relu_f32, k);
    UNARY(exp_f32, k);
    UNARY(tanh_f32, k);
    UNARY(sigmoid_f32, k);
    UNARY(softplus_f32, k);
    UNARY(gelu_f32, k);
    UNARY(gelu_erf_f32, k);
    UNARY(gelu_quick_f32, k);
    UNARY(silu_f32, k);
    UNARY(scale_f32, k, 0.3f, 1);
    UNARY(clamp_f32, k, -1, 1);
    OVER(x, 2 * k, l2_norm_f32, x, out, 2, k, 1e-5f);
    OVER(x, 2 * k, rms_norm_f32, x, y, out, 2, k, 1e-5f);
    OVER(x, 2 * k, layer_norm_f32, x, y, z, out, 2, k, 1e-5f);
    OVER(x, 4 * k, add_id_f32, x, y, (const int32_t[]){1, 0, 2, 1}, out, 2, 2, k);
    OVER(x, HEADS * TOKENS * k, soft_max_ext_f32, x, y, z, out, HEADS, TOKENS, k, 0.3f, 8, 0, 0, 0);
    OVER(x, HEADS * TOKENS * k, soft_max_ext_f32, x, NULL, NULL, out, HEADS, TOKENS, k, 0.3f, 8, 1, k / 2, k - TOKENS);
    OVER(y, TOKENS * k, soft_max_ext_f32, x, y, NULL, out, 1, TOKENS, k, 0.3f, 0, 0, 0, 0);
}

#define ANGLES 1e4f, 0.5f, 1, 1, 4096, 32, 1, 1
static void ropes(int k) {
    const int32_t at[4 * TOKENS] = {3, 70, 5, 9, 11, 2, 8, 40}, sections[4] = {2, 1, 1, 0};
    const int size = TOKENS * HEADS * k;
    for (int mode = PARITY_ROPE_NORMAL; mode <= PARITY_ROPE_NEOX; mode += PARITY_ROPE_NEOX) {
        OVER(x, size, rope_f32, x, at, NULL, out, TOKENS, HEADS, k, k, mode, 1e4f, 1, 1);
        OVER(x, size, rope_ext_f32, x, at, NULL, out, TOKENS, HEADS, k, k - 4, 2, mode, ANGLES);
        OVER(x, size, rope_back_f32, x, at, NULL, out, TOKENS, HEADS, k, k - 4, 2, mode, ANGLES);
        OVER(x, size, rope_qk_f32, x, y, at, NULL, out, other, TOKENS, HEADS, HEADS, k, k, 0, mode, ANGLES);
        OVER(y, size, rope_qk_f32, x, y, at, NULL, other, out, TOKENS, HEADS, HEADS, k, k, 0, mode, ANGLES);
    }
    for (int mode = PARITY_ROPE_SECTIONS; mode <= PARITY_ROPE_INTERLEAVED; mode += 16)
        OVER(x, size, rope_multi_f32, x, at, sections, NULL, out, TOKENS, HEADS, k, mode == PARITY_ROPE_VISION ? k / 2 : k,
             0, mode, ANGLES);
}

int main(void) {
    const int lengths[] = {3, 16, 35, LONGEST - 1};
    for (int i = 0; i < 4; i++) {
        rows(lengths[i]);
        ropes(lengths[i] / 2 * 2 + 2 + 2 * (i == 0));
    }
    for (int k = 1; k <= 512; k *= 8) OVER(x, 2 * k, hadamard_f32, x, out, 2, k);
}
