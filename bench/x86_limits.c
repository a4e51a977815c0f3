/* Measures what one x86 core can do at most, and our kernels beside that, in one run.
 *
 *   make kernels
 *   cc -O2 -mavx2 -Ikernels_c bench/x86_limits.c build/avx2/libparity_kernels.so -Wl,-rpath,build/avx2 -o build/limits
 *   build/limits
 *
 * For AVX-512 VNNI, give -mavx512bw -mavx512vnni and the folder build/avx512vnni. Each figure is the best of some
 * rounds, by CPU time. */
#define _DEFAULT_SOURCE
#include <immintrin.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "parity_kernels.h"

#ifdef __AVX512VNNI__
typedef __m512i vector;
#define REGISTER "%%zmm"
#define BY_ISA(avx2, vnni) (vnni)
#else
typedef __m256i vector;
#define REGISTER "%%ymm"
#define BY_ISA(avx2, vnni) (avx2)
#endif

enum { LANES = sizeof(vector) / sizeof(float), CACHE_LINE = 64, LEAD = 4096 };
enum { ROUNDS = 5, MEMORY = 400 << 20, HUGE_PAGE = 2 << 20, SIZE = 4096, PROMPT = 64, REPEATS = 1 << 22 };
enum { HEADS = 9, KV_HEADS = 3, HEAD_SIZE = 64, KEYS = 4096 }; /* SmolLM2-135M's, at a long context */

typedef struct {
    const char *name;
    size_t (*packed_size)(int N, int K);
    size_t (*workspace_size)(int M, int K);
    void (*quantize)(const float *x, void *out, int64_t k);
    void (*gemm)(const void *A, const void *packed, const float *bias, float *C, int M, int N, int K, int row_begin,
                 int row_end, void *workspace);
    /* The vector multiplications that our kernel needs for 32 products in each lane, at least. With VNNI those of
     * floats count too, since Zen 5 gives them to the same units; the first line of output tests that. */
    double multiplies;
} weight_type;

#define TYPE(name, W, X, avx2, vnni) \
    {name, packed_size_##W, workspace_size_##W, quant_##X, gemm_packed_##W##_##X, BY_ISA(avx2, vnni)}
static const weight_type TYPES[] = {
    TYPE("Q8_0", q8_0, q8_0, 12, 10), TYPE("Q5_0", q5_0, q8_0, 9, 10),      TYPE("Q4_K", q4_k, q8_k, 12.5, 13.9),
    TYPE("Q6_K", q6_k, q8_k, 16, 17), TYPE("IQ4_XS", iq4_xs, q8_k, 12, 11), TYPE("IQ3_S", iq3_s, q8_k, 9, 9.4),
};

static char *memory, activations[2 * PROMPT * SIZE];
static float inputs[PROMPT * SIZE], outputs[PROMPT * SIZE];
static const weight_type *type;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* `work` returns how much it did. This gives billions of that in a second. */
static double best_rate(double (*work)(void)) {
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        const double start = now(), amount = work(), rate = amount / (now() - start) / 1e9;
        if (rate > best) best = rate;
    }
    return best;
}

static inline double read_streams(size_t streams, size_t lead) {
    vector sum = {0};
    for (size_t at = 0; at < MEMORY / streams; at += CACHE_LINE) {
        for (size_t stream = 0; stream < streams; stream++) {
            const char *line = memory + stream * (MEMORY / streams - 4160) + at;
            if (lead) __builtin_prefetch(line + lead);
            sum += *(const vector *)line;
        }
    }
    __asm__ volatile("" : : "x"(sum));
    return MEMORY;
}

/* Which of these is faster depends on the CPU. */
static double read_one_stream(void) { return read_streams(1, LEAD); }
static double read_four_streams(void) { return read_streams(4, 0); }

/* Runs 16 times the instructions, none of which waits for another. */
#define REPEAT(instructions) \
    for (int i = 0; i < REPEATS; i++) __asm__ volatile(".rept 16\n" instructions "\n.endr" : : "x"(zero) : "xmm1", "xmm2")

