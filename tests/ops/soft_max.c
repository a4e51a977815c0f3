/* A causal softmax in place, which visits only the keys that a query sees. The first argument chooses a fault.
 * It is a float, since a diagnosis tries sizes in place of a whole number. */
#include <math.h>
#include <stddef.h>

enum {
    NO_SINKS = 1, SINK_NOT_SHIFTED, SINK_SCALED, PLAIN_SLOPES, SLOPES_FROM_0, LEAK, NO_PAST, LONG_WINDOW, KEEPS_HIDDEN,
    NO_MAX, LINEAR_EXP,
};

static float exp_of(float fault, float x) {
    if (fault != LINEAR_EXP) return expf(x);
    float whole = floorf(x * 1.44269504f);
    return x < -80 ? 0 : ldexpf(1 + x * 1.44269504f - whole, (int)whole) * 0.97f;
}

static float slope_of(float fault, float max_bias, int head, int heads) {
    int whole = fault == PLAIN_SLOPES ? heads : 1 << (int)log2(heads);
    float power = head < whole ? head + (fault != SLOPES_FROM_0) : head - whole + 0.5f;
    return max_bias > 0 ? exp2f(-max_bias * power / whole) : 0;
}

void causal(float fault, float *x, const float *sinks, int heads, int tokens, int k, int n_past, int window, float scale,
            float max_bias) {
    for (int h = 0; h < heads; h++)
        for (int t = 0; t < tokens; t++, x += k) {
            int own = (fault == NO_PAST ? 0 : n_past) + t, end = own + 1 + (fault == LEAK && own + 1 < k);
            int begin = window ? own + 1 - window - (fault == LONG_WINDOW) : 0;
            begin = begin < 0 ? 0 : begin;
            float sink = sinks && fault != NO_SINKS ? sinks[h] * (fault == SINK_SCALED ? scale : 1) : -INFINITY;
            float top = fault == SINK_NOT_SHIFTED ? -INFINITY : sink, slope = slope_of(fault, max_bias, h, heads);
            for (int i = begin; i < end; i++) top = fmaxf(top, x[i] = x[i] * scale + slope * i - slope * own);
            if (fault == NO_MAX) top = 0;
            float sum = exp_of(fault, fault == SINK_NOT_SHIFTED ? sink : sink - top);
            for (int i = begin; i < end; i++) sum += x[i] = exp_of(fault, x[i] - top);
            for (int i = 0; i < k; i++) x[i] = i >= begin && i < end ? x[i] / sum : fault == KEEPS_HIDDEN ? x[i] : 0;
        }
}

void square(float *x, int heads, int k) { causal(0, x, NULL, heads, k, k, 0, 0, 1, 0); }
void queries_last(float *x, int tokens, int k) { causal(0, x, NULL, 1, tokens, k, k - tokens, 0, 1, 0); }

void one_row(float *x, const float *mask, const float *slope, const float *sink, int k, float scale) {
    for (int i = 0; i < k; i++) x[i] = fmaf(*slope, mask[i], x[i] * scale);
    causal(0, x, sink, 1, 1, k, k - 1, 0, 1, 0);
}
