/* void watched_call(frame *): calls with chosen values in the callee-saved registers, records what they hold
 * afterwards, and puts back the caller's. Only the stack pointer is trusted to survive. */
#include "calls.h"

    .text
    .p2align 4
    .globl watched_call
    .hidden watched_call
    .type watched_call, %function
watched_call:

#ifdef __x86_64__
#define SPILLED_BYTES 144 /* the 18 integers that get no register */
    .irp name, rbx, rbp, r12, r13, r14, r15, rdi
    push %\name
    .endr
    sub $SPILLED_BYTES, %rsp
    mov %rdi, %r11
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8
    movups FRAME_INTEGERS + 48 + 16 * \n(%r11), %xmm0
    movaps %xmm0, 16 * \n(%rsp)
    .endr
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movq FRAME_REALS + 8 * \n(%r11), %xmm\n
    .endr
    mov FRAME_INTEGERS(%r11), %rdi
    mov FRAME_INTEGERS + 8(%r11), %rsi
    mov FRAME_INTEGERS + 16(%r11), %rdx
    mov FRAME_INTEGERS + 24(%r11), %rcx
    mov FRAME_INTEGERS + 32(%r11), %r8
    mov FRAME_INTEGERS + 40(%r11), %r9
    mov FRAME_SAVED(%r11), %rbx
    mov FRAME_SAVED + 8(%r11), %rbp
    .irp n, 12, 13, 14, 15
    mov FRAME_SAVED + 8 * (\n - 10)(%r11), %r\n
    .endr
    mov $8, %eax /* a variadic function is told how many vector registers to look at */
    call *(%r11)

    pushfq
    pop %rcx
    add $SPILLED_BYTES, %rsp
    pop %r11
    cld
    mov %rcx, FRAME_FLAGS(%r11)
    mov %rax, FRAME_INTEGER_RESULT(%r11)
    movq %xmm0, FRAME_REAL_RESULT(%r11)
    mov %rbx, FRAME_SAVED(%r11)
    mov %rbp, FRAME_SAVED + 8(%r11)
    .irp n, 12, 13, 14, 15
    mov %r\n, FRAME_SAVED + 8 * (\n - 10)(%r11)
    .endr
    .irp name, r15, r14, r13, r12, rbp, rbx
    pop %\name
    .endr
    ret

#elif defined(__aarch64__)
#define SPILLED_BYTES 128 /* the 16 integers that get no register */
#define CALLERS SPILLED_BYTES
#define OWN_FRAME (CALLERS + 152)
#define LINK (OWN_FRAME + 8)
#define STACK_BYTES (LINK + 16)

.macro move_saved one, pair, base, at
    \pair x19, x20, [\base, \at]
    \pair x21, x22, [\base, \at + 16]
    \pair x23, x24, [\base, \at + 32]
    \pair x25, x26, [\base, \at + 48]
    \pair x27, x28, [\base, \at + 64]
    \one x29, [\base, \at + 80]
    \pair d8, d9, [\base, \at + 88]
    \pair d10, d11, [\base, \at + 104]
    \pair d12, d13, [\base, \at + 120]
    \pair d14, d15, [\base, \at + 136]
.endm

    sub sp, sp, STACK_BYTES
    move_saved str, stp, sp, CALLERS
    stp x0, x30, [sp, OWN_FRAME]
    mov x9, x0
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    ldp x10, x11, [x9, FRAME_INTEGERS + 64 + 16 * \n]
    stp x10, x11, [sp, 16 * \n]
    ldr x\n, [x9, FRAME_INTEGERS + 8 * \n]
    ldr d\n, [x9, FRAME_REALS + 8 * \n]
    .endr
    move_saved ldr, ldp, x9, FRAME_SAVED
    ldr x9, [x9]
    blr x9

    ldp x9, x30, [sp, OWN_FRAME]
    str x0, [x9, FRAME_INTEGER_RESULT]
    str d0, [x9, FRAME_REAL_RESULT]
    move_saved str, stp, x9, FRAME_SAVED
    move_saved ldr, ldp, sp, CALLERS
    add sp, sp, STACK_BYTES
    ret

#else
#define SPILLED_BYTES 128 /* the 16 integers that get no register */
#define CALLERS SPILLED_BYTES
#define OWN_FRAME (CALLERS + 192)
#define LINK (OWN_FRAME + 8)
#define STACK_BYTES (LINK + 8)

.macro move_saved integer, real, base, at
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
    \integer s\n, (\at + 8 * \n)(\base)
    \real fs\n, (\at + 96 + 8 * \n)(\base)
    .endr
.endm

    addi sp, sp, -STACK_BYTES
    move_saved sd, fsd, sp, CALLERS
    sd a0, OWN_FRAME(sp)
    sd ra, LINK(sp)
    mv t1, a0
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    ld t2, (FRAME_INTEGERS + 64 + 16 * \n)(t1)
    ld t3, (FRAME_INTEGERS + 72 + 16 * \n)(t1)
    sd t2, (16 * \n)(sp)
    sd t3, (16 * \n + 8)(sp)
    ld a\n, (FRAME_INTEGERS + 8 * \n)(t1)
    fld fa\n, (FRAME_REALS + 8 * \n)(t1)
    .endr
    move_saved ld, fld, t1, FRAME_SAVED
    ld t1, 0(t1)
    jalr t1

    ld t1, OWN_FRAME(sp)
    ld ra, LINK(sp)
    sd a0, FRAME_INTEGER_RESULT(t1)
    fsd fa0, FRAME_REAL_RESULT(t1)
    move_saved sd, fsd, t1, FRAME_SAVED
    move_saved ld, fld, sp, CALLERS
    addi sp, sp, STACK_BYTES
    ret
#endif

    .size watched_call, . - watched_call
    .section .note.GNU-stack, "", %progbits
