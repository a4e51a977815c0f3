/* Writes an engine's tensors as .npy files for `parity audit`. C99 or C++, GCC or Clang, POSIX; there is nothing to link.
 * MIT licence: copy this file into your project.
 *
 *     parity_capture(x, PARITY_CAPTURE_F32, position, tokens, width, "hidden_%d", layer);
 *
 *     PARITY_CAPTURE=mine ./engine ...
 *     parity audit mine --model model.gguf
 *
 * `x` is [tokens, width], contiguous and in host memory, and `position` is that of its first token. The rest is the
 * tensor's name, as for printf. Each call extends that name's file, so the engine may run its tokens in batches of any
 * size; position 0 starts the file again. Save a tensor that exists for the last token only, as logits often do, at
 * position 0. To match a step of a trace, put that step before the name: "0/result_output".
 *
 * Without PARITY_CAPTURE in the environment a call does nothing. It returns 0, or prints the cause and returns -1.
 * Threads may write different names at once.
 *
 * Each file carries a mark of the process that wrote it, so that parity does not mix it with what an earlier run left
 * in the folder. If one run has several processes, give them all the same text in PARITY_CAPTURE_RUN.
 */
#ifndef PARITY_CAPTURE_H
#define PARITY_CAPTURE_H

#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

typedef enum { PARITY_CAPTURE_F32, PARITY_CAPTURE_F16, PARITY_CAPTURE_BF16 } parity_capture_type;

/* It is weak, so that all the files of a program that include this header share it. */
#ifdef __cplusplus
extern "C" {
#endif
extern unsigned long long parity_capture_run;
__attribute__((weak, visibility("default"))) unsigned long long parity_capture_run = 0;
#ifdef __cplusplus
}
#endif

__attribute__((constructor)) static void parity_capture_start_run(void) {
    struct timeval now;
    if (parity_capture_run) return;
    gettimeofday(&now, NULL);
    parity_capture_run = (unsigned long long)getpid() << 42;
    parity_capture_run ^= (unsigned long long)now.tv_sec * 1000000 + (unsigned long long)now.tv_usec;
}

static inline unsigned long long parity_capture_mark(void) {
    const char *text = getenv("PARITY_CAPTURE_RUN");
    if (!text || !*text) return parity_capture_run;
    unsigned long long hash = 0xcbf29ce484222325ull; /* FNV-1a */
    for (; *text; text++) hash = (hash ^ (unsigned char)*text) * 0x100000001b3ull;
    return hash;
}

/* The header has one size whatever the shape, so it can be rewritten as the rows grow. */
enum { PARITY_NPY_HEADER = 128, PARITY_NPY_MAGIC = 10 };

static inline void parity_npy_header(char *header, size_t value_bytes, size_t rows, size_t width) {
    const uint16_t one = 1;
    const char magic[] = {'\x93', 'N', 'U', 'M', 'P', 'Y', 1, 0, PARITY_NPY_HEADER - PARITY_NPY_MAGIC, 0};
    /* NumPy reads the header as Python, so the mark can be a comment. */
    const int end = PARITY_NPY_MAGIC +
                    snprintf(header + PARITY_NPY_MAGIC, PARITY_NPY_HEADER - PARITY_NPY_MAGIC,
                             "{'descr': '%cf%d', 'fortran_order': False, 'shape': (%zu, %zu)} # run %016llx",
                             *(const char *)&one ? '<' : '>', (int)value_bytes, rows, width, parity_capture_mark());
    memcpy(header, magic, sizeof magic);
    memset(header + end, ' ', (size_t)(PARITY_NPY_HEADER - end));
    header[PARITY_NPY_HEADER - 1] = '\n';
}

static inline int parity_npy_write_header(FILE *file, size_t value_bytes, size_t rows, size_t width) {
    char header[PARITY_NPY_HEADER];
    parity_npy_header(header, value_bytes, rows, width);
    return fseek(file, 0, SEEK_SET) == 0 && fwrite(header, sizeof header, 1, file) == 1;
}

