/* The loops around the tiles, and the exported matrix products. vector/tile.h gives the terms and layouts. */
#include "parity_kernels.h"
#include "vector/tile.h"

/* The plain GEMM has no workspace, so it works through the matrices in pieces of these sizes. */
enum { STACK_SUMS = 56 * 1024 / VECTOR_BYTES, STACK_STRIPS = 768, STACK_PACKED_BYTES = 8 * 1024 };
enum { STRIP_SLACK = HAS_TILES ? TILE_TOKENS : 0 };

/* The columns begin <= n < end of a matrix that has `columns` of them. */
typedef struct {
    float *C;
    const float *bias;
    size_t columns, begin, end;
} output;

INLINE size_t divide_up(size_t n, size_t by) { return (n + by - 1) / by; }
INLINE size_t group_rows(const tile_type *type) { return type->panels * LANES; }
INLINE size_t block_strips(const tile_type *type) { return type->elements / 32; }
INLINE size_t group_sums(const tile_type *type, size_t tokens) { return type->slots * tokens * type->panels; }

/* Passes of nearly equal size, so that the last does not stream all the weights for a token or two. */
static size_t tokens_per_pass(const tile_type *type, size_t M) {
    return smaller(M, divide_up(divide_up(M, divide_up(M, type->max_tokens)), TILE_TOKENS) * TILE_TOKENS);
}

static void prepare(const tile_type *type, const uint8_t *A, size_t row_blocks, size_t token, size_t tokens,
                    size_t block, size_t blocks, strip *out) {
    for (size_t b = 0; b < blocks; b++)
        type->prepare(A + (token * row_blocks + block + b) * type->activation_bytes,
                      row_blocks * type->activation_bytes, tokens, type->zero_point,
                      out + b * block_strips(type) * tokens);
}

static void write_group(const tile_type *type, const vf *sums, size_t token, size_t tokens, size_t row,
                        const output *out) {
    size_t panels = type->panels, slots = type->slots;
    for (size_t p = 0; p < panels; p++, row += LANES) {
        size_t begin = row > out->begin ? row : out->begin, end = smaller(row + LANES, out->end);
        if (begin >= end) continue;
        size_t bytes = (end - begin) * sizeof(float);
        float lanes[LANES] = {0};
        if (out->bias) memcpy(lanes + (begin - row), out->bias + begin, bytes);
        vf bias = load_vf(lanes); /* a sum is never -0, so adding +0 changes no bit */
        for (size_t t = 0; t < tokens; t++) {
            vf total = sums[t * panels + p];
            for (size_t slot = 1; slot < slots; slot++) total += sums[(slot * tokens + t) * panels + p];
            float *destination = out->C + (token + t) * out->columns + begin;
            if (bytes == VECTOR_BYTES) {
                store_vf(destination, total + bias);
            } else {
                store_vf(lanes, total + bias);
                memcpy(destination, lanes + (begin - row), bytes);
            }
        }
    }
}

static size_t packed_size(const tile_type *type, size_t N, size_t K) {
    return divide_up(N, group_rows(type)) * group_rows(type) * (K / type->elements) * type->weight_bytes;
}

static size_t workspace_size(const tile_type *type, size_t M, size_t K) {
    return (smaller(M, type->max_tokens) * (K / 32) + STRIP_SLACK) * sizeof(strip) + _Alignof(strip) - 1;
}

static void pack(const tile_type *type, const uint8_t *B, uint8_t *packed, size_t N, size_t K) {
    size_t blocks = K / type->elements, stride = blocks * type->weight_bytes;
    for (size_t row = 0; blocks && row < N; row += group_rows(type))
        pack_group(type, B + row * stride, stride, N - row, blocks, packed + row * stride);
}

