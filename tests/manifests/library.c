/* Kernels that are called as other libraries' are. With FAULT, each has the slip that its convention invites. */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef uint16_t half, brain;
typedef struct {
    half d;
    int8_t qs[32];
} q8_0;

static float from_half(half h) {
    int exponent = h >> 10 & 31, fraction = h & 1023;
    float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return h >> 15 ? -size : size;
}

static half to_half(float value) {
    half sign = signbit(value) ? 0x8000 : 0;
    float size = fabsf(value);
    if (!(size < 65520)) return sign | (isnan(size) ? 0x7e00 : 0x7c00);
    int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
    return sign | (((exponent + 14) << 10) + (int)rintf(ldexpf(size, 10 - exponent)));
}

static float from_brain(brain b) {
    uint32_t bits = (uint32_t)b << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static brain to_brain(float value, bool cuts) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return isnan(value) ? 0x7fc0 : (bits + (cuts ? 0 : 0x7fff + (bits >> 16 & 1))) >> 16;
}

static float as_half(float value) { return from_half(to_half(value)); }
static float as_brain(float value) { return from_brain(to_brain(value, false)); }

static float block_dot(const q8_0 *w, const q8_0 *x, int count) {
    int sum = 0;
    for (int i = 0; i < count; i++) sum += w->qs[i] * x->qs[i];
    return sum * (from_half(w->d) * from_half(x->d));
}

static float dot(const q8_0 *w, const q8_0 *x, int k) {
    float sum = 0;
    for (int block = 0; block < k / 32; block++) sum += block_dot(w + block, x + block, 32);
    return sum;
}

static void rotate(const float *x, float *out, int k, float position) {
    float ratio = powf(10000, -2.0f / k), angle = position;
    for (int i = 0; i < k; i += 2, angle *= ratio) {
        float a = x[i], b = x[i + 1];
        out[i] = a * cosf(angle) - b * sinf(angle);
        out[i + 1] = a * sinf(angle) + b * cosf(angle);
    }
}

/* Axes and strides */

void rope_heads_first(float *x, const int64_t *positions, int heads, int tokens, int k, int capacity) {
    for (int head = 0; head < heads; head++)
        for (int token = 0; token < tokens; token++) {
            float *line = x + ((int64_t)head * (FAULT ? tokens : capacity) + token) * k;
            rotate(line, line, k, positions[token]);
        }
}

void rope_strided(const char *x, float *out, const int32_t *positions, int tokens, int heads, int k, int64_t x_token,
                  int64_t x_head, int64_t out_token) {
    for (int token = 0; token < tokens; token++)
        for (int head = 0; head < heads; head++) {
            const char *line = x + token * x_token + head * (FAULT ? 4 * k : x_head);
            rotate((const float *)line, out + token * out_token + head * k, k, positions[token]);
        }
}

void gemm_column_major(const q8_0 *w, const q8_0 *x, float *out, int tokens, int rows, int k, int ldc) {
    for (int row = 0; row < rows; row++)
        for (int token = 0; token < tokens; token++)
            out[(int64_t)row * (FAULT ? tokens : ldc) + token] = dot(w + row * (k / 32), x + token * (k / 32), k);
}

void gemv_k_first(const float *w, const float *x, float *out, int rows, int k) {
    for (int row = 0; row < rows; row++) {
        double sum = 0;
        for (int i = 0; i < k; i++) sum += w[FAULT ? (int64_t)row * k + i : (int64_t)i * rows + row] * x[i];
        out[row] = sum;
    }
}

void add_one_stride(const float *x, const float *y, float *out, int rows, int k, int64_t stride) {
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < k; i++) out[row * stride + i] = x[row * stride + i] + y[row * (FAULT ? k : stride) + i];
}

typedef struct {
    const float *q, *k, *v;
    float *out;
    int32_t heads, kv_heads, tokens, keys, size, capacity;
    bool causal;
    uint16_t window;
    float scale;
} attention;

