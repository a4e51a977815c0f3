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
#define FOR_EACH_BASE_FUNCTION(DO)                                                                                    \
    DO(op_name) DO(unary_op_name) DO(glu_op_name) DO(op_desc) DO(type_name) DO(type_size) DO(blck_size) DO(nbytes)    \
    DO(init) DO(free) DO(graph_overhead_custom) DO(new_graph_custom) DO(graph_add_node) DO(graph_clear)               \
    DO(graph_n_nodes) DO(graph_nodes) DO(backend_buffer_init) DO(backend_buft_alloc_buffer_n)                         \
    DO(backend_multi_buffer_alloc_buffer) DO(backend_cpu_buffer_type) DO(backend_cpu_buffer_from_ptr)
/* These are null in a program that uses ggml without its registry. */
#define FOR_EACH_REGISTRY_FUNCTION(DO)                                                                                \
    DO(backend_reg_by_name) DO(backend_dev_by_name) DO(backend_dev_by_type) DO(backend_register)                      \
    DO(backend_device_register) DO(backend_unload) DO(backend_dev_count)
#define DECLARE_HOST_FUNCTION(name) __typeof__(ggml_##name) *name;
extern struct host {
    FOR_EACH_BASE_FUNCTION(DECLARE_HOST_FUNCTION)
    FOR_EACH_REGISTRY_FUNCTION(DECLARE_HOST_FUNCTION)
} ggml;

/* `caller` is an address in the loading library. Says why, and returns false, if we were built for another ggml. */
bool meet_host(const void *caller);
void take_the_cpus_place(ggml_backend_dev_t device);

/* llama.cpp's own CPU device, and a function of its registry entry. Null if there is none. */
ggml_backend_dev_t host_cpu(void);
void *host_cpu_function(const char *name);

/* ---- messages.c ---- */

void say_left_to_llama(const tensor *node); /* once for each op and type */
void say_not_invariant(const tensor *node, const char *why);
_Noreturn void fail(const tensor *node, const char *why);

/* ---- device.c ---- */

bool is_stand_in(ggml_backend_dev_t device); /* for llama.cpp's CPU, to which it hands what we cannot compute */

/* ---- stream.c ---- */

ggml_backend_t open_stream(ggml_backend_dev_t device, const char *parameters);
void set_threads(ggml_backend_t backend, int threads);
void set_abort_callback(ggml_backend_t backend, ggml_abort_callback should_stop, void *data);
void set_use_reference(ggml_backend_t backend, bool is_reference);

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

void *zeroed(size_t count, size_t size); /* as calloc, but never null */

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
bool is_inherited(const pool *p); /* from the parent of a fork, which kept its threads: it can only be stopped */

/* ---- types.c: our kernels for each type ---- */

