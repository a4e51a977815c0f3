"""The layouts that the pinned llama.cpp accepts, but does not compute correctly. No backend is held to them.

ggml's CPU code says what it cannot do mostly by an assertion, and in a few places not at all.
"""

import json
from functools import cache
from pathlib import Path

from parity.nodes.sample import Sample
from parity.samples.layouts import Layout

TABLE = Path(__file__).with_name("pinned.json")  # `make layouts` records it
Table = dict[str, dict[str, str]]  # by op and `layout_key`: "asserts", "crashed" or "wrong"


@cache
def unsupported_layouts() -> Table:
    table: Table = json.loads(TABLE.read_text())
    return table


def layout_key(sample: Sample, layout: Layout) -> str:
    types = " ".join(source.format.name for source in sample.sources if source)
    return f"{layout.name} ({types})"