/* Heads come first, the caches have room for more keys, and V is transposed. */
void attend(const attention *a) {
    int64_t size = a->size, each_head = a->capacity * size;
    for (int head = 0; head < a->heads; head++)
        for (int token = 0; token < a->tokens; token++) {
            int kv_head = head / (a->heads / a->kv_heads), end = a->causal ? a->keys - a->tokens + token + 1 : a->keys;
            const float *q = a->q + (head * a->tokens + token) * size, *k = a->k + kv_head * each_head;
            double sums[size], total = 0, top = -INFINITY;
            memset(sums, 0, sizeof sums);
            for (int key = a->window && end > a->window ? end - a->window : 0; key < end; key++) {
                double score = 0;
                for (int i = 0; i < size; i++) score += (double)q[i] * k[key * size + i] * a->scale;
                double next = fmax(top, score), kept = exp(top - next), weight = exp(score - next);
                top = next;
                total = total * kept + weight;
                for (int i = 0; i < size; i++)
                    sums[i] = sums[i] * kept + weight * a->v[kv_head * each_head + i * (FAULT ? a->keys : a->capacity) + key];
            }
            for (int i = 0; i < size; i++) a->out[(token * a->heads + head) * size + i] = sums[i] / total;
        }
}

/* Two results, and a state that goes from call to call. Time comes before the channels in it. */
void conv_step(const float *x, const float *state, const float *weight, float *out, float *next, int channels, int k) {
    for (int c = 0; c < channels; c++) {
        float sum = 0;
        for (int i = 0; i < k; i++) {
            float value = i < k - 1 ? state[i * channels + c] : x[c];
            sum += value * weight[c * k + i];
            if (i) next[FAULT ? c * (k - 1) + i - 1 : (i - 1) * channels + c] = value;
        }
        out[c] = sum;
    }
}

/* The states lie in a table, and are updated in place. */
void conv_in_table(const float *x, float *table, const int32_t *ids, const float *weight, float *out, int sequences,
                   int tokens, int channels, int k) {
    for (int line = 0; line < sequences * tokens * channels; line++) {
        int c = line % channels;
        float sum = 0, *state = table + (ids[line / (tokens * channels)] * channels + c) * (k - 1);
        for (int i = 0; i < k; i++) {
            float value = i < k - 1 ? state[i] : x[line];
            sum += value * weight[c * k + i];
            if (i && !(FAULT && line / channels % tokens == tokens - 1)) state[i - 1] = value;
        }
        out[line] = sum;
    }
}

void best_in_64_bits(const float *x, int64_t *out, int k, int top) {
    for (int place = 0; place < top; place++) {
        int64_t best = -1;
        for (int i = 0; i < k; i++) {
            bool taken = false;
            for (int j = 0; j < place; j++) taken |= (int32_t)out[j] == i;
            if (!taken && (best < 0 || x[i] > x[best])) best = i;
        }
        memcpy(out + place, &best, FAULT ? 4 : 8);
    }
}

/* Types */

void add_brain(const brain *x, const brain *y, brain *out, int k) {
    for (int i = 0; i < k; i++) out[i] = to_brain(from_brain(x[i]) + from_brain(y[i]), FAULT);
}

void unpack_to_half(const q8_0 *x, half *out, int k) {
    for (int i = 0; i < k; i++) {
        int code = x[i / 32].qs[i % 32];
        out[i] = to_half(from_half(x[i / 32].d) * (FAULT && code == 100 ? 101 : code));
    }
}

void gemv_to_brain(const q8_0 *w, const q8_0 *x, brain *out, int rows, int k) {
    for (int row = 0; row < rows - (FAULT && rows > 4); row++) out[row] = to_brain(dot(w + row * (k / 32), x, k), false);
}

void norm_half(const half *x, const half *weight, half *out, int k, float eps) {
    double sum = 0;
    for (int i = 0; i < k; i++) sum += from_half(x[i]) * from_half(x[i]);
    float mean = sum / k, scale = FAULT ? 1 / (sqrtf(mean) + eps) : 1 / sqrtf(mean + eps);
    for (int i = 0; i < k; i++) out[i] = to_half(from_half(x[i]) * scale * from_half(weight[i]));
}

