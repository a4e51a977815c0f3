#include "backend.h"

size_t bytes_of(enum ggml_type type, int64_t elements) {
    if (TYPES[type].elements == 1) return elements * TYPES[type].bytes;
    return elements / ggml.blck_size(type) * ggml.type_size(type);
}

bool has_dense_rows(const tensor *t) { return t->nb[0] == ggml.type_size(t->type) || t->ne[0] == 1; }

bool is_dense(const tensor *t) {
    size_t stride = bytes_of(t->type, t->ne[0]);
    for (int axis = 1; axis < GGML_MAX_DIMS; stride *= t->ne[axis++])
        if (t->ne[axis] != 1 && t->nb[axis] != stride) return false;
    return has_dense_rows(t);
}

void copy_strided(void *to, size_t to_stride, const void *from, size_t from_stride, size_t bytes, int64_t count) {
    if (to_stride == bytes && from_stride == bytes) {
        memmove(to, from, bytes * count);
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        char *destination = (char *)to + i * to_stride;
        const char *source = (const char *)from + i * from_stride;
        if (bytes == sizeof(float)) memmove(destination, source, sizeof(float)); /* with no call */
        else memmove(destination, source, bytes);
    }
}

const void *raw_row(const tensor *t, place at, scratch *s, int slot) {
    if (has_dense_rows(t)) return row_at(t, at);
    size_t bytes = ggml.type_size(t->type);
    void *row = room(s, slot, bytes_of(t->type, t->ne[0]));
    copy_strided(row, bytes, row_at(t, at), t->nb[0], bytes, t->ne[0] / ggml.blck_size(t->type));
    return row;
}

const float *float_row(const tensor *t, place at, scratch *s, int slot) {
    if (is_f32(t)) return raw_row(t, at, s, slot);
    float *row = room_for_floats(s, slot, t->ne[0]);
    TYPES[t->type].widen(raw_row(t, at, s, SLOT_RAW), row, t->ne[0]);
    return row;
}

const float *float_rows(const tensor *t, place first, int axis, int64_t count, scratch *s, int slot) {
    const int64_t k = t->ne[0];
    if (is_f32(t) && has_dense_rows(t) && t->nb[axis] == k * sizeof(float)) return row_at(t, first);
    float *rows = room_for_floats(s, slot, count * k);
    int64_t *along = axis == 1 ? &first.i1 : &first.i2;
    for (int64_t i = 0; i < count; i++, ++*along) TYPES[t->type].widen(raw_row(t, first, s, SLOT_RAW), rows + i * k, k);
    return rows;
}

void put_raw_row(const tensor *t, place at, const void *row) {
    size_t bytes = ggml.type_size(t->type);
    if (row != row_at(t, at))
        copy_strided(row_at(t, at), t->nb[0], row, bytes, bytes, t->ne[0] / ggml.blck_size(t->type));
}

float *float_row_to_write(const tensor *t, place at, scratch *s) {
    return is_f32(t) && has_dense_rows(t) ? row_at(t, at) : room_for_floats(s, SLOT_OUT, t->ne[0]);
}

void put_float_row(const tensor *t, place at, const float *row, scratch *s) {
    if (is_f32(t)) {
        put_raw_row(t, at, row);
        return;
    }
    void *narrowed = has_dense_rows(t) ? row_at(t, at) : room(s, SLOT_RAW, bytes_of(t->type, t->ne[0]));
    TYPES[t->type].narrow(row, narrowed, t->ne[0]);
    put_raw_row(t, at, narrowed);
}

void fill_row(const tensor *t, place at, float value, scratch *s) {
    float *row = float_row_to_write(t, at, s);
    for (int64_t i = 0; i < t->ne[0]; i++) row[i] = value;
    put_float_row(t, at, row, s);
}