static void gemm_packed(const tile_type *type, const uint8_t *A, const uint8_t *packed, size_t M, size_t K,
                        const output *out, char *workspace) {
    if (M == 0 || out->begin >= out->end) return;
    size_t blocks = K / type->elements, stride = blocks * type->weight_bytes, pass = tokens_per_pass(type, M);
    strip *x = (strip *)(workspace + -(uintptr_t)workspace % _Alignof(strip));
    vf sums[9 * MAX_LANE_TOKENS];
    _Static_assert(9 * MAX_LANE_TOKENS >= 2 * MAX_TOKENS * PANELS, "the lane types have the most sums");
    if (M >= MIN_TILE_TOKENS) begin_tiles();
    for (size_t token = 0; token < M; token += pass) {
        size_t tokens = smaller(pass, M - token);
        prepare(type, A, blocks, token, tokens, 0, blocks, x);
        for (size_t row = out->begin - out->begin % group_rows(type); row < out->end; row += group_rows(type)) {
            memset(sums, 0, group_sums(type, tokens) * sizeof(vf));
            if (blocks) type->multiply(packed + row * stride, blocks, x, tokens, sums);
            write_group(type, sums, token, tokens, row, out);
        }
    }
    if (M >= MIN_TILE_TOKENS) end_tiles();
}

/* Adds `blocks` blocks of up to `count` GGUF rows to one group's sums. */
static void pack_and_multiply(const tile_type *type, const uint8_t *rows, size_t stride, size_t count, size_t blocks,
                              const strip *x, size_t tokens, vf *sums) {
    _Alignas(64) uint8_t packed[STACK_PACKED_BYTES];
    size_t piece = sizeof packed / (group_rows(type) * type->weight_bytes);
    for (size_t b = 0; b < blocks; b += piece) {
        pack_group(type, rows + b * type->weight_bytes, stride, count, smaller(piece, blocks - b), packed);
        type->multiply(packed, smaller(piece, blocks - b), x + b * block_strips(type) * tokens, tokens, sums);
    }
}

/* One pass's tokens. As many groups as the stack has sums for share each piece of prepared activations. */
static void plain_pass(const tile_type *type, const uint8_t *A, const uint8_t *B, size_t token, size_t tokens,
                       size_t blocks, const output *out) {
    vf sums[STACK_SUMS];
    strip x[STACK_STRIPS + STRIP_SLACK];
    size_t stride = blocks * type->weight_bytes, step = group_rows(type), group_size = group_sums(type, tokens);
    size_t piece = STACK_STRIPS / (tokens * block_strips(type)), band = STACK_SUMS / group_size * step;
    for (size_t first = 0; first < out->end; first += band) {
        size_t groups = divide_up(smaller(band, out->end - first), step);
        memset(sums, 0, groups * group_size * sizeof(vf));
        for (size_t b = 0; b < blocks; b += piece) {
            size_t count = smaller(piece, blocks - b);
            prepare(type, A, blocks, token, tokens, b, count, x);
            for (size_t g = 0, row = first; g < groups; g++, row += step)
                pack_and_multiply(type, B + row * stride + b * type->weight_bytes, stride, out->end - row, count, x,
                                  tokens, sums + g * group_size);
        }
        for (size_t g = 0; g < groups; g++)
            write_group(type, sums + g * group_size, token, tokens, first + g * step, out);
    }
}

static void gemm_plain(const tile_type *type, const void *A, const void *B, size_t M, size_t K, const output *out) {
    if (M == 0) return;
    if (M >= MIN_TILE_TOKENS) begin_tiles();
    for (size_t token = 0, pass = tokens_per_pass(type, M); token < M; token += pass)
        plain_pass(type, A, B, token, smaller(pass, M - token), K / type->elements, out);
    if (M >= MIN_TILE_TOKENS) end_tiles();
}

#define DEFINE_GEMMS(W, X, ELEMENTS)                                                                         \
    size_t packed_size_##W(int N, int K) { return packed_size(&tile_##W, N, K); }                            \
    size_t workspace_size_##W(int M, int K) { return workspace_size(&tile_##W, M, K); }                      \
    void pack_##W(const void *B, void *packed, int N, int K) { pack(&tile_##W, B, packed, N, K); }           \
    void gemm_packed_##W##_##X(const void *A, const void *packed, const float *bias, float *C, int M, int N, \
                               int K, int row_begin, int row_end, void *workspace) {                         \
        gemm_packed(&tile_##W, A, packed, M, K, &(output){C, bias, N, row_begin, row_end}, workspace);       \
    }                                                                                                        \
    void gemm_nt_##W##_##X(const void *A, const void *B, const float *bias, float *C, int M, int N, int K) { \
        gemm_plain(&tile_##W, A, B, M, K, &(output){C, bias, N, 0, N});                                      \
    }
FOR_EACH_WEIGHT_TYPE(DEFINE_GEMMS)
