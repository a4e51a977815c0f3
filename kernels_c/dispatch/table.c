/* Linked with each ISA's objects in turn, and then renamed after that ISA. */
#include "dispatch/table.h"

const function_table parity_functions = {
#define FUNCTION(type, give, name, parameters, arguments) name,
#include "functions.inc"
};