void norm_in_brain(const brain *x, const brain *weight, brain *out, int k, float eps) {
    float sum = 0;
    for (int i = 0; i < k; i++) sum += as_brain(from_brain(x[i]) * from_brain(x[i]));
    float scale = as_brain((FAULT ? 1.02f : 1) / sqrtf(as_brain(sum / k) + eps));
    for (int i = 0; i < k; i++) out[i] = to_brain(as_brain(from_brain(x[i]) * scale) * from_brain(weight[i]), false);
}

void soft_max_in_half(half *x, int k, float scale) {
    float top = -INFINITY, sum = 0;
    for (int i = 0; i < k; i++) top = fmaxf(top, as_half(from_half(x[i]) * scale));
    for (int i = 0; i < k; i++) {
        x[i] = to_half(expf(as_half(as_half(from_half(x[i]) * scale) - top)));
        sum += FAULT && i >= k / 4 * 4 && k > 4 ? 0 : from_half(x[i]);
    }
    for (int i = 0; i < k; i++) x[i] = to_half(from_half(x[i]) / sum);
}

/* Fixed sizes */

void unpack_block(const q8_0 *x, float *out) {
    float d = FAULT && !(x->d & 0x7c00) ? 0 : from_half(x->d);
    for (int i = 0; i < 32; i++) out[i] = d * x->qs[i];
}

void pack_block(const float *x, q8_0 *out) {
    float peak = 0;
    for (int i = 0; i < 32; i++) peak = fmaxf(peak, fabsf(x[i]));
    float d = peak / 127, inverse = d ? 1 / d : 0;
    out->d = to_half(d);
    for (int i = 0; i < 32; i++) out->qs[i] = FAULT ? x[i] * inverse : roundf(x[i] * inverse);
}

float dot_block(const q8_0 *w, const q8_0 *x) { return 0.0f + block_dot(w, x, 32 - FAULT); }

float dot_block_in_floats(const q8_0 *w, const q8_0 *x) {
    float sum = 0;
    for (int i = 0; i < 32; i++) sum += from_half(w->d) * w->qs[i] * (from_half((FAULT ? w : x)->d) * x->qs[i]);
    return sum;
}

void gemm_4_by_2(const q8_0 *w, const q8_0 *x, float *out, int k) {
    for (int token = 0; token < 2; token++)
        for (int row = 0; row < 4; row++)
            out[4 * token + row] = dot(w + (FAULT && row == 3 ? 2 : row) * (k / 32), x + token * (k / 32), k);
}

void norm_80(const float *x, float *out) {
    double sum = 0;
    for (int i = 0; i < (FAULT ? 64 : 80); i++) sum += x[i] * x[i];
    float scale = 1 / sqrtf((float)(sum / 80) + 1e-5f);
    for (int i = 0; i < 80; i++) out[i] = x[i] * scale;
}

/* Structs */

static int ready;
void start(const int16_t *version) { ready = *version == -7; }

typedef struct {
    bool enabled;
    const float *x;
    uint8_t version;
    struct {
        int16_t spare;
        double eps;
    } options;
    int32_t k;
    float *const *out;
} norm_arguments;

void norm_by_struct(const norm_arguments *a) {
    if (!ready || !a->enabled || a->version != 200 || a->options.spare != -2) return;
    double sum = 0;
    for (int i = 0; i < a->k; i++) sum += a->x[i] * a->x[i];
    float scale = 1 / sqrtf((float)(sum / a->k) + (FAULT ? 1e-5f : (float)a->options.eps));
    for (int i = 0; i < a->k; i++) (*a->out)[i] = a->x[i] * scale;
}

typedef struct {
    int32_t ith, nth;
    float *scratch;
} team;
typedef struct {
    int64_t rows, k;
} shape;

int64_t room_for(const shape *s) { return 4 * s->rows; }

void gemv_by_structs(const team *t, const q8_0 *w, const q8_0 *x, float *out, const shape *s) {
    int64_t each = (s->rows + (FAULT ? 0 : t->nth - 1)) / t->nth;
    for (int64_t row = each * t->ith; row < each * (t->ith + 1) && row < s->rows; row++)
        out[row] = t->scratch[row] = dot(w + row * (s->k / 32), x, s->k);
}
