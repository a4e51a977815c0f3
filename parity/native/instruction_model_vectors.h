/* Part of instruction_model.c: the vector instructions, and the registers in a signal frame's XSAVE area. */

static uint32_t vpdpbusd(const Operands *v, int lane) {
    uint32_t sum = v->old.u32[lane];
    for (int i = 4 * lane; i < 4 * lane + 4; i++) sum += v->first.u8[i] * v->second.s8[i];
    return sum;
}

static uint32_t vpdpwssd(const Operands *v, int lane) {
    uint32_t sum = v->old.u32[lane];
    for (int i = 2 * lane; i < 2 * lane + 2; i++) sum += v->first.s16[i] * v->second.s16[i];
    return sum;
}

static uint32_t vpdpwssds(const Operands *v, int lane) {
    int64_t sum = (int32_t)v->old.u32[lane];
    for (int i = 2 * lane; i < 2 * lane + 2; i++) sum += v->first.s16[i] * v->second.s16[i];
    return sum > INT32_MAX ? INT32_MAX : sum < INT32_MIN ? INT32_MIN : sum;
}

static uint32_t look_up(const Vector *low, const Vector *high, int bytes, int index) {
    return (index & bytes ? high : low)->u8[index & (bytes - 1)];
}

static uint32_t vpermb(const Operands *v, int lane) {
    return look_up(&v->second, &v->second, v->bytes, v->first.u8[lane]);
}

static uint32_t vpermi2b(const Operands *v, int lane) {
    return look_up(&v->first, &v->second, v->bytes, v->old.u8[lane]);
}

static uint32_t vpermt2b(const Operands *v, int lane) {
    return look_up(&v->old, &v->second, v->bytes, v->first.u8[lane]);
}

static uint32_t vpmultishiftqb(const Operands *v, int lane) {
    uint64_t bits = v->second.u64[lane / 8];
    int shift = v->first.u8[lane] & 63;
    return (uint8_t)(bits >> shift | bits << (-shift & 63));
}

/* Two fused steps, the upper pair first. This operand order also gives the SDM's priority among NaNs. */
static uint32_t vdpbf16ps(const Operands *v, int lane) {
    static const uint32_t NEAREST_DAZ_FTZ = 0x9fc0; /* the program's own MXCSR returns with the frame */
    uint32_t sum = v->old.u32[lane], a = v->first.u32[lane], b = v->second.u32[lane];
    __asm__("ldmxcsr %5; vfmadd231ss %2, %1, %0; vfmadd231ss %4, %3, %0"
            : "+&x"(sum)
            : "x"(a & 0xffff0000), "x"(b & 0xffff0000), "x"(a << 16), "x"(b << 16), "m"(NEAREST_DAZ_FTZ));
    return sum;
}

static uint32_t round_to_bf16(uint32_t bits) {
    uint32_t magnitude = bits & 0x7fffffff, upper = bits >> 16;
    if (magnitude < 0x00800000) return upper & 0x8000; /* a subnormal counts as zero */
    if (magnitude > 0x7f800000) return upper | 0x40;   /* a NaN turns quiet */
    return (bits + 0x7fff + (upper & 1)) >> 16;
}

static uint32_t vcvtneps2bf16(const Operands *v, int lane) { return round_to_bf16(v->second.u32[lane]); }

static uint32_t vcvtne2ps2bf16(const Operands *v, int lane) {
    int floats = v->bytes / 4;
    return round_to_bf16(lane < floats ? v->second.u32[lane] : v->first.u32[lane - floats]);
}

/* XSAVE components. CPUID gives the place of all but the first. */
enum { XMM = 1, YMM_UPPER = 2, MASKS = 5, ZMM_UPPER = 6, HIGH_ZMM = 7 };
static struct { unsigned offset, bytes; } components[HIGH_ZMM + 1] = {[XMM] = {160, 256}};

static bool frame_has(const uint8_t *frame, int number) {
    struct _fpx_sw_bytes saved; /* Linux's note on what it saved */
    memcpy(&saved, frame + 464, sizeof saved);
    return saved.magic1 == FP_XSTATE_MAGIC1 && saved.xstate_bv >> number & 1;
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

static void write_register(uint8_t *frame, int reg, const Vector *value) {
    int quarters = frame_has(frame, ZMM_UPPER) ? 4 : 2;
    for (int i = 0; i < quarters; i++) memcpy(quarter(frame, reg, i), value->u8 + 16 * i, 16);
}

static int memory_operand_bytes(const Instruction *in) {
    return !in->broadcast ? in->vector_bytes : in->operation->flags & W1 ? 8 : 4;
}

/* Touches just the bytes that hardware would, so a bad address ends in SIGSEGV here. */
static void read_memory(const Instruction *in, uint64_t mask, Vector *value) {
    const uint8_t *address = (const uint8_t *)(in->base + in->index);
    int wrap = memory_operand_bytes(in) - 1;
    for (int i = 0; i < in->vector_bytes / 4; i++)
        if (mask >> i & 1 || !(in->operation->flags & MASKED_LOAD))
            memcpy(&value->u32[i], address + (4 * i & wrap), 4);
}

static void run_vector_instruction(uint8_t *frame, const Instruction *in) {
    const Operation *operation = in->operation;
    uint64_t mask = UINT64_MAX;
    if (in->mask) memcpy(&mask, component(frame, MASKS) + 8 * in->mask, 8);
    Operands operands = {.bytes = in->vector_bytes};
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
        uint32_t value = operation->lane(&operands, lane);
        if (width == 4) result.u32[lane] = value;
        else if (width == 2) result.s16[lane] = (int16_t)value;
        else result.u8[lane] = (uint8_t)value;
    }
    write_register(frame, in->reg, &result);
}
