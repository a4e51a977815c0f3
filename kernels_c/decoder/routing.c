/* Choosing experts. Which of two equal scores wins decides which expert runs, and llama.cpp leaves that to libstdc++.
 * So these are the same algorithms, with the same choices: introsort, and selection by a heap. */
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "common/exact.h"
#include "parity_kernels.h"

enum { SHORT_RUN = 16 };

typedef struct {
    const float *values;
    bool descending;
} ranking;

static bool precedes(ranking by, int32_t a, int32_t b) {
    return by.descending ? by.values[a] > by.values[b] : by.values[a] < by.values[b];
}

static void exchange(int32_t *a, int32_t *b) {
    int32_t held = *a;
    *a = *b;
    *b = held;
}

/* The heap's root is what comes last. A gap sinks from `root` to a leaf, and `item` rises from there. */
static void replace_in_heap(ranking by, int32_t *heap, int64_t size, int64_t root, int32_t item) {
    int64_t gap = root;
    for (int64_t left; (left = 2 * gap + 1) < size;) {
        int64_t child = left + (left + 1 < size && !precedes(by, heap[left + 1], heap[left]));
        heap[gap] = heap[child];
        gap = child;
    }
    for (; gap > root && precedes(by, heap[(gap - 1) / 2], item); gap = (gap - 1) / 2) heap[gap] = heap[(gap - 1) / 2];
    heap[gap] = item;
}

static void make_heap(ranking by, int32_t *heap, int64_t size) {
    for (int64_t root = size / 2; root-- > 0;) replace_in_heap(by, heap, size, root, heap[root]);
}

static void sort_heap(ranking by, int32_t *heap, int64_t size) {
    while (--size > 0) {
        int32_t item = heap[size];
        heap[size] = heap[0];
        replace_in_heap(by, heap, size, 0, item);
    }
}

static int32_t *median(ranking by, int32_t *a, int32_t *b, int32_t *c) {
    bool rises = precedes(by, *a, *b);
    int32_t *low = rises ? a : b, *high = rises ? b : a;
    if (precedes(by, *high, *c)) return high;
    return precedes(by, *low, *c) ? c : low;
}

/* Around the median of three, which goes first. Only a NaN can make a scan reach the end of the run. */
static int64_t partition(ranking by, int32_t *run, int64_t length) {
    exchange(run, median(by, run + 1, run + length / 2, run + length - 1));
    for (int64_t low = 1, high = length - 1;; low++, high--) {
        while (low < length - 1 && precedes(by, run[low], run[0])) low++;
        while (precedes(by, run[0], run[high])) high--;
        if (low >= high) return low;
        exchange(run + low, run + high);
    }
}

static void sort(ranking by, int32_t *run, int64_t length, int splits_left) {
    if (length <= SHORT_RUN) {
        for (int64_t i = 1; i < length; i++)
            for (int32_t *at = run + i; at > run && precedes(by, at[0], at[-1]); at--) exchange(at, at - 1);
    } else if (splits_left == 0) {
        make_heap(by, run, length);
        sort_heap(by, run, length);
    } else {
        int64_t cut = partition(by, run, length);
        sort(by, run, cut, splits_left - 1);
        sort(by, run + cut, length - cut, splits_left - 1);
    }
}

void argsort_f32(const float *x, int32_t *out, int64_t rows, int k, int order) {
    int splits = 0;
    for (int left = k; left > 1; left /= 2) splits += 2;
    for (int64_t row = 0; k && row < rows; row++, x += k, out += k) {
        for (int i = 0; i < k; i++) out[i] = i;
        sort((ranking){x, order != 0}, out, k, splits);
    }
}

void top_k_f32(const float *x, int32_t *out, int64_t rows, int k, int top) {
    for (int64_t row = 0; top && row < rows; row++, x += k, out += top) {
        ranking by = {x, true};
        for (int i = 0; i < top; i++) out[i] = i;
        make_heap(by, out, top);
        for (int i = top; i < k; i++)
            if (precedes(by, i, out[0])) replace_in_heap(by, out, top, 0, i);
        sort_heap(by, out, top);
        if (top > 1) exchange(out, out + 1);
    }
}

void sum_rows_f32(const float *x, float *out, int64_t rows, int64_t k) {
    for (int64_t row = 0; row < rows; row++) {
        double sum = 0;
        for (int64_t i = 0; i < k; i++) sum += x[row * k + i];
        out[row] = (float)sum;
    }
}

void mean_f32(const float *x, float *out, int64_t rows, int64_t k) {
    sum_rows_f32(x, out, rows, k);
    for (int64_t row = 0; row < rows; row++) out[row] /= (float)k;
}

void argmax_f32(const float *x, int32_t *out, int64_t rows, int k) {
    for (int64_t row = 0; row < rows; row++, x += k) {
        float largest = -INFINITY;
        out[row] = 0;
        for (int i = 0; i < k; i++) {
            if (!(largest > x[i])) largest = x[i];
            if (largest == x[i]) out[row] = i;
        }
    }
}

void get_rows_i32(const int32_t *table, const int32_t *indices, int32_t *out, int64_t rows, int64_t k) {
    for (int64_t i = 0; k && i < rows; i++) memcpy(out + i * k, table + indices[i] * k, (size_t)k * sizeof *out);
}
