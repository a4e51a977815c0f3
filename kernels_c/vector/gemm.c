/* The loops around the tiles, and the exported matrix products. vector/tile.h gives the terms and layouts. */
#include "parity_kernels.h"
#include "vector/tile.h"

enum { STRIP_SLACK = HAS_TILES ? TILE_TOKENS : 0 };

/* The columns begin <= n < end of a matrix that has `columns` of them. */
typedef struct {
    float *C;
    const float *bias;
    size_t columns, begin, end;
} output;

INLINE size_t divide_up(size_t n, size_t by) { return (n + by - 1) / by; }
INLINE size_t group_rows(const tile_type *type) { return type->panels * LANES; }
INLINE size_t group_sums(const tile_type *type, size_t tokens) { return type->slots * tokens * type->panels; }

/* Passes of nearly equal size, so that the last does not stream all the weights for a token or two. */
static size_t tokens_per_pass(const tile_type *type, size_t M) {
    return smaller(M, divide_up(divide_up(M, divide_up(M, type->max_tokens)), TILE_TOKENS) * TILE_TOKENS);
}

static void prepare(const tile_type *type, const uint8_t *A, size_t row_blocks, size_t token, size_t tokens,
                    size_t block, size_t blocks, strip *out) {
    const size_t parts = type->activation_blocks, bytes = type->activation_bytes;
    for (size_t b = 0; b < blocks * parts; b++)
        type->prepare(A + ((token * row_blocks + block) * parts + b) * bytes, row_blocks * parts * bytes, tokens,
                      type->zero_point, out + b * (type->strips / parts) * tokens);
}

/* One token's outputs, from sums that it leaves zero. A second slot that is no lane ends each block as zero. */
INLINE vf take_total(vf *sums, bool has_lanes, size_t tokens) {
    vf total = *sums;
    *sums = (vf){0};
    if (!has_lanes) return total;
    UNROLL for (int slot = 1; slot < LANE_SLOTS; slot++) {
        total += sums[slot * tokens];
        sums[slot * tokens] = (vf){0};
    }
    return total;
}

/* Leaves the sums zero for the next group. */
static void write_group(const tile_type *type, vf *sums, size_t token, size_t tokens, size_t row, const output *out) {
    size_t panels = type->panels, columns = out->columns;
    bool has_lanes = type->slots == LANE_SLOTS;
    const float factor = type->final_factor, no_bias = -0.0f; /* adding it changes no bit */
    for (size_t p = 0; p < panels; p++, row += LANES) {
        if (row >= out->begin && row + LANES <= out->end) {
            vf bias = out->bias ? load_vf(out->bias + row) : (vf)splat(bits_of(no_bias));
            float *first = out->C + token * columns + row;
            for (size_t t = 0; t < tokens; t++)
                store_vf(first + t * columns, take_total(sums + t * panels + p, has_lanes, tokens) * factor + bias);
            continue;
        }
        size_t begin = row > out->begin ? row : out->begin, end = smaller(row + LANES, out->end);
        for (size_t t = 0; t < tokens; t++) {
            vf total = take_total(sums + t * panels + p, has_lanes, tokens) * factor;
            for (size_t n = begin; n < end; n++)
                out->C[(token + t) * columns + n] = total[n - row] + (out->bias ? out->bias[n] : no_bias);
        }
    }
}

/* Each token's outputs are in another row of C, and storing them all at once would wait for memory. So they are
 * prefetched a few tokens at a time, between the blocks. */
static void multiply_group(const tile_type *type, const uint8_t *group, size_t blocks, const strip *x, size_t tokens,
                           vf *sums, const float *outputs, size_t columns) {
    enum { TOKENS_AT_ONCE = 8 };
    size_t step = divide_up(blocks, divide_up(tokens, TOKENS_AT_ONCE)), bytes = group_rows(type) * type->weight_bytes;
    for (size_t b = 0, t = 0; b < blocks; b += step) {
        size_t count = smaller(step, blocks - b);
        for (; t * blocks < (b + count) * tokens; t++)
            for (size_t at = 0; at < group_rows(type) * sizeof(float); at += 64)
                prefetch((uintptr_t)(outputs + t * columns) + at, 1);
        const uint8_t *packed = group + b * bytes;
        type->multiply(packed, count, x + b * type->strips * tokens, tokens, sums, ahead_of(packed));
    }
}

