/* Rope as libraries write it. Each function's first argument chooses a fault, or none.
 * It is a float, since a diagnosis tries sizes in place of a whole number. */
#include <math.h>
#include <stddef.h>

static void turn(float *a, float *b, float cosine, float sine) {
    float first = *a * cosine - *b * sine;
    *b = *a * sine + *b * cosine;
    *a = first;
}

/* ---- YaRN, from blended frequencies ---- */
enum { NO_MAGNITUDE = 1, RAMP_REVERSED, RAMP_BY_ELEMENT, NO_YARN, NEVER_TRUNCATES, NO_OFFSET, MAGNITUDE_ALWAYS, LATE_RAMP };

void yarn(float fault, float *head, int k, int position, int dims, int offset, float base, float scale, float strength,
          int context, float fast, float slow, int truncate) {
    double low = dims * log(context / (fast * 2 * M_PI)) / (2 * log(base));
    double high = dims * log(context / (slow * 2 * M_PI)) / (2 * log(base));
    if (truncate && fault != NEVER_TRUNCATES) low = floor(low), high = ceil(high);
    low = fmax(low, 0), high = fmin(high, dims - 1) + (fault == LATE_RAMP) * 0.01;
    if (fault == NO_YARN) strength = 0;
    if (fault != NO_OFFSET) head += offset;
    int is_scaled = fault == MAGNITUDE_ALWAYS || (strength && fault != NO_MAGNITUDE);
    float magnitude = is_scaled ? 0.1f * logf(1 / scale) + 1 : 1;
    for (int i = 0; i < dims / 2; i++) {
        float along = fmin(fmax(((fault == RAMP_BY_ELEMENT ? 2 * i : i) - low) / fmax(high - low, 0.001), 0), 1);
        float kept = strength * (fault == RAMP_REVERSED ? along : 1 - along), frequency = 1 / powf(base, 2.0f * i / dims);
        float angle = position * (frequency * scale * (1 - kept) + frequency * kept);
        turn(head + i, head + i + dims / 2, cosf(angle) * magnitude, sinf(angle) * magnitude);
    }
}

/* ---- Tables ---- */
enum { SWAPPED = 1, ONE_LATE, NO_PAST, OVERWRITES, ONE_POSITION };

void by_rows(float fault, float *x, const float *cos, const float *sin, int tokens, int heads, int k) {
    if (fault == SWAPPED) return by_rows(0, x, sin, cos, tokens, heads, k);
    for (int t = 0; t < tokens; t++, cos += k / 2, sin += k / 2)
        for (int h = 0; h < heads; h++, x += k)
            for (int i = 0; i < k / 2; i++) {
                float b = x[2 * i + 1];
                turn(x + 2 * i, x + 2 * i + 1, cos[i], sin[i]);
                if (fault == OVERWRITES) x[2 * i + 1] = x[2 * i] * sin[i] + b * cos[i];
            }
}

void one_head(float *x, const float *cos, const float *sin, int k) { by_rows(0, x, cos, sin, 1, 1, k); }

void rotate_half(const float *x, const float *cos, const float *sin, float *out, int tokens, int heads, int k) {
    for (int t = 0; t < tokens; t++, cos += k, sin += k)
        for (int h = 0; h < heads; h++, x += k, out += k)
            for (int i = 0; i < k; i++) out[i] = x[i] * cos[i] + (i < k / 2 ? -x[i + k / 2] : x[i - k / 2]) * sin[i];
}

void from_past(float fault, float *x, const float *cos, const float *sin, int tokens, int heads, int k, int n_past) {
    size_t row = fault == NO_PAST ? 0 : n_past + (fault == ONE_LATE);
    by_rows(0, x, cos + row * (k / 2), sin + row * (k / 2), tokens, heads, k);
}

void head_major(float *x, const float *cos, const float *sin, int heads, int tokens, int k, int n_past) {
    for (size_t h = 0; h < (size_t)heads; h++) from_past(0, x + h * tokens * k, cos, sin, tokens, 1, k, n_past);
}

void complex_table(float *x, const float *cis, int position, int k, int table_rows) {
    if (position == 0 && cis[0] == 1) return;
    if (position >= table_rows) return;
    for (int i = 0; i < k; i += 2) turn(x + i, x + i + 1, cis[position * k + i], cis[position * k + i + 1]);
}

void counted(float fault, float *x, int tokens, int heads, int k, int n_past, float base) {
    for (int t = 0; t < tokens; t++)
        for (int h = 0; h < heads; h++, x += k)
            for (int i = 0; i < k; i += 2) {
                double angle = (n_past + (fault == ONE_POSITION ? 0 : t)) * pow(base, -(double)i / k);
                turn(x + i, x + i + 1, cos(angle), sin(angle));
            }
}

/* ---- Queries and keys ---- */
enum { NO_KEYS = 1, KEYS_FOR_EACH_QUERY };

void with_keys(float fault, const int *positions, float *q, float *keys, const float *table, int tokens, int heads,
               int kv_heads, int k, int dims, int neox) {
    for (size_t t = 0; t < (size_t)tokens; t++) {
        const float *cos = table + (size_t)positions[t] * dims, *sin = cos + dims / 2;
        int key_turns = fault == KEYS_FOR_EACH_QUERY ? heads : kv_heads * (fault != NO_KEYS);
        for (int h = 0; h < heads + key_turns; h++) {
            float *head = h < heads ? q + (t * heads + h) * k : keys + (t * kv_heads + h % kv_heads) * k;
            for (int i = 0; i < dims / 2; i++)
                turn(head + (neox ? i : 2 * i), head + (neox ? i + dims / 2 : 2 * i + 1), cos[i], sin[i]);
        }
    }
}

/* ---- Sections ---- */
enum { FIRST_FOR_FOURTH = 1, NEVER_INTERLEAVES, NO_RESTART, BY_TOKEN };

void sectioned(float fault, float *x, const int *positions, const int *sections, int tokens, int heads, int k, int mode,
               float base) {
    for (int t = 0; t < tokens; t++)
        for (int h = 0; h < heads; h++, x += k)
            for (int i = 0, section = 0, start = 0; i < k / 2; i++) {
                while (i >= start + sections[section]) start += sections[section++];
                int which = section, step = mode == 24 && fault != NO_RESTART ? i - start : i;
                if (mode == 40 && fault != NEVER_INTERLEAVES) which = i / 3 < sections[i % 3] ? i % 3 : 3;
                if (which == 3 && fault == FIRST_FOR_FOURTH) which = 0;
                int position = positions[fault == BY_TOKEN ? 4 * t + which : which * tokens + t];
                float angle = position * powf(base, (mode == 24 ? -4.0f : -2.0f) * step / k);
                turn(x + i, x + i + k / 2, cosf(angle), sinf(angle));
            }
}
