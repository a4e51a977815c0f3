#include "common/exact.h"
#include "parity_kernels.h"

#ifndef PARITY_IMPL_NAME /* the Makefile takes it from targets.toml */
#define PARITY_IMPL_NAME "Custom"
#endif

const char *gemm_batch_int8_impl_name(void) { return PARITY_IMPL_NAME; }

/* A library for one ISA has no choice to refuse. */
const char *parity_refusal(void) { return NULL; }
