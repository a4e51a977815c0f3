/* A buffer that packs each quantized matrix as it is written. To ggml its tensors still read and write as GGUF rows. */
#include <stdlib.h>
#include <sys/mman.h>

#include "backend.h"

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };

bool is_packable(const tensor *t) { return TYPES[t->type].pack && t->op == GGML_OP_NONE && !t->view_src; }
bool is_packed(const tensor *t) { return t->buffer && t->buffer->buft == &packed_buffer_type && is_packable(t); }

static size_t packed_matrix_bytes(const tensor *t) { return TYPES[t->type].packed_size(t->ne[1], t->ne[0]); }

void *packed_matrix(const tensor *t, int64_t i2, int64_t i3) {
    return (char *)t->data + (i3 * t->ne[2] + i2) * packed_matrix_bytes(t);
}

/* Moves `size` bytes between `data` and the GGUF form of t, from `offset` on. */
static void transfer(const tensor *t, char *data, size_t offset, size_t size, bool is_write) {
    if (t->view_src) offset += t->view_offs, t = t->view_src;
    if (!is_packed(t)) {
        char *stored = (char *)t->data + offset;
        memcpy(is_write ? stored : data, is_write ? data : stored, size);
        return;
    }
    const type_kernels *type = &TYPES[t->type];
    const size_t matrix_bytes = t->nb[2];
    for (size_t bytes; size; offset += bytes, data += bytes, size -= bytes) {
        size_t start = offset % matrix_bytes;
        bytes = least(size, matrix_bytes - start);
        void *packed = packed_matrix(t, offset / matrix_bytes, 0);
        char *rows = bytes == matrix_bytes ? data : malloc(matrix_bytes);
        if (!rows) fail(t, "out of memory");
        if (!is_write || rows != data) type->unpack(packed, rows, t->ne[0], 0, t->ne[1]);
        if (rows != data) memcpy(is_write ? rows + start : data, is_write ? data : rows + start, bytes);
        if (is_write) type->pack(rows, packed, t->ne[1], t->ne[0]);
        if (rows != data) free(rows);
    }
}

static void set_tensor(ggml_backend_buffer_t buffer, tensor *t, const void *data, size_t offset, size_t size) {
    transfer(t, (char *)data, offset, size, true);
}

static void get_tensor(ggml_backend_buffer_t buffer, const tensor *t, void *data, size_t offset, size_t size) {
    transfer(t, data, offset, size, false);
}

static void free_buffer(ggml_backend_buffer_t buffer) { free(buffer->context); }
static void *get_base(ggml_backend_buffer_t buffer) { return buffer->context; }
static void clear(ggml_backend_buffer_t buffer, uint8_t value) { memset(buffer->context, value, buffer->size); }

static ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t size) {
    void *memory;
    if (posix_memalign(&memory, size < HUGE_PAGE ? CACHE_LINE : HUGE_PAGE, size)) return NULL;
    /* Decoding reads all the weights for each token, and small pages would break that stream every 4 KiB. */
    if (size >= HUGE_PAGE) madvise(memory, size, MADV_HUGEPAGE);
    const struct ggml_backend_buffer_i functions = {
        .free_buffer = free_buffer,
        .get_base = get_base,
        .set_tensor = set_tensor,
        .get_tensor = get_tensor,
        .clear = clear,
    };
    return ggml.backend_buffer_init(type, functions, memory, size);
}

static const char *get_name(ggml_backend_buffer_type_t type) { return "Parity_packed"; }
static size_t get_alignment(ggml_backend_buffer_type_t type) { return CACHE_LINE; }

static size_t get_alloc_size(ggml_backend_buffer_type_t type, const tensor *t) {
    return is_packable(t) ? packed_matrix_bytes(t) * t->ne[2] * t->ne[3] : ggml.nbytes(t);
}

struct ggml_backend_buffer_type packed_buffer_type = {
    .iface = {.get_name = get_name, .alloc_buffer = alloc_buffer, .get_alignment = get_alignment,
              .get_alloc_size = get_alloc_size},
};