typedef struct {
    const char *name;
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
static inline bool is_i32(const tensor *t) { return t->type == GGML_TYPE_I32; }
static inline bool is_f32_or_absent(const tensor *t) { return !t || is_f32(t); }
static inline bool is_float(const tensor *t) { return TYPES[t->type].float_gemm; }

size_t bytes_of(enum ggml_type type, int64_t elements);
bool has_dense_rows(const tensor *t);
bool is_dense(const tensor *t);
void copy_strided(void *to, size_t to_stride, const void *from, size_t from_stride, size_t bytes, int64_t count);

/* A row with its elements back to back: in place if it lies so, else in the slot. */
const void *raw_row(const tensor *t, place at, scratch *s, int slot);
const float *float_row(const tensor *t, place at, scratch *s, int slot);
void put_raw_row(const tensor *t, place at, const void *row);

/* So many rows of floats back to back, from `first` on along the axis 1 or 2: in place if they lie so, else in the slot. */
const float *float_rows(const tensor *t, place first, int axis, int64_t count, scratch *s, int slot);

/* Where to compute a row of floats, which put_float_row then converts and stores if it has to. */
float *float_row_to_write(const tensor *t, place at, scratch *s);
void put_float_row(const tensor *t, place at, const float *row, scratch *s);
void fill_row(const tensor *t, place at, float value, scratch *s);

/* ---- weights.c: the buffer that holds quantized weights packed ---- */

/* llama.cpp is offered the first type, and the tensors that it allocates there end up in a buffer of the second. */
extern struct ggml_backend_buffer_type offered_buffer_type, packed_buffer_type;
bool belongs_in_our_buffer(const tensor *weight);
bool is_packed(const tensor *t);
bool lies_in_packed(const tensor *t); /* it is packed, or a view of what is */
void *packed_matrix(const tensor *t, int64_t i2, int64_t i3);
tensor unpacked_copy(const tensor *t); /* the caller frees its data */

/* ---- The ops ---- */

enum { NO_EXPERT = -1 };       /* the id of a slot that is not used */
enum { HIDDEN_HALF = 0xfc00 }; /* minus infinity, in a mask of F16 */

/* An op has `row`, which computes one row of the node; or else `tasks` and `run`. */
typedef struct {
    bool (*accepts)(const tensor *node);
    void (*row)(const tensor *node, place at, scratch *s);
    int64_t (*tasks)(const tensor *node, int threads);
    task_function *run;
    bool reads_packed; /* its first source may be packed */
} op;

/* In ggml's order: the op, our code for it, its least and its most sources, and how many of its op_params we know. A
 * node with more sources or parameters comes from another llama.cpp, where it may mean something else. */
#define FOR_EACH_OP(DO)                     \
    DO(DUP, copy, 1, 1, 0)                  \
    DO(ADD, binary, 2, 2, 0)                \
    DO(ADD_ID, add_id, 3, 3, 0)             \
    DO(SUB, binary, 2, 2, 0)                \
    DO(MUL, binary, 2, 2, 0)                \
    DO(DIV, binary, 2, 2, 0)                \
    DO(SQR, unary, 1, 1, 0)                 \
    DO(SQRT, unary, 1, 1, 0)                \
    DO(LOG, unary, 1, 1, 0)                 \
    DO(SUM_ROWS, sum_rows, 1, 1, 0)         \
    DO(MEAN, sum_rows, 1, 1, 0)             \
    DO(ARGMAX, argmax, 1, 1, 0)             \
    DO(REPEAT, repeat, 1, 1, 0)             \
    DO(CONCAT, concat, 2, 2, 1)             \
    DO(NORM, norm, 1, 1, 1)                 \
    DO(RMS_NORM, norm, 1, 1, 1)             \
    DO(L2_NORM, norm, 1, 1, 1)              \
    DO(MUL_MAT, mul_mat, 2, 2, 4)           \
    DO(MUL_MAT_ID, mul_mat_id, 3, 3, 4)     \
    DO(SCALE, scale, 1, 1, 2)               \
    DO(SET, set, 2, 2, 5)                   \
    DO(CPY, copy, 2, 2, 0)                  \
    DO(CONT, copy, 1, 1, 0)                 \
    DO(GET_ROWS, get_rows, 2, 2, 0)         \
    DO(SET_ROWS, set_rows, 3, 3, 0)         \
    DO(SOFT_MAX, soft_max, 1, 3, 2)         \
    DO(ROPE, rope, 2, 3, 16)                \
    DO(ROPE_BACK, rope, 2, 3, 16)           \
    DO(CLAMP, clamp, 1, 1, 2)               \
    DO(POOL_1D, pool_1d, 1, 1, 4)           \
    DO(POOL_2D, pool_2d, 1, 1, 7)           \
    DO(PAD, pad, 1, 1, 9)                   \
    DO(ARANGE, arange, 0, 0, 3)             \
    DO(ARGSORT, sort, 1, 1, 1)              \
    DO(TOP_K, sort, 1, 1, 0)                \
    DO(FILL, fill, 1, 1, 1)                 \
    DO(FLASH_ATTN_EXT, attention, 3, 6, 5)  \
    DO(SSM_CONV, ssm_conv, 2, 2, 0)         \
    DO(SSM_SCAN, ssm_scan, 7, 7, 1)         \
    DO(GATED_DELTA_NET, delta_net, 6, 6, 1) \
    DO(LIGHTNING_INDEXER, indexer, 4, 4, 0) \
    DO(DSV4_HC_COMB, hc_comb, 3, 3, 2)      \
    DO(DSV4_HC_PRE, hc_pre, 2, 2, 2)        \
    DO(DSV4_HC_POST, hc_post, 3, 4, 0)      \
    DO(TOP_K_MASK, top_k_mask, 2, 5, 0)     \
    DO(UNARY, unary, 1, 1, 1)               \
    DO(GLU, glu, 1, 2, 4)

/* In ggml's order: the kinds of UNARY, and those of GLU that have no settings, each with its kernel. */
#define FOR_EACH_UNARY(DO)                                                                                            \
    DO(ABS, abs) DO(SGN, sgn) DO(NEG, neg) DO(STEP, step) DO(TANH, tanh) DO(RELU, relu) DO(SIGMOID, sigmoid)          \
    DO(GELU, gelu) DO(GELU_QUICK, gelu_quick) DO(SILU, silu) DO(EXP, exp) DO(SOFTPLUS, softplus)                      \
    DO(GELU_ERF, gelu_erf) DO(CEIL, ceil) DO(ROUND, round)
#define FOR_EACH_PLAIN_GLU(DO) \
    DO(REGLU, reglu) DO(GEGLU, geglu) DO(SWIGLU, swiglu) DO(GEGLU_ERF, geglu_erf) DO(GEGLU_QUICK, geglu_quick)

#define DECLARE_OP(NAME, name, ...) extern const op name##_op;
FOR_EACH_OP(DECLARE_OP)
extern const op hadamard_op;
bool has_known_precisions(const tensor *product);

/* ---- graph.c ---- */

bool is_view(const tensor *node);
bool is_to_compute(const tensor *node); /* it is no view, and lies on a branch that the graph takes */
bool can_compute(const tensor *node);
int64_t tasks_by_size(const tensor *node, int threads); /* for an op whose cost goes by its output */
void compute(pool *p, int threads, const tensor *node);

/* ---- invariant/: the same bits for a token in any batch ---- */

bool read_batch_invariance(void); /* false if PARITY_BATCH_INVARIANT is neither 0 nor 1 */
bool is_batch_invariant(void);

/* What one llama.cpp context needs for that. Each graph is begun and ended, even one that `begin` refuses. */
typedef struct invariance invariance;
invariance *start_invariance(void);
bool begin_invariant_graph(invariance *self, struct ggml_cgraph *graph); /* if it refuses, it says why */
void compute_invariant(const invariance *self, pool *p, int threads, const tensor *node);
void end_invariant_graph(invariance *self, bool has_run);
void stop_invariance(invariance *self);

#endif
