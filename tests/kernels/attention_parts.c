/* Prints, for each order, whether flash_attn_part gives the bits of one whole call: in pieces, from caches whose heads
 * lie apart and whose rows are reversed, and with the mask in half precision. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "parity_kernels.h"

enum { TOKENS = 7, HEADS = 6, KV_HEADS = 2, KEYS = 150, K = 22, V = 70 };

static float q[TOKENS][HEADS][K], keys[KEYS][KV_HEADS][K], values[KEYS][KV_HEADS][V], mask[TOKENS][KEYS], sinks[HEADS];
static float keys_apart[KV_HEADS][KEYS][K], values_apart[KV_HEADS][KEYS][V], whole[TOKENS][HEADS][V],
    pieces[TOKENS][HEADS][V];
static uint16_t half_mask[TOKENS][KEYS];
static int32_t key_rows[KEYS];

static void fill(void *floats, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof(float); i++) ((float *)floats)[i] = (rand() % 2001 - 1000) / 512.0f;
}

int main(void) {
    fill(q, sizeof q), fill(keys, sizeof keys), fill(values, sizeof values), fill(mask, sizeof mask),
        fill(sinks, sizeof sinks);
    for (int key = 0; key < KEYS; key++) {
        key_rows[key] = KEYS - 1 - key;
        for (int token = 0; token < TOKENS; token++)
            if (key > 60 + 12 * token || rand() % 5 == 0) mask[token][key] = -__builtin_inff();
        for (int head = 0; head < KV_HEADS; head++) {
            memcpy(keys_apart[head][key_rows[key]], keys[key][head], sizeof keys[0][0]);
            memcpy(values_apart[head][key_rows[key]], values[key][head], sizeof values[0][0]);
        }
    }
    quant_f16((float *)mask, half_mask, TOKENS * KEYS);
    void *scratch = malloc(flash_attn_scratch(K, V));
    for (int order = PARITY_ATTN_TILED; order <= PARITY_ATTN_BY_KEY; order++) {
        flash_attn_f32((float *)q, keys, values, (float *)mask, sinks, (float *)whole, scratch, TOKENS, HEADS, KV_HEADS,
                       KEYS, K, V, PARITY_F32, PARITY_F32, 0.3f, 8, 0, order);
        const parity_attention attention = {
            {q, PARITY_F32, sizeof q[0], sizeof q[0][0]},
            {keys_apart, PARITY_F32, sizeof keys_apart[0][0], sizeof keys_apart[0]},
            {values_apart, PARITY_F32, sizeof values_apart[0][0], sizeof values_apart[0]},
            {half_mask, PARITY_F16, sizeof half_mask[0], 0},
            key_rows, sinks, (float *)pieces, HEADS, KV_HEADS, KEYS, K, V, order, 0.3f, 8, 0,
        };
        for (int head = 0; head < HEADS; head += 2) {
            flash_attn_part(&attention, 0, 3, head, head + 2, scratch);
            flash_attn_part(&attention, 3, TOKENS, head, head + 2, scratch);
        }
        printf("%d %s\n", order, memcmp(whole, pieces, sizeof whole) || whole[1][1][1] == 0 ? "differs" : "same");
    }
    free(scratch);
}
