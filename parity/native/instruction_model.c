/* Runs x86-64 code on a CPU that lacks some of its instructions. Such a run is "modelled", never "native".
 *
 * A SIGILL handler decodes the refused instruction, carries it out on the registers in the signal frame
 * as the Intel SDM describes it, and resumes. OPERATIONS lists what it knows: VNNI, VBMI, GFNI, IFMA, BF16,
 * AMX-INT8, the population counts and VBMI2's shifts. The EVEX forms need a CPU with AVX-512 BW. Anything else
 * prints its bytes. If a newer CPU may have it, the program then exits with NOT_MODELLED; otherwise it dies of
 * the original SIGILL. CPUID still describes the real CPU.
 *
 *     cc -std=c11 -O2 -shared -fPIC instruction_model.c -o instruction_model.so
 *     LD_PRELOAD=$PWD/instruction_model.so program
 *
 * dlopen works too, but then Linux still refuses a request for tile permission (see `syscall` below).
 * A SIGILL handler installed later, such as Python's faulthandler, displaces this one.
 */
#define _GNU_SOURCE
#include <cpuid.h>
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

enum { NOT_MODELLED = 174 }; /* an exit status */
enum { NO_PREFIX, P66, PF3, PF2 };
enum {
    VEX = 1,
    EVEX = 2,
    W1 = 4,
    BROADCASTS = 8,   /* one dword, or one qword with W1 */
    MASKED_LOAD = 16, /* elements that the mask leaves out are not read, so they cannot fault */
    NO_VVVV = 32,
    HALF_RESULT = 64,
    SSE = 128,
    IMMEDIATE = 256, /* the opcode is in map 0F3A, whose instructions end in a byte; the others are in 0F38 */
    DWORDS = BROADCASTS | MASKED_LOAD,
    QWORDS = BROADCASTS | MASKED_LOAD | W1,
};

typedef struct Instruction Instruction;
typedef union { uint8_t u8[64]; int8_t s8[64]; int16_t s16[32]; uint32_t u32[16]; uint64_t u64[8]; } Vector;
typedef struct {
    Vector old, first, second; /* from ModRM.reg, vvvv and ModRM.rm */
    int bytes, lane_bytes, immediate;
} Operands;

typedef struct {
    uint8_t opcode, prefix;
    uint16_t flags;
    uint8_t lane_bytes;
    uint64_t (*lane)(const Operands *, int); /* a vector instruction: one lane of its result */
    const char *(*tile)(const Instruction *); /* a tile instruction: NULL, or why hardware would refuse it */
} Operation;

struct Instruction {
    const Operation *operation;
    int reg, vvvv, rm, mask, vector_bytes, immediate;
    bool is_sse, zeroing, broadcast, in_memory, has_sib;
    uintptr_t base, index; /* the displacement is in `base` and the scale in `index` */
    const uint8_t *next;
};

/* #GP, hence SIGSEGV. */
static void protection_fault(void) { __asm__ volatile("hlt"); }

#include "instruction_model_encoding.h"
#include "instruction_model_lanes.h"
#include "instruction_model_tiles.h"
#include "instruction_model_vectors.h"