static double multiply_integers(void) {
    const vector zero = {0};
    REPEAT("vpmaddubsw %0, %0, " REGISTER "1");
    return 16.0 * REPEATS;
}

static double multiply_integers_and_floats(void) {
    const vector zero = {0};
    REPEAT("vpmaddubsw %0, %0, " REGISTER "1\nvmulps %0, %0, " REGISTER "2");
    return 16.0 * REPEATS;
}

static double multiply_and_add_floats(void) {
    const vector zero = {0};
    REPEAT("vmulps %0, %0, " REGISTER "1\nvaddps %0, %0, " REGISTER "2");
    return LANES * 16.0 * REPEATS;
}

static void multiply(const char *weights, int tokens) {
    void *workspace = malloc(type->workspace_size(tokens, SIZE));
    type->gemm(activations, weights, NULL, outputs, tokens, SIZE, SIZE, 0, SIZE, workspace);
    free(workspace);
}

static double decode(void) {
    const size_t bytes = type->packed_size(SIZE, SIZE), matrices = MEMORY / bytes;
    for (size_t i = 0; i < matrices; i++) multiply(memory + i * bytes, 1);
    return matrices * bytes;
}

static double read_prompt(void) {
    multiply(memory, PROMPT);
    return (double)PROMPT * SIZE * SIZE;
}

static double attend(void) {
    void *scratch = malloc(flash_attn_scratch(HEAD_SIZE, HEAD_SIZE));
    flash_attn_f32(inputs, memory, memory + MEMORY / 2, NULL, NULL, outputs, scratch, PROMPT, HEADS, KV_HEADS, KEYS,
                   HEAD_SIZE, HEAD_SIZE, PARITY_F16, PARITY_F16, 0.125f, 0, 0, PARITY_ATTN_TILED);
    free(scratch);
    return 2.0 * PROMPT * HEADS * KEYS * HEAD_SIZE;
}

/* Any bytes are valid weights. These are also moderate as halves, which the scales and the cache are. */
static void fill(void) {
    memory = aligned_alloc(HUGE_PAGE, MEMORY);
    madvise(memory, MEMORY, MADV_HUGEPAGE);
    for (size_t at = 0; at < HUGE_PAGE; at++) memory[at] = at % 2 ? (rand() & 0x9f) | 0x20 : rand();
    for (size_t at = HUGE_PAGE; at < MEMORY; at += HUGE_PAGE) memcpy(memory + at, memory, HUGE_PAGE);
    for (size_t i = 0; i < PROMPT * SIZE; i++) /* nearly normal, since whole bytes are faster with small activations */
        for (int term = 0; term < 12; term++) inputs[i] += (rand() / (float)RAND_MAX - 0.5f) / 4;
}

int main(void) {
    fill();
    const double of_one = best_rate(read_one_stream), of_four = best_rate(read_four_streams);
    const double bandwidth = of_one > of_four ? of_one : of_four, integer_multiplies = best_rate(multiply_integers);
    printf("integer multiplications between float ones run at %.0f%% of their own rate\n",
           100 * best_rate(multiply_integers_and_floats) / integer_multiplies);
    printf("memory: %.1f GB/s\n\ntype    1 token, GB/s  of memory's  %d tokens, G products/s  of the multipliers'\n",
           bandwidth, PROMPT);
    for (type = TYPES; type < TYPES + sizeof TYPES / sizeof *TYPES; type++) {
        type->quantize(inputs, activations, PROMPT * SIZE);
        const double bytes = best_rate(decode), products = best_rate(read_prompt);
        printf("%-7s %13.1f %11.0f%% %24.1f %19.0f%%\n", type->name, bytes, 100 * bytes / bandwidth, products,
               100 * products * type->multiplies / (32 * LANES) / integer_multiplies);
    }
    const double limit = best_rate(multiply_and_add_floats), products = best_rate(attend);
    printf("\nattention: %.1f G products/s, %.0f%% of unfused multiplying and adding\n", products, 100 * products / limit);
}
