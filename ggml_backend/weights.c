/* A buffer that packs each quantized matrix as it is written. To ggml its tensors still read and write as GGUF rows. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend.h"

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20, BYTES_BETWEEN_RELEASES = 4 << 20 };

static bool is_packable(const tensor *t) {
    return (unsigned)t->type < GGML_TYPE_COUNT && TYPES[t->type].pack && t->op == GGML_OP_NONE && !t->view_src;
}

/* A small weight is copied too. Read in the mapped file, it would bring back up to a huge page of its packed
 * neighbours. */
bool belongs_in_our_buffer(const tensor *weight) { return is_packable(weight) || ggml.nbytes(weight) < HUGE_PAGE; }

bool is_packed(const tensor *t) {
    return t->buffer && (t->buffer->buft == &packed_buffer_type || t->buffer->buft == &offered_buffer_type) &&
           is_packable(t);
}

bool lies_in_packed(const tensor *t) { return is_packed(t->view_src ? t->view_src : t); }

static size_t packed_matrix_bytes(const tensor *t) { return TYPES[t->type].packed_size(t->ne[1], t->ne[0]); }

void *packed_matrix(const tensor *t, int64_t i2, int64_t i3) {
    return (char *)t->data + (i3 * t->ne[2] + i2) * packed_matrix_bytes(t);
}

/* Moves the first of `size` bytes between `data` and the GGUF form of t, from `offset` on, and returns how many: a run
 * of whole units, or a part of one. Rows are read singly, but written in the groups that the kernels interleave. */
static size_t transfer_some(const tensor *t, char *data, size_t offset, size_t size, bool is_write) {
    const type_kernels *type = &TYPES[t->type];
    const int64_t K = t->ne[0], row_bytes = t->nb[1], start = offset % t->nb[2];
    const int64_t unit_rows = is_write ? type->packed_size(1, K) / row_bytes : 1, unit_bytes = unit_rows * row_bytes;
    const int64_t first = start / unit_bytes * unit_rows, skipped = start % unit_bytes;
    const int64_t whole_rows = least(size / unit_bytes * unit_rows, t->ne[1] - first);
    char *matrix = packed_matrix(t, offset / t->nb[2], 0);
    if (!skipped && whole_rows) {
        if (is_write) type->pack(data, matrix + type->packed_size(first, K), whole_rows, K);
        else type->unpack(matrix, data, K, first, first + whole_rows);
        return whole_rows * row_bytes;
    }

    const int64_t rows = least(unit_rows, t->ne[1] - first), bytes = least(size, rows * row_bytes - skipped);
    char *unit = malloc(unit_bytes);
    if (!unit) fail(t, "out of memory");
    type->unpack(matrix, unit, K, first, first + rows);
    if (is_write) {
        memcpy(unit + skipped, data, bytes);
        type->pack(unit, matrix + type->packed_size(first, K), rows, K);
    } else {
        memcpy(data, unit + skipped, bytes);
    }
    free(unit);
    return bytes;
}

static void transfer(const tensor *t, char *data, size_t offset, size_t size, bool is_write) {
    if (t->view_src) {
        offset += t->view_offs;
        t = t->view_src;
    }
    if (!is_packed(t)) {
        char *stored = (char *)t->data + offset;
        memcpy(is_write ? stored : data, is_write ? data : stored, size);
        return;
    }
    for (size_t done = 0; done < size;) done += transfer_some(t, data + done, offset + done, size - done, is_write);
}

tensor unpacked_copy(const tensor *t) {
    tensor copy = *t;
    copy.buffer = NULL;
    copy.view_src = NULL;
    copy.data = malloc(ggml.nbytes(t) + 1);
    if (!copy.data) fail(t, "out of memory");
    transfer(t, copy.data, 0, ggml.nbytes(t), false);
    return copy;
}

typedef struct { uintptr_t begin, end; } addresses;

/* The shared, read-only mapping in which the bytes lie, which is how llama.cpp maps a model. Empty if there is none. */
static addresses mapped_file_of(const void *data, size_t size) {
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return (addresses){0};
    addresses map;
    char access[5];
    bool is_found = false;
    while (!is_found && fscanf(maps, "%" SCNxPTR "-%" SCNxPTR " %4s%*[^\n]", &map.begin, &map.end, access) == 3)
        is_found = map.begin <= (uintptr_t)data && (uintptr_t)data + size <= map.end && !strcmp(access, "r--s");
    fclose(maps);
    return is_found ? map : (addresses){0};
}

/* Reading one byte can map up to a huge page around it, so that much is released on either side. */
static void release(addresses file, const char *data, size_t size) {
    const uintptr_t page = sysconf(_SC_PAGESIZE), first = (uintptr_t)data / page * page;
    const uintptr_t begin = first - least(first - file.begin, HUGE_PAGE);
    madvise((void *)begin, least((uintptr_t)data + size + HUGE_PAGE - begin, file.end - begin), MADV_DONTNEED);
}

/* The mapped file would stay in the process as a second copy of the weights, so its pages are released as they are
 * packed. They remain in the page cache, and come back if they are read again. */
static void set_tensor(ggml_backend_buffer_t buffer, tensor *t, const void *data, size_t offset, size_t size) {
    const addresses file = mapped_file_of(data, size);
    for (size_t done = 0, bytes; done < size; done += bytes) {
        char *piece = (char *)data + done;
        bytes = least(size - done, BYTES_BETWEEN_RELEASES);
        transfer(t, piece, offset + done, bytes, true);
        if (file.end) release(file, piece, bytes);
    }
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
    return ggml.backend_buffer_init(&packed_buffer_type, functions, memory, size);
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

/* To ggml, "host" means both that the memory is the system's, which --fit counts and mlock locks, and that tensors can
 * be read in place. The model's allocation is asked the first, and each tensor's own buffer the second. So the loader
 * gets a host buffer whose only part is a packed buffer, which holds the tensors. */
static ggml_backend_buffer_t alloc_weights(ggml_backend_buffer_type_t type, tensor **tensors, int count) {
    ggml_backend_buffer_t part = ggml.backend_buft_alloc_buffer_n(&packed_buffer_type, tensors, count);
    if (!part) return NULL;
    ggml_backend_buffer_t whole = ggml.backend_multi_buffer_alloc_buffer(&part, 1);
    whole->buft = type;
    return whole;
}

static bool is_host(ggml_backend_buffer_type_t type) { return true; }

struct ggml_backend_buffer_type offered_buffer_type = {
    .iface = {.get_name = get_name, .alloc_buffer = alloc_buffer, .alloc_buffer_n = alloc_weights,
              .get_alignment = get_alignment, .get_alloc_size = get_alloc_size, .is_host = is_host},
};
