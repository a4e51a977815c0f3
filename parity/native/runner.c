/* worker.py for libraries that need QEMU: runner CALLS_LIBRARY CHANNEL */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    void *library = dlopen(argv[1], RTLD_NOW);
    if (!library) {
        fprintf(stderr, "%s\n", dlerror());
        return 2;
    }
    ((int64_t(*)(int))dlsym(library, "parity_serve"))(atoi(argv[2]));
    fputs("a Python job needs a native worker\n", stderr);
    return 2;
}
