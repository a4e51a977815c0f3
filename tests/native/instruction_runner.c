/* Reads registers and a page of memory from stdin. Runs each routine in `cases` from that state, and
 * writes the state it leaves to stdout. The test supplies `cases`, in assembly. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PAGE = 4096, REGISTER_BYTES = 32 * 64 + 8 * 8 };
typedef void *Routine(void *);
extern Routine *const cases[];
uint8_t registers[REGISTER_BYTES];
_Alignas(PAGE) uint8_t memory[2 * PAGE]; /* the second page is a guard */

void run_on_registers(Routine *routine);
__asm__(".pushsection .text\n"
        "run_on_registers:\n"
        ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
        "vmovdqu64 registers+64*\\n(%rip), %zmm\\n\n"
        ".endr\n"
        ".irp n,0,1,2,3,4,5,6,7\n"
        "kmovq registers+2048+8*\\n(%rip), %k\\n\n"
        ".endr\n"
        "lea memory(%rip), %rax\n"
        "push %rax; call *%rdi; pop %rax\n"
        ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
        "vmovdqu64 %zmm\\n, registers+64*\\n(%rip)\n"
        ".endr\n"
        ".irp n,0,1,2,3,4,5,6,7\n"
        "kmovq %k\\n, registers+2048+8*\\n(%rip)\n"
        ".endr\n"
        "ret\n"
        ".popsection");

void run_on_another_thread(Routine *routine) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, routine, NULL) || pthread_join(thread, NULL)) _exit(3);
}

int main(void) {
    /* An int3 hands the next instruction to the model, even on a CPU that has it. */
    struct sigaction model;
    if (sigaction(SIGILL, NULL, &model) || sigaction(SIGTRAP, &model, NULL)) return 5;
    static uint8_t start[REGISTER_BYTES + PAGE];
    if (!fread(start, sizeof start, 1, stdin) || mprotect(memory + PAGE, PAGE, PROT_NONE)) return 2;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    if (syscall(SYS_arch_prctl, 0x1023, 18)) fputs("no tile permission\n", stderr);
    if (syscall(SYS_getpid) != getpid() || syscall(SYS_close, -1) != -1) return 4;
    for (Routine *const *routine = cases; *routine; routine++) {
        memcpy(registers, start, REGISTER_BYTES);
        memcpy(memory, start + REGISTER_BYTES, PAGE);
        run_on_registers(*routine);
        fwrite(registers, REGISTER_BYTES, 1, stdout);
        fwrite(memory, PAGE, 1, stdout);
    }
    return 0;
}