static const Operation OPERATIONS[] = {
    {0x50, P66, VEX | EVEX | DWORDS, 4, vpdpbusd, NULL},
    {0x51, P66, VEX | EVEX | DWORDS, 4, vpdpbusds, NULL},
    {0x52, P66, VEX | EVEX | DWORDS, 4, vpdpwssd, NULL},
    {0x53, P66, VEX | EVEX | DWORDS, 4, vpdpwssds, NULL},
    {0x8d, P66, EVEX, 1, vpermb, NULL},
    {0x75, P66, EVEX, 1, vpermi2b, NULL},
    {0x7d, P66, EVEX, 1, vpermt2b, NULL},
    {0x83, P66, EVEX | W1 | BROADCASTS, 1, vpmultishiftqb, NULL},
    {0xcf, P66, SSE | VEX | EVEX | MASKED_LOAD, 1, gf2p8mulb, NULL},
    {0xce, P66, SSE | VEX | EVEX | IMMEDIATE | W1 | BROADCASTS, 1, gf2p8affineqb, NULL},
    {0xcf, P66, SSE | VEX | EVEX | IMMEDIATE | W1 | BROADCASTS, 1, gf2p8affineinvqb, NULL},
    {0xb4, P66, VEX | EVEX | QWORDS, 8, vpmadd52luq, NULL},
    {0xb5, P66, VEX | EVEX | QWORDS, 8, vpmadd52huq, NULL},
    {0x54, P66, EVEX | NO_VVVV | MASKED_LOAD, 1, vpopcnt, NULL},
    {0x54, P66, EVEX | NO_VVVV | MASKED_LOAD | W1, 2, vpopcnt, NULL},
    {0x55, P66, EVEX | NO_VVVV | DWORDS, 4, vpopcnt, NULL},
    {0x55, P66, EVEX | NO_VVVV | QWORDS, 8, vpopcnt, NULL},
    {0x70, P66, EVEX | IMMEDIATE | MASKED_LOAD | W1, 2, vpshld, NULL},
    {0x71, P66, EVEX | IMMEDIATE | DWORDS, 4, vpshld, NULL},
    {0x71, P66, EVEX | IMMEDIATE | QWORDS, 8, vpshld, NULL},
    {0x72, P66, EVEX | IMMEDIATE | MASKED_LOAD | W1, 2, vpshrd, NULL},
    {0x73, P66, EVEX | IMMEDIATE | DWORDS, 4, vpshrd, NULL},
    {0x73, P66, EVEX | IMMEDIATE | QWORDS, 8, vpshrd, NULL},
    {0x70, P66, EVEX | MASKED_LOAD | W1, 2, vpshldv, NULL},
    {0x71, P66, EVEX | DWORDS, 4, vpshldv, NULL},
    {0x71, P66, EVEX | QWORDS, 8, vpshldv, NULL},
    {0x72, P66, EVEX | MASKED_LOAD | W1, 2, vpshrdv, NULL},
    {0x73, P66, EVEX | DWORDS, 4, vpshrdv, NULL},
    {0x73, P66, EVEX | QWORDS, 8, vpshrdv, NULL},
    {0x52, PF3, EVEX | DWORDS, 4, vdpbf16ps, NULL},
    {0x72, PF2, EVEX | BROADCASTS, 2, vcvtne2ps2bf16, NULL},
    {0x72, PF3, EVEX | DWORDS | NO_VVVV | HALF_RESULT, 2, vcvtneps2bf16, NULL},
    {0x49, NO_PREFIX, VEX | NO_VVVV, 0, NULL, ldtilecfg_or_tilerelease},
    {0x49, P66, VEX | NO_VVVV, 0, NULL, sttilecfg},
    {0x49, PF2, VEX | NO_VVVV, 0, NULL, tilezero},
    {0x4b, PF2, VEX | NO_VVVV, 0, NULL, move_tile},  /* tileloadd */
    {0x4b, P66, VEX | NO_VVVV, 0, NULL, move_tile},  /* tileloaddt1 */
    {0x4b, PF3, VEX | NO_VVVV, 0, NULL, move_tile},  /* tilestored */
    {0x5e, PF2, VEX, 0, NULL, multiply_tiles},       /* tdpbssd */
    {0x5e, PF3, VEX, 0, NULL, multiply_tiles},       /* tdpbsud */
    {0x5e, P66, VEX, 0, NULL, multiply_tiles},       /* tdpbusd */
    {0x5e, NO_PREFIX, VEX, 0, NULL, multiply_tiles}, /* tdpbuud */
};

static bool cpu_has_tiles;
static struct sigaction previous_action;

static const Operation *find_operation(const Encoding *encoding, bool wide) {
    for (const Operation *row = OPERATIONS; row < OPERATIONS + sizeof OPERATIONS / sizeof *row; row++)
        if (row->opcode == encoding->opcode && row->prefix == encoding->prefix && row->flags & encoding->kind &&
            encoding->map == (row->flags & IMMEDIATE ? MAP_0F3A : MAP_0F38) &&
            (encoding->kind == SSE || !(row->flags & W1) == !wide))
            return row;
    return NULL;
}

