/* The ops that move rows, and perhaps change their type. */
#include "backend.h"

static bool converts(const tensor *from, const tensor *to) {
    return from->type == to->type || (TYPES[from->type].widen && TYPES[to->type].narrow);
}

/* `row` holds as many elements as a row of the node, in the given type. */
static void put_row_of(enum ggml_type type, const void *row, const tensor *node, place at, scratch *s) {
    if (type == node->type) {
        put_raw_row(node, at, row);
    } else if (is_i32(node)) {
        int32_t *integers = room(s, SLOT_OUT, node->ne[0] * sizeof *integers);
        parity_f32_to_i32(row, integers, node->ne[0]);
        put_raw_row(node, at, integers);
    } else if (type == GGML_TYPE_I32) {
        float *floats = float_row_to_write(node, at, s);
        parity_i32_to_f32(row, floats, node->ne[0]);
        put_float_row(node, at, floats, s);
    } else if (type == GGML_TYPE_F32) {
        put_float_row(node, at, row, s);
    } else {
        float *floats = float_row_to_write(node, at, s);
        TYPES[type].widen(row, floats, node->ne[0]);
        put_float_row(node, at, floats, s);
    }
}

static bool is_index(const tensor *t) { return is_i32(t) || t->type == GGML_TYPE_I64; }

static int64_t index_at(const tensor *indices, int64_t i0, place at) {
    const void *index = (const char *)row_at(indices, at) + i0 * indices->nb[0];
    return indices->type == GGML_TYPE_I64 ? *(const int64_t *)index : *(const int32_t *)index;
}

static int64_t checked(const tensor *node, int64_t index, int64_t rows) {
    if (index < 0 || index >= rows) fail(node, "a row index is out of range");
    return index;
}

static bool accepts_copy(const tensor *node) {
    const tensor *from = node->src[0];
    if ((is_f32(from) && is_i32(node)) || (is_i32(from) && is_f32(node))) return true;
    return converts(from, node) && node->ne[0] % ggml.blck_size(from->type) == 0;
}

/* The shapes may differ: the elements go in order. */
static void copy(const tensor *node, place at, scratch *s) {
    const tensor *from = node->src[0];
    const int64_t k = node->ne[0], first = ((at.i3 * node->ne[2] + at.i2) * node->ne[1] + at.i1) * k;
    const int64_t block = ggml.blck_size(from->type), bytes = ggml.type_size(from->type);
    if (from->ne[0] == k) {
        put_row_of(from->type, raw_row(from, place_of(from, first / k), s, SLOT_X), node, at, s);
        return;
    }
    char *row = room(s, SLOT_X, k / block * bytes);
    for (int64_t done = 0, count; done < k; done += count) {
        int64_t column = (first + done) % from->ne[0];
        count = least(k - done, from->ne[0] - column);
        const char *source = row_at(from, place_of(from, (first + done) / from->ne[0]));
        copy_strided(row + done / block * bytes, bytes, source + column / block * from->nb[0], from->nb[0], bytes,
                     count / block);
    }
    put_row_of(from->type, row, node, at, s);
}
const op copy_op = {.accepts = accepts_copy, .row = copy};

static bool accepts_get_rows(const tensor *node) {
    const tensor *table = node->src[0];
    if (!is_index(node->src[1])) return false;
    return table->type == node->type || (TYPES[table->type].widen && is_f32(node));
}

static void get_rows(const tensor *node, place at, scratch *s) {
    const tensor *table = node->src[0];
    const int64_t row = checked(node, index_at(node->src[1], at.i1, (place){at.i2, at.i3, 0}), table->ne[1]);
    if (is_packed(table)) {
        void *blocks = room(s, SLOT_X, table->nb[1]);
        TYPES[table->type].unpack(packed_matrix(table, at.i2, at.i3), blocks, table->ne[0], row, row + 1);
        put_row_of(table->type, blocks, node, at, s);
    } else {
        put_row_of(table->type, raw_row(table, (place){row, at.i2, at.i3}, s, SLOT_X), node, at, s);
    }
}
const op get_rows_op = {.accepts = accepts_get_rows, .row = get_rows, .reads_packed = true};

static bool accepts_set_rows(const tensor *node) {
    return is_float(node->src[0]) && converts(node->src[0], node) && is_index(node->src[1]);
}

/* One task, so that the last of two writes to a row wins. */
static int64_t one_task(const tensor *node, int threads) { return 1; }

static void set_rows(const tensor *node, task t) {
    const tensor *rows = node->src[0], *indices = node->src[1];
    for (int64_t plane = 0; plane < rows->ne[2] * rows->ne[3]; plane++) {
        place from = {0, plane % rows->ne[2], plane / rows->ne[2]}, to = from;
        const place of_indices = {from.i2 % indices->ne[1], from.i3 % indices->ne[2], 0};
        for (; from.i1 < rows->ne[1]; from.i1++) {
            to.i1 = checked(node, index_at(indices, from.i1, of_indices), node->ne[1]);
            put_row_of(rows->type, raw_row(rows, from, t.scratch, SLOT_X), node, to, t.scratch);
        }
    }
}
const op set_rows_op = {.accepts = accepts_set_rows, .tasks = one_task, .run = set_rows};

static bool accepts_add_id(const tensor *node) {
    return is_f32(node) && is_f32(node->src[0]) && is_f32(node->src[1]) && is_index(node->src[2]) &&
           has_dense_rows(node);
}

