/* The build writes functions.inc from parity_kernels.h, and isas.inc from targets.toml. */
#ifndef PARITY_DISPATCH_TABLE_H
#define PARITY_DISPATCH_TABLE_H

#include "parity_kernels.h"

/* One ISA's build of every function. */
typedef struct {
#define FUNCTION(type, give, name, parameters, arguments) type (*name) parameters;
#include "functions.inc"
#undef FUNCTION
} function_table;

/* The same table on every call. Aborts where parity_refusal() has a reason. */
const function_table *parity_chosen_functions(void);

#endif
