/* Walks the grid that a request's arguments broadcast to, and makes one watched call at each point. */
#include <string.h>

#include "cpu_state.h"

enum { STRUCT_WORDS = 3, X86_INTEGER_REGISTERS = 6 };

typedef struct {
    frame call;
    slot *places[MOST_ARGUMENTS]; /* of each argument */
    slot struct_address, struct_copy[STRUCT_WORDS];
    const char *kinds;
} caller;

/* Different in every register and in both halves, and no valid address. */
static uint64_t marker(int index) { return 0xa5c3e1f00f1e3c5a + 0x0101010101010101 * (uint64_t)index; }

static void set_argument(caller *c, int64_t position, slot value) {
    slot *place = c->places[position];
    if (c->kinds[position] != 'f') {
        *place = value;
        return;
    }
#ifdef __riscv
    place->integer = -1; /* a float reads as NaN unless the rest of its register is ones */
#endif
    place->single = (float)value.real;
}

static void prepare(caller *c, const request *asked) {
    *c = (caller){.call.function = asked->function, .kinds = asked->signature + 1};
    slot *next_integer = c->call.integers, *next_real = c->call.reals;
    for (int i = 0; c->kinds[i]; i++) {
        if (c->kinds[i] == 's') c->places[i] = &c->struct_address;
        else c->places[i] = c->kinds[i] == 'f' || c->kinds[i] == 'd' ? next_real++ : next_integer++;
        set_argument(c, i, asked->constants[i]);
    }
    for (int i = 0; i < SAVED_REGISTERS; i++) c->call.saved[i] = marker(i);
}

/* x86-64 passes so large a struct on the stack, and the others as the address of a copy. */
static void pass_struct(caller *c) {
#ifdef __x86_64__
    slot *copy = c->call.integers + X86_INTEGER_REGISTERS;
#else
    slot *copy = c->struct_copy;
    c->call.integers[0].integer = (int64_t)copy;
#endif
    memcpy(copy, (const void *)c->struct_address.integer, sizeof c->struct_copy);
}

static int64_t check_registers(frame *call) {
    uint64_t differences = 0;
#pragma GCC unroll 24 /* under QEMU a branch costs far more than arithmetic */
    for (int i = 0; i < SAVED_REGISTERS; i++) differences |= call->saved[i] ^ marker(i);
    if (!differences) return 0;
    int64_t changed = 0;
    for (int i = 0; i < SAVED_REGISTERS; i++) {
        if (call->saved[i] == marker(i)) continue;
        call->saved[i] = marker(i);
        changed |= 1 << i;
    }
    return changed;
}

static slot result_of(const frame *call, char kind) {
    switch (kind) {
    case 'f': return (slot){.real = call->real_result.single};
    case 'd': return call->real_result;
    case 'i': return (slot){.integer = (int32_t)call->integer_result.integer};
    default: return call->integer_result;
    }
}

void call_grid(const request *asked, int64_t begin, int64_t end, reply *found) {
    caller c;
    prepare(&c, asked);
    float_mode clean = current_float_mode();
    int64_t inner = asked->shape[1] * asked->shape[2] * asked->shape[3], index[AXES] = {begin};
    for (int64_t point = begin * inner; point < end * inner; point++) {
        for (int64_t i = 0; i < asked->array_count; i++) {
            const array_argument *array = &asked->arrays[i];
            const int64_t *by = array->strides;
            int64_t offset = index[0] * by[0] + index[1] * by[1] + index[2] * by[2] + index[3] * by[3];
            set_argument(&c, array->position, array->values[offset]);
        }
        if (c.kinds[0] == 's') pass_struct(&c);
        watched_call(&c.call);
        found->broken_conventions |= check_cpu_state(&c.call) | check_registers(&c.call);
        *(asked->results ? &asked->results[point] : &found->result) = result_of(&c.call, asked->signature[0]);
        for (int axis = AXES - 1; ++index[axis] == asked->shape[axis] && axis > 0; axis--) index[axis] = 0;
    }
    found->float_mode |= check_float_mode(clean);
}