static void add_id(const tensor *node, place at, scratch *s) {
    const tensor *biases = node->src[1];
    const float *x = float_row(node->src[0], at, s, SLOT_X);
    const int64_t expert = index_at(node->src[2], at.i1, (place){at.i2, 0, 0});
    if (expert == NO_EXPERT) {
        put_raw_row(node, at, x);
        return;
    }
    const float *bias = float_row(biases, (place){checked(node, expert, biases->ne[1]), 0, 0}, s, SLOT_Y);
    parity_add_f32(x, bias, row_at(node, at), node->ne[0]);
}
const op add_id_op = {.accepts = accepts_add_id, .row = add_id};

static bool keeps_its_type(const tensor *node) { return node->src[0]->type == node->type && has_dense_rows(node); }

static void repeat(const tensor *node, place at, scratch *s) {
    const tensor *from = node->src[0];
    const size_t bytes = bytes_of(from->type, from->ne[0]);
    copy_strided(row_at(node, at), bytes, raw_row(from, wrapped(from, at), s, SLOT_X), 0, bytes,
                 node->ne[0] / from->ne[0]);
}
const op repeat_op = {.accepts = keeps_its_type, .row = repeat};

static bool accepts_concat(const tensor *node) {
    return keeps_its_type(node) && node->src[1]->type == node->type && (unsigned)node->op_params[0] < GGML_MAX_DIMS;
}

static void concat(const tensor *node, place at, scratch *s) {
    const tensor *first = node->src[0], *second = node->src[1];
    char *out = row_at(node, at);
    const int axis = node->op_params[0];
    if (axis == 0) {
        size_t first_bytes = bytes_of(node->type, first->ne[0]);
        memcpy(out, raw_row(first, at, s, SLOT_X), first_bytes);
        memcpy(out + first_bytes, raw_row(second, at, s, SLOT_X), bytes_of(node->type, second->ne[0]));
        return;
    }
    int64_t *along = (int64_t *[]){&at.i1, &at.i2, &at.i3}[axis - 1];
    const bool is_in_second = *along >= first->ne[axis];
    if (is_in_second) *along -= first->ne[axis];
    memcpy(out, raw_row(is_in_second ? second : first, at, s, SLOT_X), bytes_of(node->type, node->ne[0]));
}
const op concat_op = {.accepts = accepts_concat, .row = concat};

static void fill(const tensor *node, place at, scratch *s) { fill_row(node, at, float_param(node, 0), s); }
const op fill_op = {.accepts = is_float, .row = fill};

static bool accepts_arange(const tensor *node) { return is_f32(node) && has_dense_rows(node); }

static void arange(const tensor *node, place at, scratch *s) {
    const float start = float_param(node, 0), step = float_param(node, 2);
    float *out = row_at(node, at);
    for (int64_t i = 0; i < node->ne[0]; i++) out[i] = start + step * (float)i;
}
const op arange_op = {.accepts = accepts_arange, .row = arange};

enum { PAD_IS_CIRCULAR = 8 }; /* the parameters ahead of it are each axis's lengths before and after */

static bool accepts_pad(const tensor *node) {
    return is_f32(node) && keeps_its_type(node) && (unsigned)node->op_params[PAD_IS_CIRCULAR] <= 1;
}

/* The source's index for an index of the padded tensor, or -1 in padding of zeros. */
static int64_t unpadded(const tensor *node, int axis, int64_t index) {
    const int64_t length = node->src[0]->ne[axis], shifted = index - node->op_params[2 * axis];
    if (shifted >= 0 && shifted < length) return shifted;
    return node->op_params[PAD_IS_CIRCULAR] && length ? (shifted % length + length) % length : -1;
}

static void pad(const tensor *node, place at, scratch *s) {
    const place from = {unpadded(node, 1, at.i1), unpadded(node, 2, at.i2), unpadded(node, 3, at.i3)};
    if (from.i1 < 0 || from.i2 < 0 || from.i3 < 0) {
        fill_row(node, at, 0, s);
        return;
    }
    const float *x = float_row(node->src[0], from, s, SLOT_X);
    float *out = row_at(node, at);
    for (int64_t i = 0; i < node->ne[0]; i++) {
        const int64_t column = unpadded(node, 0, i);
        out[i] = column < 0 ? 0 : x[column];
    }
}
const op pad_op = {.accepts = accepts_pad, .row = pad};

static bool accepts_set(const tensor *node) {
    return (is_f32(node) || is_i32(node)) && keeps_its_type(node) && node->src[1]->type == node->type &&
           is_dense(node) && is_dense(node->src[0]);
}

/* The first source, with the second in a window of it. The parameters are the window's strides and offset. */
static void set(const tensor *node, task t) {
    const tensor *part = node->src[1];
    if (node->data != node->src[0]->data) memcpy(node->data, node->src[0]->data, ggml.nbytes(node));
    tensor window = *part;
    window.data = (char *)node->data + node->op_params[3];
    window.nb[0] = TYPES[node->type].bytes;
    for (int axis = 1; axis < GGML_MAX_DIMS; axis++) window.nb[axis] = node->op_params[axis - 1];
    for (int64_t row = 0; row < row_count(part); row++)
        put_raw_row(&window, place_of(part, row), raw_row(part, place_of(part, row), t.scratch, SLOT_X));
}
const op set_op = {.accepts = accepts_set, .tasks = one_task, .run = set};
