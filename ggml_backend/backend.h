/* What the parts of the backend share. A node is cut into tasks, and a task hands rows of it to our kernels. */
#ifndef PARITY_BACKEND_H
#define PARITY_BACKEND_H

#include <stdbool.h>
#include <string.h>

#include "ggml-backend-impl.h"

#define PARITY_PREFIXED_ONLY
#include "parity_kernels.h"

typedef struct ggml_tensor tensor;

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t divide_up(int64_t n, int64_t by) { return (n + by - 1) / by; }

/* ---- host.c: the ggml that loaded us ---- */

/* These are looked up by name, so that a llama.cpp that does not suit us gets a refusal and not a linker's error. */
#define FOR_EACH_HOST_FUNCTION(DO) \
    DO(op_name) DO(unary_op_name) DO(glu_op_name) DO(op_desc) DO(type_name) DO(type_size) DO(blck_size) \
    DO(nbytes) DO(graph_n_nodes) DO(graph_nodes) DO(log_get) DO(backend_buffer_init) DO(backend_cpu_buffer_type)
#define DECLARE_HOST_FUNCTION(name) __typeof__(ggml_##name) *name;
extern struct host { FOR_EACH_HOST_FUNCTION(DECLARE_HOST_FUNCTION) } ggml;

/* `caller` is an address in the loading library. Says why, and returns false, if we were built for another ggml. */
bool meet_host(const void *caller);
void say_left_to_llama(const tensor *node);
_Noreturn void fail(const tensor *node, const char *why);

/* ---- scratch.c: a thread's buffers, which grow as they are asked for ---- */

enum { SLOT_RAW, SLOT_X, SLOT_Y, SLOT_OUT, SLOT_ACTIVATIONS, SLOT_WEIGHTS, SLOT_WORK, SLOT_PLACES, SLOTS };
typedef struct {
    void *memory[SLOTS];
    size_t bytes[SLOTS];
} scratch;

/* The slot's earlier contents may be lost. */
void *room(scratch *s, int slot, size_t bytes);
static inline float *room_for_floats(scratch *s, int slot, int64_t count) {
    return room(s, slot, count * sizeof(float));
}
void free_scratch(scratch *s);

/* ---- pool.c ---- */

typedef struct {
    int64_t index, count;
    int threads;
    scratch *scratch;
} task;
typedef void task_function(const tensor *node, task t);

/* The task's share of `total` things runs from share(t, total, 0) up to share(t, total, 1). */
static inline int64_t share(task t, int64_t total, int end) { return total * (t.index + end) / t.count; }

typedef struct pool pool;
pool *start_pool(int threads); /* the caller is one of them */
void run_tasks(pool *p, task_function *run, const tensor *node, int64_t count);
void stop_pool(pool *p);

/* ---- types.c: our kernels for each type ---- */

typedef struct {
    int elements, bytes; /* of a block; 0 for a type that we lack */
    void (*widen)(const void *src, float *dst, int64_t n);
    void (*narrow)(const float *src, void *dst, int64_t n);
    enum ggml_type activations;
    void (*float_gemm)(const void *A, const void *B, const float *bias, float *C, int M, int N, int K, size_t a_stride,
                       size_t b_stride);
    __typeof__(parity_gemm_nt_q8_0_q8_0) *gemm;
    __typeof__(parity_gemm_packed_q8_0_q8_0) *gemm_packed;
    __typeof__(parity_pack_q8_0) *pack;
    __typeof__(parity_unpack_q8_0) *unpack;
    size_t (*packed_size)(int N, int K), (*workspace_size)(int M, int K);
} type_kernels;
extern const type_kernels TYPES[GGML_TYPE_COUNT];

/* ---- tensors.c: reading and writing rows, whatever their type and strides ---- */

typedef struct { int64_t i1, i2, i3; } place; /* of a row */

