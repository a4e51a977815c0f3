/* Part of instruction_model.c: runs a vector instruction on the registers in a signal frame's XSAVE area. */

/* XSAVE components. CPUID gives the place of all but the first. */
enum { XMM = 1, YMM_UPPER = 2, MASKS = 5, ZMM_UPPER = 6, HIGH_ZMM = 7 };
static struct { unsigned offset, bytes; } components[HIGH_ZMM + 1] = {[XMM] = {160, 256}};

static bool frame_has(const uint8_t *frame, int number) {
    enum { MAGIC = 0x46505853 };
    struct { uint32_t magic, size; uint64_t components; } saved; /* Linux's note on it, which musl does not declare */
    memcpy(&saved, frame + 464, sizeof saved);
    return saved.magic == MAGIC && saved.components >> number & 1;
}

/* A component whose XSTATE_BV bit is clear stands for zeros, and a write to it would be dropped. */
static uint8_t *component(uint8_t *frame, int number) {
    uint8_t *in_use = frame + 512, *start = frame + components[number].offset;
    if (!(*in_use >> number & 1)) memset(start, 0, components[number].bytes);
    *in_use |= 1 << number;
    return start;
}

/* Where the frame keeps one 16-byte quarter of a zmm register. */
static uint8_t *quarter(uint8_t *frame, int reg, int which) {
    if (reg >= 16) return component(frame, HIGH_ZMM) + 64 * (reg - 16) + 16 * which;
    if (which >= 2) return component(frame, ZMM_UPPER) + 32 * reg + 16 * (which - 2);
    return component(frame, which ? YMM_UPPER : XMM) + 16 * reg;
}

static void read_register(uint8_t *frame, int reg, int bytes, Vector *value) {
    for (int i = 0; i < bytes / 16; i++) memcpy(value->u8 + 16 * i, quarter(frame, reg, i), 16);
}

/* VEX and EVEX clear the rest of the register, and SSE leaves it. */
static void write_result(uint8_t *frame, const Instruction *in, const Vector *value) {
    int quarters = frame_has(frame, ZMM_UPPER) ? 4 : 2;
    for (int i = 0; i < (in->is_sse ? 1 : quarters); i++) memcpy(quarter(frame, in->reg, i), value->u8 + 16 * i, 16);
}

static int memory_operand_bytes(const Instruction *in) {
    return !in->broadcast ? in->vector_bytes : in->operation->flags & W1 ? 8 : 4;
}

/* Touches just the bytes that hardware would, so a bad address ends in SIGSEGV here. */
static void read_memory(const Instruction *in, uint64_t mask, Vector *value) {
    const uint8_t *address = (const uint8_t *)(in->base + in->index);
    const Operation *operation = in->operation;
    if (in->is_sse && (uintptr_t)address % 16) protection_fault();
    int wrap = memory_operand_bytes(in) - 1;
    int width = operation->lane_bytes * (operation->flags & HALF_RESULT ? 2 : 1);
    for (int i = 0; i < in->vector_bytes / width; i++)
        if (mask >> i & 1 || !(operation->flags & MASKED_LOAD))
            memcpy(value->u8 + width * i, address + (width * i & wrap), width);
}

static void run_vector_instruction(uint8_t *frame, const Instruction *in) {
    const Operation *operation = in->operation;
    uint64_t mask = UINT64_MAX;
    if (in->mask) memcpy(&mask, component(frame, MASKS) + 8 * in->mask, 8);
    Operands operands = {.bytes = in->vector_bytes, .lane_bytes = operation->lane_bytes, .immediate = in->immediate};
    read_register(frame, in->reg, in->vector_bytes, &operands.old);
    read_register(frame, in->vvvv, in->vector_bytes, &operands.first);
    if (in->in_memory) read_memory(in, mask, &operands.second);
    else read_register(frame, in->rm, in->vector_bytes, &operands.second);

    Vector result = {{0}};
    int width = operation->lane_bytes;
    int lanes = in->vector_bytes / width / (operation->flags & HALF_RESULT ? 2 : 1);
    if (!in->zeroing) memcpy(&result, &operands.old, lanes * width);
    for (int lane = 0; lane < lanes; lane++) {
        if (!(mask >> lane & 1)) continue;
        uint64_t value = operation->lane(&operands, lane);
        memcpy(result.u8 + width * lane, &value, width);
    }
    write_result(frame, in, &result);
}
