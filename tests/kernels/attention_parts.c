/* Prints, for each order and each kind of cache, whether flash_attn_part gives the bits of one whole call: in pieces of
 * a few queries, from caches whose heads lie apart and whose rows are shuffled, and with the mask in half precision. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "parity_kernels.h"

enum { TOKENS = 7, HEADS = 6, KV_HEADS = 2, KEYS = 214, MOST = 80 /* elements of a head */ };

static float q[TOKENS * HEADS * MOST], mask[TOKENS][KEYS], sinks[HEADS];
static float whole[TOKENS * HEADS * MOST], pieces[TOKENS * HEADS * MOST];
static uint16_t half_mask[TOKENS][KEYS];
static int32_t key_rows[KEYS];

typedef struct {
    float usual[KEYS * KV_HEADS * MOST], shuffled[KV_HEADS * KEYS * MOST];
} cache;

static void fill(void *floats, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof(float); i++) ((float *)floats)[i] = (rand() % 2001 - 1000) / 512.0f;
}

/* The first tile of 64 keys stays in place. So do the second's ends, but not its middle. The rest is reversed. */
static void shuffle_rows(void) {
    for (int key = 0; key < KEYS; key++) key_rows[key] = key < 128 ? key : KEYS + 127 - key;
    key_rows[70] = 90, key_rows[90] = 70;
}

static parity_heads fill_cache(cache *both, int type, int size) {
    const size_t row_bytes = size * (type == PARITY_F16 ? 2 : 4);
    for (int key = 0; key < KEYS; key++) {
        for (int head = 0; head < KV_HEADS; head++) {
            float row[MOST];
            char *usual = (char *)both->usual + (key * KV_HEADS + head) * row_bytes;
            fill(row, sizeof row);
            if (type == PARITY_F16) quant_f16(row, usual, size);
            else memcpy(usual, row, row_bytes);
            memcpy((char *)both->shuffled + (head * KEYS + key_rows[key]) * row_bytes, usual, row_bytes);
        }
    }
    return (parity_heads){both->shuffled, type, row_bytes, KEYS * row_bytes};
}

static void compare(int order, int type, int k, int v_size) {
    static cache keys, values;
    const parity_attention attention = {
        {q, PARITY_F32, HEADS * k * sizeof(float), k * sizeof(float)},
        fill_cache(&keys, type, k),
        fill_cache(&values, type, v_size),
        {half_mask, PARITY_F16, sizeof half_mask[0], 0},
        key_rows, sinks, pieces, HEADS, KV_HEADS, KEYS, k, v_size, order, 0.3f, 8, 0,
    };
    void *scratch = malloc(flash_attn_scratch(k, v_size));
    flash_attn_f32(q, keys.usual, values.usual, (float *)mask, sinks, whole, scratch, TOKENS, HEADS, KV_HEADS, KEYS, k,
                   v_size, type, type, 0.3f, 8, 0, order);
    for (int head = 0; head < HEADS; head += 2) {
        flash_attn_part(&attention, 0, 3, head, head + 2, scratch);
        flash_attn_part(&attention, 3, 4, head, head + 2, scratch);
        flash_attn_part(&attention, 4, TOKENS, head, head + 2, scratch);
    }
    free(scratch);
    const int differs = memcmp(whole, pieces, TOKENS * HEADS * v_size * sizeof(float)) || whole[100] == 0;
    puts(differs ? "differs" : "same");
}

int main(void) {
    fill(q, sizeof q), fill(mask, sizeof mask), fill(sinks, sizeof sinks);
    for (int key = 0; key < KEYS; key++)
        for (int token = 0; token < TOKENS; token++)
            if (key > 60 + 24 * token || rand() % 5 == 0) mask[token][key] = -__builtin_inff();
    quant_f16((float *)mask, half_mask, TOKENS * KEYS);
    shuffle_rows();
    for (int order = PARITY_ATTN_TILED; order <= PARITY_ATTN_BY_KEY; order++) {
        for (int type = PARITY_F32; type <= PARITY_F16; type++) {
            compare(order, type, 22, 70); /* sizes that fill no vector */
            compare(order, type, 24, 80);
        }
    }
}
