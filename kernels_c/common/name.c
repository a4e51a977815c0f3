#include "parity_kernels.h"

/* The Makefile takes the name from targets.toml. */
const char *gemm_batch_int8_impl_name(void) { return PARITY_IMPL_NAME; }

/* A library for one ISA has no choice to refuse. */
const char *parity_refusal(void) { return NULL; }
