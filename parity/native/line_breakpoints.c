/* One-shot breakpoints in loaded libraries, for line_coverage.py. A hit is noted in shared memory, the instruction
 * is put back, and the thread resumes at it. Any other SIGTRAP does what it would have done without this file. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#if defined(__x86_64__)
typedef uint8_t Code;
static const Code BREAKPOINT = 0xcc; /* int3 */
static bool traps(Code code) { return code == BREAKPOINT; }
enum { BREAKPOINT_SI_CODE = SI_KERNEL, BYTES_PASSED = 1 };
#define PROGRAM_COUNTER(context) ((context)->uc_mcontext.gregs[REG_RIP])
#elif defined(__aarch64__)
typedef uint32_t Code;
static const Code BREAKPOINT = 0xd4200000; /* brk #0 */
static bool traps(Code code) { return (code & 0xffe0001f) == BREAKPOINT; } /* __builtin_trap is brk #1000 */
enum { BREAKPOINT_SI_CODE = TRAP_BRKPT, BYTES_PASSED = 0 };
#define PROGRAM_COUNTER(context) ((context)->uc_mcontext.pc)
#else
#error "needs x86-64 or AArch64"
#endif

typedef struct { uint64_t address, code; } Site; /* as in the file, and sorted */

typedef struct {
    const Site *sites;
    volatile uint8_t *hits;
    size_t count;
    uintptr_t load_address;
} Watch; /* of one library */

enum { MOST_WATCHES = 4 };
static Watch watches[MOST_WATCHES];
static size_t watch_count;
static uintptr_t page_bytes;
static struct sigaction previous_action;
static atomic_flag patching = ATOMIC_FLAG_INIT;

static volatile Code *code_at(const Watch *watch, size_t site) {
    return (volatile Code *)(watch->load_address + watch->sites[site].address);
}

/* Code is writable only while it is patched: constants may share its pages, and a write to those must still fault.
 * It stays executable, since other threads may be in it. */
static bool set_writable(const Watch *watch, size_t first, size_t last, bool writable) {
    uintptr_t start = (uintptr_t)code_at(watch, first) & -page_bytes, end = (uintptr_t)(code_at(watch, last) + 1);
    return mprotect((void *)start, end - start, PROT_READ | PROT_EXEC | (writable ? PROT_WRITE : 0)) == 0;
}

static void patch(volatile Code *place, Code code) {
    *place = code;
    __builtin___clear_cache((char *)place, (char *)(place + 1));
}

/* The holder runs no watched code, so it cannot trap and wait for itself. */
static void lock(void) {
    while (atomic_flag_test_and_set(&patching)) sched_yield();
}

static void unlock(void) { atomic_flag_clear(&patching); }

/* The watch's `count` if there is none. */
static size_t site_at(const Watch *watch, uintptr_t address) {
    size_t low = 0, high = watch->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if ((uintptr_t)code_at(watch, middle) < address) low = middle + 1;
        else high = middle;
    }
    return low < watch->count && (uintptr_t)code_at(watch, low) == address ? low : watch->count;
}

/* Whether the thread can resume. Another thread may have been here first, and the kernel may have its own trap here. */
static bool disarm(const Watch *watch, size_t site) {
    volatile Code *place = code_at(watch, site);
    lock();
    watch->hits[site] = 1;
    if (*place == BREAKPOINT && set_writable(watch, site, site, true)) {
        patch(place, (Code)watch->sites[site].code);
        set_writable(watch, site, site, false);
    }
    bool can_resume = !traps(*place);
    unlock();
    return can_resume;
}

static bool disarm_at(uintptr_t address) {
    for (const Watch *watch = watches; watch < watches + watch_count; watch++) {
        size_t site = site_at(watch, address);
        if (site < watch->count) return disarm(watch, site);
    }
    return false;
}

static void on_trap(int number, siginfo_t *info, void *untyped_context) {
    ucontext_t *context = untyped_context;
    int saved_errno = errno;
    uintptr_t address = PROGRAM_COUNTER(context) - BYTES_PASSED;
    if (info->si_code == BREAKPOINT_SI_CODE && disarm_at(address)) {
        PROGRAM_COUNTER(context) = address;
    } else {
        sigaction(number, &previous_action, NULL);
        raise(number); /* delivered when this handler returns */
    }
    errno = saved_errno;
}

/* Whether this is the watched library, with every site in one segment of code. */
static int holds_the_sites(struct dl_phdr_info *library, size_t size, void *untyped_watch) {
    (void)size;
    const Watch *watch = untyped_watch;
    if (library->dlpi_addr != watch->load_address) return false;
    uint64_t start = watch->sites[0].address, end = watch->sites[watch->count - 1].address + sizeof(Code);
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD && segment->p_flags == (PF_R | PF_X) && segment->p_vaddr <= start &&
            end <= segment->p_vaddr + segment->p_filesz)
            return true;
    }
    return false;
}

/* NULL for a library that is not the file that the sites were read from. */
const Watch *attach(void *handle, const Site *sites, uint8_t *shared_hits, size_t count) {
    struct link_map *library;
    if (watch_count == MOST_WATCHES || dlinfo(handle, RTLD_DI_LINKMAP, &library)) return NULL;
    Watch *watch = &watches[watch_count];
    *watch = (Watch){sites, shared_hits, count, library->l_addr};
    page_bytes = (uintptr_t)sysconf(_SC_PAGESIZE);
    if (!dl_iterate_phdr(holds_the_sites, watch)) return NULL;
    for (size_t site = 0; site < count; site++)
        if (*code_at(watch, site) != sites[site].code) return NULL;
    struct sigaction action = {.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO};
    sigfillset(&action.sa_mask);
    if (!watch_count && sigaction(SIGTRAP, &action, &previous_action)) return NULL;
    watch_count++;
    return watch;
}

/* Writes only where a breakpoint is missing. False if the system refuses. */
int arm_unhit(const Watch *watch) {
    lock();
    bool writable = set_writable(watch, 0, watch->count - 1, true);
    if (writable) {
        for (size_t site = 0; site < watch->count; site++)
            if (!watch->hits[site] && *code_at(watch, site) != BREAKPOINT) patch(code_at(watch, site), BREAKPOINT);
        set_writable(watch, 0, watch->count - 1, false);
    }
    unlock();
    return writable;
}
