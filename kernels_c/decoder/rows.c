/* Rows by index: out of an embedding table, and into the KV cache. */
#include <string.h>

#include "common/blocks.h"
#include "parity_kernels.h"

static void copy_floats(const void *src, void *dst, int64_t n) { memcpy(dst, src, (size_t)n * sizeof(float)); }

#define GET_ROWS(type, convert, block_length, block_bytes)                                                     \
    void get_rows_##type(const void *table, const int32_t *indices, float *out, int64_t rows, int64_t k) {     \
        size_t row_bytes = (size_t)k / block_length * block_bytes;                                             \
        for (int64_t i = 0; i < rows; i++) convert((const char *)table + indices[i] * row_bytes, out + i * k, k); \
    }
#define GET_BLOCK_ROWS(w, x, block_length) GET_ROWS(w, dequant_##w, block_length, sizeof(block_##w))

FOR_EACH_WEIGHT_TYPE(GET_BLOCK_ROWS)
GET_ROWS(f32, copy_floats, 1, 4)
GET_ROWS(f16, dequant_f16, 1, 2)
GET_ROWS(bf16, dequant_bf16, 1, 2)
GET_ROWS(f8_e4m3, dequant_f8_e4m3, 1, 1)

#define SET_ROWS(type, convert, block_length, block_bytes)                                                 \
    void set_rows_##type(const float *x, const int64_t *indices, void *cache, int64_t rows, int64_t k) {   \
        size_t row_bytes = (size_t)k / block_length * block_bytes;                                         \
        for (int64_t i = 0; i < rows; i++) convert(x + i * k, (char *)cache + indices[i] * row_bytes, k);  \
    }

SET_ROWS(f32, copy_floats, 1, 4)
SET_ROWS(f16, quant_f16, 1, 2)
SET_ROWS(bf16, quant_bf16, 1, 2)
SET_ROWS(f8_e4m3, quant_f8_e4m3, 1, 1)
SET_ROWS(q8_0, quant_q8_0, 32, sizeof(block_q8_0))