static inline int64_t row_count(const tensor *t) { return t->ne[1] * t->ne[2] * t->ne[3]; }
static inline place place_of(const tensor *t, int64_t row) {
    return (place){row % t->ne[1], row / t->ne[1] % t->ne[2], row / t->ne[1] / t->ne[2]};
}
static inline void *row_at(const tensor *t, place at) {
    return (char *)t->data + at.i1 * t->nb[1] + at.i2 * t->nb[2] + at.i3 * t->nb[3];
}
/* Where a tensor that is repeated to a larger shape has this row. */
static inline place wrapped(const tensor *t, place at) {
    return (place){at.i1 % t->ne[1], at.i2 % t->ne[2], at.i3 % t->ne[3]};
}
static inline float float_param(const tensor *node, int index) {
    float value;
    memcpy(&value, node->op_params + index, sizeof value);
    return value;
}
static inline bool is_f32(const tensor *t) { return t->type == GGML_TYPE_F32; }
static inline bool is_float(const tensor *t) { return TYPES[t->type].float_gemm; }

size_t bytes_of(enum ggml_type type, int64_t elements);
bool has_dense_rows(const tensor *t);
bool is_dense(const tensor *t);
void copy_strided(void *to, size_t to_stride, const void *from, size_t from_stride, size_t bytes, int64_t count);

/* A row with its elements back to back: in place if it lies so, else in the slot. */
const void *raw_row(const tensor *t, place at, scratch *s, int slot);
const float *float_row(const tensor *t, place at, scratch *s, int slot);
void put_raw_row(const tensor *t, place at, const void *row);

/* Where to compute a row of floats, which put_float_row then converts and stores if it has to. */
float *float_row_to_write(const tensor *t, place at, scratch *s);
void put_float_row(const tensor *t, place at, const float *row, scratch *s);

/* ---- weights.c: the buffer that holds quantized weights packed ---- */

extern struct ggml_backend_buffer_type packed_buffer_type;
bool is_packable(const tensor *t);
bool is_packed(const tensor *t);
void *packed_matrix(const tensor *t, int64_t i2, int64_t i3);

/* ---- The ops ---- */

enum { NO_EXPERT = -1 }; /* the id of a slot that is not used */

/* An op has `row`, which computes one row of the node; or else `tasks` and `run`. */
typedef struct {
    bool (*accepts)(const tensor *node);
    void (*row)(const tensor *node, place at, scratch *s);
    int64_t (*tasks)(const tensor *node, int threads);
    task_function *run;
    bool reads_packed; /* its first source may be packed */
} op;

/* Each entry of graph.c's table. */
#define FOR_EACH_OP(DO)                                                                                               \
    DO(DUP, copy) DO(ADD, binary) DO(ADD_ID, add_id) DO(SUB, binary) DO(MUL, binary) DO(DIV, binary) DO(SQR, unary)   \
    DO(SQRT, unary) DO(SUM_ROWS, sum_rows) DO(REPEAT, repeat) DO(CONCAT, concat) DO(NORM, norm) DO(RMS_NORM, norm)    \
    DO(L2_NORM, norm) DO(MUL_MAT, mul_mat) DO(MUL_MAT_ID, mul_mat_id) DO(SCALE, scale) DO(CPY, copy) DO(CONT, copy)   \
    DO(GET_ROWS, get_rows) DO(SET_ROWS, set_rows) DO(SOFT_MAX, soft_max) DO(ROPE, rope) DO(CLAMP, clamp)              \
    DO(ARGSORT, sort) DO(TOP_K, sort) DO(FILL, fill) DO(FLASH_ATTN_EXT, attention) DO(SSM_CONV, ssm_conv)             \
    DO(SSM_SCAN, ssm_scan) DO(GATED_DELTA_NET, delta_net) DO(UNARY, unary) DO(GLU, glu)
#define DECLARE_OP(NAME, name) extern const op name##_op;
FOR_EACH_OP(DECLARE_OP)
extern const op hadamard_op;

/* ---- graph.c ---- */

bool is_view(const tensor *node);
bool can_compute(const tensor *node);
int64_t tasks_by_size(const tensor *node, int threads); /* for an op whose cost goes by its output */
void compute(pool *p, int threads, const tensor *node);

#endif
