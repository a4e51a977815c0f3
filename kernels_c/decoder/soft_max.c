#include "decoder/exponential.h"

void soft_max_f32(const float *x, const float *mask, float *out, int64_t k, float scale) {
    MAP(out, k, mask ? AT(x) * scale + AT(mask) : AT(x) * scale);
    float reciprocal = (float)(1 / exponentiate(out, k, largest(out, k)));
    MAP(out, k, AT(out) * reciprocal);
}
