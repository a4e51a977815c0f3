/* What the parts of the vector GEMM share.
 *
 * A *panel* is LANES weight rows, one in each lane, so each lane sums its own output in the scalar order. A packed
 * panel block is the GGUF block with every field LANES times as wide: a half becomes LANES halves, and a word
 * of four bytes a vector. A *group* is the panels that are multiplied together; packed weights are laid out as
 * [group][block][panel], the last group filled up with zeros.
 *
 * A *strip* is 32 activations of one token. Prepared activations are laid out as [strip][token], with two strips
 * in each place where signs are split. The running sums are [slot][token][panel]; an output is its slots added in
 * order. */
#ifndef PARITY_TILE_H
#define PARITY_TILE_H

#include "common/blocks.h"
#include "simd.h"

enum {
    MAX_TOKENS = 64,                        /* in one pass over the weights */
    MAX_LANE_TOKENS = LANES < 16 ? 64 : 32, /* the same with LANE_SLOTS, which must still fit the L1 cache */
    LANE_SLOTS = 9,
    MAX_GROUP_SUMS = LANE_SLOTS * MAX_LANE_TOKENS,
    MAX_PANELS = 4,
    MAX_TOKEN_STEP = 4,
    INT16_TOKEN_STEP = 3, /* for dots that stay in int16, each of which needs only one register */
    TILE_TOKENS = 16, /* rows of an AMX tile, which reads that many strips even for fewer tokens */
    MIN_TILE_TOKENS = 8,
};
#define MOST_TOKENS(slots) ((slots) == LANE_SLOTS ? MAX_LANE_TOKENS : MAX_TOKENS)

/* Where each widening of int16 sums costs a multiplication, weights from -16 to 15 are summed over a whole strip
 * first. The two sums start from the zero point's share, may wrap around on the way, and end within int16. They are
 * kept negated, since 16 products of -16 and -128 make 32,768. Smaller codes never leave int16, and need none of this. */
#define STAYS_IN_INT16(zero_point) (SUMS_BYTE_PAIRS && (zero_point) > 8 && (zero_point) <= 16)

/* A lone token waits for memory. The CPUs that were measured want opposite things: Zen 3 (AVX2) reads three streams
 * with a short lead at 29 GB/s and one at 21, and Zen 5 (AVX-512) one with a long lead at 36 GB/s and three at 25.
 * Each stream is prefetched STREAM_LEAD bytes beyond its next panel block. */
enum { STREAMS = LANES < 16 ? 3 : 1, STREAM_LEAD = LANES < 16 ? 384 : 4096 };

/* The plain GEMM has no workspace, so it works through the matrices in pieces of these sizes. */
enum { STACK_SUMS = 56 * 1024 / VECTOR_BYTES, STACK_STRIPS = 1024, STACK_PACKED_BYTES = 8 * 1024 };

typedef struct {
    int8_t codes[32];
    float d;
    union {
        int32_t start;     /* of the integer dot: it cancels the weights' zero point */
        float sum;         /* Q8_1's */
        int16_t bsums[2];  /* of each half: for the K-quants' mins, and for dots of halves */
        bool is_small[2];  /* beside sign masks: whether add_two_words may take each half */
    };
} strip;
_Static_assert(sizeof(strip) == 4 * SIGNS_WORD, "a strip's sign masks are the codes of the next");

/* Writes the strips of one block of activations for each of `tokens` rows of activations, `stride` bytes apart. */
typedef void prepare_fn(const uint8_t *block, size_t stride, size_t tokens, int zero_point, strip *out);
prepare_fn prepare_q8_0, prepare_q8_1, prepare_q8_k, prepare_q8_k_bsums, prepare_q8_0_signs, prepare_q8_k_signs;
prepare_fn prepare_q8_0_halves, prepare_q8_0_transposed, prepare_q8_k_transposed, prepare_q8_k_transposed_halves;
prepare_fn prepare_lanes, prepare_lanes_bsums, prepare_lanes_biased;

typedef enum {
    FIELD_END,
    FIELD_BYTE,
    FIELD_HALF,
    FIELD_WORDS,
    FIELD_BITS,          /* one bit of 32 elements: bit 4i + j moves to bit i / 2 + i % 2 * 4 of byte j */
    FIELD_RUNS,          /* runs of 32 bytes: word l gets the bytes l, l + 8, l + 16 and l + 24 */
    FIELD_MIXED_RUNS,    /* the same, but with MIXES_SUB_BLOCKS each two runs first exchange their inner halves */
    FIELD_MIXED_BIT_RUN, /* the same exchange in a run whose bit j belongs to sub-block j */
} field_kind;

typedef struct { uint8_t kind, offset, bytes; } field;

/* Packs `blocks` blocks of LANES rows that are `stride` bytes apart, as one panel of a group. */
typedef void pack_fn(const uint8_t *rows, size_t stride, size_t blocks, uint8_t *out);

/* Adds `blocks` blocks of one group to its sums, and prefetches as many bytes from `ahead` on. */
#define MULTIPLY(name) \
    void name(const uint8_t *packed, size_t blocks, const strip *x, size_t tokens, vf *sums, uintptr_t ahead)
typedef MULTIPLY(multiply_fn);

/* The same for a lone token and several groups, which are `distance` bytes apart and take turns block by block. */
#define MULTIPLY_STREAMS(name) \
    void name(const uint8_t *packed, size_t streams, size_t distance, size_t blocks, const strip *x, vf *sums)
typedef MULTIPLY_STREAMS(multiply_streams_fn);

/* The same for a lone token and one panel of GGUF rows. */
typedef void multiply_rows_fn(const uint8_t *rows, size_t stride, size_t blocks, const strip *x, vf *sums,
                              uintptr_t ahead);

typedef struct {
    size_t elements, strips, weight_bytes, activation_blocks; /* in a block of the weights */
    size_t activation_bytes, panels, slots, max_tokens;
    int zero_point;
    float final_factor;
    prepare_fn *prepare;
    pack_fn *pack;
    multiply_fn *multiply;
    multiply_streams_fn *multiply_streams;
    multiply_rows_fn *multiply_rows;
    field fields[6];
} tile_type;

#define FIELD(kind, W, name) {FIELD_##kind, offsetof(block_##W, name), sizeof(((block_##W *)0)->name)}
#define DECLARE_TILE_TYPE(W, X, ELEMENTS) extern const tile_type tile_##W;
FOR_EACH_WEIGHT_TYPE(DECLARE_TILE_TYPE)

#if HAS_TILES
void begin_tiles(void);
void end_tiles(void);
#else
INLINE void begin_tiles(void) {}
INLINE void end_tiles(void) {}
#endif

#endif
