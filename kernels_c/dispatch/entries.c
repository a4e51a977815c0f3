/* The functions that users call. */
#include "dispatch/table.h"

#pragma GCC visibility push(default)
#define FUNCTION(type, give, name, parameters, arguments) \
    type parity_##name parameters { give parity_chosen_functions()->name arguments; }
#include "functions.inc"
