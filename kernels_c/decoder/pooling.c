/* The maximum or the average of a sliding window. */
#include <float.h>

#include "common/exact.h"
#include "parity_kernels.h"

/* How windows slide along an axis of so many elements. */
typedef struct {
    int64_t length, kernel, stride, padding;
} sliding;

typedef struct {
    int64_t begin, end;
} span;

static int64_t window_count(sliding axis) { return (axis.length + 2 * axis.padding - axis.kernel) / axis.stride + 1; }

/* The elements in a window, without its padding. */
static span window_at(sliding axis, int64_t index) {
    const int64_t begin = index * axis.stride - axis.padding, end = begin + axis.kernel;
    return (span){begin > 0 ? begin : 0, end < axis.length ? end : axis.length};
}

/* The maximum or the sum of a rectangle of x, whose rows have k elements. */
static float pooled(const float *x, int64_t k, span rows, span columns, int mode) {
    float result = mode == PARITY_POOL_MAX ? -FLT_MAX : 0;
    for (int64_t row = rows.begin; row < rows.end; row++)
        for (int64_t column = columns.begin; column < columns.end; column++) {
            const float value = x[row * k + column];
            if (mode != PARITY_POOL_MAX) result += value;
            else if (!(value < result)) result = value;
        }
    return result;
}

void pool_1d_f32(const float *x, float *out, int64_t rows, int k, int mode, int kernel, int stride, int padding) {
    const sliding across = {k, kernel, stride, padding};
    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < window_count(across); i++) {
            const span columns = window_at(across, i);
            const int64_t count = columns.end - columns.begin;
            const float result = pooled(x, k, (span){row, row + 1}, columns, mode);
            *out++ = mode == PARITY_POOL_MAX || count <= 0 ? result : result / (float)count;
        }
}

void pool_2d_f32(const float *x, float *out, int64_t planes, int height, int k, int mode, int kernel0, int kernel1,
                 int stride0, int stride1, int padding0, int padding1) {
    const sliding across = {k, kernel0, stride0, padding0}, down = {height, kernel1, stride1, padding1};
    for (int64_t plane = 0; plane < planes; plane++, x += (int64_t)height * k)
        for (int64_t row = 0; row < window_count(down); row++)
            for (int64_t i = 0; i < window_count(across); i++) {
                const float result = pooled(x, k, window_at(down, row), window_at(across, i), mode);
                *out++ = mode == PARITY_POOL_MAX ? result : result / (float)(across.kernel * down.kernel);
            }
}