static uintptr_t general_register(const mcontext_t *machine, int number) {
    static const int SLOTS[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                  REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    return machine->gregs[SLOTS[number]];
}

/* Reads the SIB byte and displacement that follow ModRM. `x` and `b` extend the index and base: 0 or 8. */
static void decode_address(const mcontext_t *machine, int modrm, int x, int b, int disp8_unit,
                           Instruction *in) {
    int mod = modrm >> 6, base = modrm & 7;
    in->has_sib = base == 4;
    if (in->has_sib) {
        int sib = *in->next++, index = (sib >> 3 & 7) | x;
        in->index = index == 4 ? 0 : general_register(machine, index) << (sib >> 6);
        base = sib & 7;
    }
    bool no_base = mod == 0 && base == 5;
    int32_t displacement = 0;
    if (mod == 1) {
        displacement = (int8_t)*in->next++ * disp8_unit;
    } else if (mod == 2 || no_base) {
        memcpy(&displacement, in->next, 4);
        in->next += 4;
    }
    const uint8_t *end = in->next + (in->operation->flags & IMMEDIATE ? 1 : 0);
    if (!no_base) in->base = general_register(machine, base | b);
    else if (!in->has_sib) in->base = (uintptr_t)end; /* relative to RIP */
    in->base += displacement;
}

static const char ILLEGAL[] = "illegal instruction";
static const char UNKNOWN[] = "instruction not modelled";

/* NULL if the instruction at RIP is modelled, or else why not. It never reads past the end of that instruction. */
static const char *decode(const mcontext_t *machine, Instruction *in) {
    Encoding encoding;
    if (!read_encoding((const uint8_t *)machine->gregs[REG_RIP], &encoding)) return ILLEGAL;
    const Operation *operation = find_operation(&encoding, encoding.wide);
    if (!operation) return find_operation(&encoding, !encoding.wide) || is_gather(&encoding) ? ILLEGAL : UNKNOWN;
    if (encoding.changes_addressing) return UNKNOWN;

    int modrm = *encoding.modrm;
    bool evex = encoding.kind == EVEX;
    *in = (Instruction){
        .operation = operation,
        .reg = (modrm >> 3 & 7) | encoding.r,
        .vvvv = encoding.vvvv,
        .rm = (modrm & 7) | encoding.b | (evex ? encoding.x << 1 : 0),
        .mask = encoding.mask,
        .vector_bytes = encoding.vector_bytes,
        .is_sse = encoding.kind == SSE,
        .zeroing = encoding.zeroing,
        .broadcast = encoding.broadcast,
        .in_memory = modrm < 0xc0,
        .next = encoding.modrm + 1,
    };
    if (in->is_sse) in->vvvv = in->reg; /* the destination is also the first source */
    if (in->broadcast && !(in->in_memory && operation->flags & BROADCASTS)) return ILLEGAL;
    if (operation->flags & NO_VVVV && in->vvvv) return ILLEGAL;
    if (in->in_memory) decode_address(machine, modrm, encoding.x, encoding.b, evex ? memory_operand_bytes(in) : 1, in);
    if (operation->flags & IMMEDIATE) in->immediate = *in->next++;
    /* Where tiles are real, their state is in the CPU, and its refusal stands. */
    if (operation->tile) return !cpu_has_tiles && in->vector_bytes == 16 ? NULL : ILLEGAL;
    return frame_has((const uint8_t *)machine->fpregs, evex ? HIGH_ZMM : YMM_UPPER) ? NULL : UNKNOWN;
}

static void print_refusal(const char *reason, const uint8_t *code) {
    char line[200];
    int length = snprintf(line, sizeof line, "instruction model: %s at %p:", reason, (const void *)code);
    /* The longest instruction has 15 bytes, but the next page may be unmapped. */
    for (int i = 0; i < 15 && (i == 0 || (uintptr_t)(code + i) % 4096); i++)
        length += snprintf(line + length, sizeof line - length, " %02x", code[i]);
    line[length++] = '\n';
    while (write(STDERR_FILENO, line, length) < 0 && errno == EINTR) {}
}

static void on_illegal_instruction(int number, siginfo_t *info, void *context) {
    mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
    bool sent_by_a_process = info->si_code <= 0;
    Instruction in;
    const char *refusal = sent_by_a_process ? ILLEGAL : decode(machine, &in);
    while (!refusal) {
        if (in.operation->lane) run_vector_instruction((uint8_t *)machine->fpregs, &in);
        else if ((refusal = in.operation->tile(&in))) break;
        machine->gregs[REG_RIP] = (greg_t)in.next;
        /* The trap costs more than the arithmetic, so one trap serves a whole run of modelled instructions. */
        if (decode(machine, &in)) return;
    }
    if (!sent_by_a_process) print_refusal(refusal, (const uint8_t *)machine->gregs[REG_RIP]);
    if (refusal == UNKNOWN) _exit(NOT_MODELLED);
    if (refusal == BAD_CONFIGURATION) protection_fault();
    sigaction(number, &previous_action, NULL); /* the instruction now faults again, without the model */
    if (sent_by_a_process) raise(number);
}

/* Stands in for libc's, to grant the modelled tiles: ggml drops its AMX path when Linux refuses them.
 * Unlike hardware, the model also serves a program that never asked. */
long syscall(long number, ...) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18, LAST_ERRNO = 4095 };
    long argument[6], result;
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++) argument[i] = va_arg(list, long);
    va_end(list);
    bool wants_tiles = number == SYS_arch_prctl &&
                       (int)argument[0] == REQUEST_PERMISSION && (int)argument[1] == TILE_DATA;
    if (wants_tiles && !cpu_has_tiles) return 0;
    register long r10 __asm__("r10") = argument[3], r8 __asm__("r8") = argument[4];
    register long r9 __asm__("r9") = argument[5];
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "a"(number), "D"(argument[0]), "S"(argument[1]), "d"(argument[2]),
                       "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    if (result >= 0 || result < -LAST_ERRNO) return result;
    errno = (int)-result;
    return -1;
}

__attribute__((constructor)) static void install(void) {
    unsigned eax, ebx, ecx, edx;
    for (int n = YMM_UPPER; n <= HIGH_ZMM; n++)
        __get_cpuid_count(0xd, n, &components[n].bytes, &components[n].offset, &ecx, &edx);
    tabulate_field_inverses();
    /* A hypervisor or an old kernel can leave real tiles switched off, so XCR0 decides and not CPUID. */
    if (__get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_OSXSAVE) {
        __asm__("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
        cpu_has_tiles = eax >> 18 & 1;
    }
    /* SA_NODEFER keeps the model alive for a program that jumps out of a SIGSEGV raised in here. */
    struct sigaction action = {.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO | SA_NODEFER};
    sigaction(SIGILL, &action, &previous_action);
}