static size_t packed_size(const tile_type *type, size_t N, size_t K) {
    return divide_up(N, group_rows(type)) * group_rows(type) * (K / type->elements) * type->weight_bytes;
}

static size_t workspace_size(const tile_type *type, size_t M, size_t K) {
    size_t strips = smaller(M, type->max_tokens) * (K / type->elements) * type->strips;
    return (strips + STRIP_SLACK) * sizeof(strip) + _Alignof(strip) - 1;
}

/* Packs `blocks` blocks of one group, from up to `count` rows that are `stride` bytes apart. */
static void pack_group(const tile_type *type, const uint8_t *rows, size_t stride, size_t count, size_t blocks,
                       uint8_t *out) {
    size_t bytes = type->weight_bytes;
    for (size_t row = 0; row < group_rows(type); row += LANES, out += LANES * bytes) {
        if (row + LANES <= count) {
            type->pack(rows + row * stride, stride, blocks, out);
            continue;
        }
        uint8_t padded[LANES][sizeof(block_q6_k)] = {{0}}; /* the largest block */
        for (size_t b = 0; b < blocks; b++) {
            for (size_t r = row; r < count; r++) memcpy(padded[r - row], rows + r * stride + b * bytes, bytes);
            type->pack(padded[0], sizeof padded[0], 1, out + b * group_rows(type) * bytes);
        }
    }
}

static void pack(const tile_type *type, const uint8_t *B, uint8_t *packed, size_t N, size_t K) {
    size_t blocks = K / type->elements, stride = blocks * type->weight_bytes;
    for (size_t row = 0; blocks && row < N; row += group_rows(type))
        pack_group(type, B + row * stride, stride, N - row, blocks, packed + row * stride);
}

INLINE size_t first_row(const tile_type *type, const output *out) { return out->begin - out->begin % group_rows(type); }

/* The rows are cut into one part for each stream. */
static void lone_pass(const tile_type *type, const uint8_t *A, const uint8_t *packed, size_t blocks, strip *x,
                      const output *out) {
    const size_t step = group_rows(type), stride = blocks * type->weight_bytes, group_size = group_sums(type, 1);
    const size_t first = first_row(type, out), part = divide_up(out->end - first, STREAMS * step) * step;
    vf sums[STREAMS * LANE_SLOTS];
    memset(sums, 0, STREAMS * group_size * sizeof(vf));
    prepare(type, A, blocks, 0, 1, 0, blocks, x);
    for (size_t row = first; row < first + part; row += step) {
        const size_t streams = divide_up(out->end - row, part);
        if (blocks) type->multiply_streams(packed + row * stride, streams, part * stride, blocks, x, sums);
        for (size_t s = 0; s < streams; s++) write_group(type, sums + s * group_size, 0, 1, row + s * part, out);
    }
}

static void gemm_packed(const tile_type *type, const uint8_t *A, const uint8_t *packed, size_t M, size_t K,
                        const output *out, char *workspace) {
    if (M == 0 || out->begin >= out->end) return;
    size_t blocks = K / type->elements, stride = blocks * type->weight_bytes, pass = tokens_per_pass(type, M);
    strip *x = (strip *)(workspace + -(uintptr_t)workspace % _Alignof(strip));
    if (M == 1) {
        lone_pass(type, A, packed, blocks, x, out);
        return;
    }
    vf sums[MAX_GROUP_SUMS];
    memset(sums, 0, group_sums(type, pass) * sizeof(vf));
    if (M >= MIN_TILE_TOKENS) begin_tiles();
    for (size_t token = 0; token < M; token += pass) {
        size_t tokens = smaller(pass, M - token);
        prepare(type, A, blocks, token, tokens, 0, blocks, x);
        for (size_t row = first_row(type, out); row < out->end; row += group_rows(type)) {
            const float *outputs = out->C + token * out->columns + row;
            if (blocks) multiply_group(type, packed + row * stride, blocks, x, tokens, sums, outputs, out->columns);
            write_group(type, sums, token, tokens, row, out);
        }
    }
    if (M >= MIN_TILE_TOKENS) end_tiles();
}