/* Whether the file is of this run, type and width, and has every row before `position`. */
static inline int parity_npy_reaches(FILE *file, size_t value_bytes, size_t position, size_t width) {
    char found[PARITY_NPY_HEADER + 1] = {0}, expected[PARITY_NPY_HEADER];
    size_t rows;
    if (fread(found, PARITY_NPY_HEADER, 1, file) != 1) return 0;
    if (sscanf(found + PARITY_NPY_MAGIC, "%*[^(](%zu", &rows) != 1) return 0;
    parity_npy_header(expected, value_bytes, rows, width);
    return rows >= position && memcmp(found, expected, sizeof expected) == 0;
}

/* Whether the path is free, or has a writable file that is empty or an earlier capture. NumPy's own files differ from
 * ours by a comma before the closing brace. */
static inline int parity_npy_is_replaceable(const char *path) {
    char found[PARITY_NPY_HEADER + 1] = {0}, last = 0;
    struct stat status;
    if (stat(path, &status) != 0) return 1;
    FILE *file = status.st_mode & 0222 ? fopen(path, "rb") : NULL;
    if (!file) return 0;
    const size_t length = fread(found, 1, PARITY_NPY_HEADER, file);
    fclose(file);
    if (length == 0) return 1;
    sscanf(found + PARITY_NPY_MAGIC, "{'descr': '%*cf%*d', 'fortran_order': False, 'shape': (%*u, %*u)%c", &last);
    return memcmp(found, "\x93NUMPY", 6) == 0 && last == '}';
}

static inline int parity_npy_values(FILE *file, const void *x, parity_capture_type type, size_t count) {
    if (type != PARITY_CAPTURE_BF16) return fwrite(x, type == PARITY_CAPTURE_F16 ? 2 : 4, count, file) == count;
    for (size_t i = 0; i < count; i++) { /* .npy has no bfloat16, which is the top half of a float32 */
        uint16_t narrow;
        memcpy(&narrow, (const char *)x + 2 * i, sizeof narrow);
        const uint32_t wide = (uint32_t)narrow << 16;
        if (fwrite(&wide, sizeof wide, 1, file) != 1) return 0;
    }
    return 1;
}

static inline int parity_capture_failed(const char *path, const char *cause) {
    fprintf(stderr, "parity_capture: cannot write %s: %s\n", path, cause);
    return -1;
}

__attribute__((format(printf, 6, 7)))
static inline int parity_capture(const void *x, parity_capture_type type, size_t position, size_t tokens, size_t width,
                                 const char *label, ...) {
    const char *folder = getenv("PARITY_CAPTURE");
    if (!folder || !*folder) return 0;

    char name[256], path[4096];
    va_list arguments;
    va_start(arguments, label);
    const int length = vsnprintf(name, sizeof name, label, arguments);
    va_end(arguments);
    if ((size_t)length >= sizeof name || (size_t)snprintf(path, sizeof path, "%s/%s.npy", folder, name) >= sizeof path)
        return parity_capture_failed(label, "the path is too long");
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path, 0777); /* if this fails and matters, fopen says why */
        *slash = '/';
    }

    const size_t value_bytes = type == PARITY_CAPTURE_F16 ? 2 : 4;
    if (!parity_npy_is_replaceable(path))
        return parity_capture_failed(path, "it exists, and is read-only or is no earlier capture; name another folder");
    FILE *file = fopen(path, position ? "r+b" : "wb");
    if (!file && !(position && errno == ENOENT)) return parity_capture_failed(path, strerror(errno));
    if (position && !(file && parity_npy_reaches(file, value_bytes, position, width))) {
        if (file) fclose(file);
        return parity_capture_failed(path, "it lacks earlier tokens of this run, type and width; save every position "
                                           "from 0, or save one step's tensor as STEP/LABEL at position 0");
    }
    /* The header counts the new rows only once they are written. */
    const int written = parity_npy_write_header(file, value_bytes, position, width) &&
                        fseek(file, (long)(PARITY_NPY_HEADER + position * width * value_bytes), SEEK_SET) == 0 &&
                        parity_npy_values(file, x, type, tokens * width) &&
                        parity_npy_write_header(file, value_bytes, position + tokens, width);
    if (fclose(file) != 0 || !written) return parity_capture_failed(path, strerror(errno));
    return 0;
}

#endif
