/* Random sizes and values. A trial's number decides all of them. */
#include "fuzzer.h"

enum { LARGEST_TRIALS = 4 };

static uint64_t state;
static int trial_number;
static bool ordinary;

static uint64_t next(void) { /* splitmix64 */
    uint64_t z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

static double unit(void) { return (next() >> 11) * 0x1p-53; }

int64_t between(int64_t low, int64_t high) { return low + (int64_t)(next() % (uint64_t)(high - low + 1)); }

bool one_in(int n) { return next() % n == 0; }

void start_trial(int number) {
    state = (uint64_t)number << 32;
    trial_number = number;
    ordinary = number % 2 == 0;
}

static int64_t draw_size(int64_t largest) {
    int64_t size = (int64_t)pow(largest + 1, unit());
    if (one_in(4)) size = between(1, largest);
    else if (one_in(3)) size = (between(1, 3) << between(0, ilogb(largest))) + between(-1, 1);
    return MAX(1, MIN(size, largest));
}

/* The sizes' product may grow to `budget` as the trials go by, so that a first witness is a small one. In the last few
   trials every size is large at once. */
void draw_sizes(int count, int64_t *const sizes[], const int64_t largest[], double budget) {
    bool last = trial_number >= TRIALS - LARGEST_TRIALS;
    double product, allowed = 4 * pow(budget / 4, (double)trial_number / TRIALS);
    do {
        product = 1;
        for (int i = 0; i < count; i++)
            product *= *sizes[i] = last ? between(largest[i] / 2 + 1, largest[i]) : draw_size(largest[i]);
    } while (!last && product > allowed);
}

static float bell(void) { return (float)(unit() + unit() + unit() - 1.5) * 2; }

/* Runs of values, each in one style. The exponents bound the sizes in a trial that is not an ordinary one. */
void draw_floats(float *values, int64_t count, int low_exponent, int high_exponent) {
    int64_t run = one_in(2) ? count : QK << between(0, 4);
    for (int64_t first = 0; first < count; first += run) {
        int style = ordinary ? 0 : between(0, 7);
        float size = ldexpf(1, one_in(2) ? between(-8, 7) : between(low_exponent, high_exponent)), same = bell() * size;
        for (int64_t i = first; i < MIN(first + run, count); i++) {
            switch (style) {
            case 0: values[i] = bell(); break;
            case 1: values[i] = bell() * size; break;
            case 2: values[i] = ldexpf(bell(), between(low_exponent, high_exponent)); break;
            case 3: values[i] = same; break;
            case 4: values[i] = one_in(16) ? bell() * size : one_in(2) ? 0.0f : -0.0f; break;
            case 5: values[i] = i % QK ? between(-254, 254) * 0.5f : 127; break; /* ties, for a quantizer */
            case 6: values[i] = same + bell(); break;
            default: values[i] = 0;
            }
        }
    }
}

void draw_codes(void *codes, size_t count) {
    static const uint8_t EXTREMES[] = {0x00, 0xff, 0x7f, 0x80, 0x81, 0x88};
    if (!ordinary && one_in(4)) {
        memset(codes, EXTREMES[between(0, sizeof EXTREMES - 1)], count);
        return;
    }
    for (size_t at = 0; at < count; at += 8) {
        uint64_t bits = next();
        memcpy((char *)codes + at, &bits, MIN(8, count - at));
    }
}

half draw_half(void) {
    static const half EXTREMES[] = {0x0000, 0x0001, 0x03ff, 0x0400, 0x3c00, 0x7bff};
    half sign = one_in(2) ? 0x8000 : 0;
    if (ordinary) return sign | between(0x2000, 0x2fff);
    return sign | (one_in(4) ? EXTREMES[between(0, 5)] : between(0, 0x7bff));
}