/* Adds `blocks` blocks of up to `count` GGUF rows to one group's sums. Returns `ahead`, moved on by as many bytes. */
static uintptr_t pack_and_multiply(const tile_type *type, const uint8_t *rows, size_t stride, size_t count,
                                   size_t blocks, const strip *x, size_t tokens, vf *sums, uintptr_t ahead) {
    _Alignas(64) uint8_t packed[STACK_PACKED_BYTES];
    size_t group_bytes = group_rows(type) * type->weight_bytes, most = sizeof packed / group_bytes;
    if (tokens == 1 && count >= group_rows(type)) {
        for (size_t p = 0; p < type->panels; p++, ahead += blocks * LANES * type->weight_bytes)
            type->multiply_rows(rows + p * LANES * stride, stride, blocks, x, sums + p, ahead);
        return ahead;
    }
    for (size_t b = 0, piece; (piece = smaller(most, blocks - b)); b += piece, ahead += piece * group_bytes) {
        pack_group(type, rows + b * type->weight_bytes, stride, count, piece, packed);
        type->multiply(packed, piece, x + b * type->strips * tokens, tokens, sums, ahead);
    }
    return ahead;
}

/* One pass's tokens. If there is no room for all their strips, they are prepared a piece at a time for each *band*:
 * as many groups as the stack has sums for. Rows read side by side do not look like streams to the CPU, so each
 * band prefetches the next. */
static void plain_pass(const tile_type *type, const uint8_t *A, const uint8_t *B, size_t token, size_t tokens,
                       size_t blocks, strip *spare, const output *out) {
    vf sums[STACK_SUMS];
    strip own[STACK_STRIPS + STRIP_SLACK];
    size_t stride = blocks * type->weight_bytes, step = group_rows(type), group_size = group_sums(type, tokens);
    size_t piece = STACK_STRIPS / (tokens * type->strips), band = STACK_SUMS / group_size * step;
    strip *x = piece < blocks && spare ? spare : own;
    bool at_once = piece >= blocks || spare;
    if (at_once) {
        prepare(type, A, blocks, token, tokens, 0, blocks, x);
        piece = blocks, band = step;
    }
    memset(sums, 0, divide_up(smaller(band, out->end), step) * group_size * sizeof(vf));
    uintptr_t ahead = (uintptr_t)B + band * stride;
    for (size_t first = 0; first < out->end; first += band) {
        size_t groups = divide_up(smaller(band, out->end - first), step);
        for (size_t b = 0; b < blocks; b += piece) {
            size_t count = smaller(piece, blocks - b);
            if (!at_once) prepare(type, A, blocks, token, tokens, b, count, x);
            for (size_t g = 0, row = first; g < groups; g++, row += step)
                ahead = pack_and_multiply(type, B + row * stride + b * type->weight_bytes, stride, out->end - row,
                                          count, x, tokens, sums + g * group_size, ahead);
        }
        for (size_t g = 0; g < groups; g++)
            write_group(type, sums + g * group_size, token, tokens, first + g * step, out);
    }
}

static void gemm_plain(const tile_type *type, const void *A, const void *B, size_t M, size_t K, const output *out) {
    if (M == 0) return;
    if (M >= MIN_TILE_TOKENS) begin_tiles();
    for (size_t token = 0, pass = tokens_per_pass(type, M); token < M; token += pass) {
        /* The rows of C that later passes will write can serve as this one's workspace. */
        size_t tokens = smaller(pass, M - token), later = token + tokens;
        bool fits = (M - later) * out->columns * sizeof(float) >= workspace_size(type, tokens, K);
        strip *spare = fits ? (strip *)(out->C + later * out->columns) : NULL;
        plain_pass(type, A, B, token, tokens, K / type->elements, spare, out);
    }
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
