"""Prints common/grids.c from the gguf package's tables, which are part of the IQ types' definitions."""

import textwrap

import numpy as np
from gguf import quants

HEADING = """/* Written by scripts/grids.py from the tables of the gguf package (MIT licence, the ggml authors). */
#include "common/grids.h"
"""
GRIDS = {
    "IQ1": quants.IQ1_S,
    "IQ2_XXS": quants.IQ2_XXS,
    "IQ2_XS": quants.IQ2_XS,
    "IQ2_S": quants.IQ2_S,
    "IQ3_XXS": quants.IQ3_XXS,
    "IQ3_S": quants.IQ3_S,
}


def entries(name: str) -> list[int]:
    """Each entry in 16 bits: for each of its values, the rank among the grid's levels."""
    quant = GRIDS[name]
    quant.init_grid()
    ranks = np.searchsorted(quant.grid_map, np.reshape(quant.grid, quant.grid_shape))
    width = 16 // ranks.shape[1]
    return [int(entry) for entry in (ranks << width * np.arange(ranks.shape[1])).sum(axis=1)]


def table(name: str) -> str:
    numbers = ", ".join(f"0x{entry:04x}" for entry in entries(name))
    lines = textwrap.fill(numbers, width=132, initial_indent="    ", subsequent_indent="    ")
    return f"GRID({name}) = {{\n{lines}}};\n"


if __name__ == "__main__":
    print(HEADING, *map(table, GRIDS), sep="\n", end="")
