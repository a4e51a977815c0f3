"""Asks a build of ggml how its interface differs from the pin's, as an older release's or a fork's does."""

import re
from contextlib import closing
from functools import cached_property, partial

from parity.formats import F16
from parity.native.process import Crash
from parity.subjects.ggml_files import NEW_CONTEXT
from parity.subjects.library import Library

PINNED_MAJOR_VERSION = 1  # of ggml


def _new_context(library: Library) -> int:
    arguments = NEW_CONTEXT.arguments({}, partial(library.worker.put, "struct"))
    return int(library.worker.call_many(library.address(NEW_CONTEXT.symbol), f"q{NEW_CONTEXT.kinds}", arguments))


class GgmlRelease:
    def __init__(self, library: Library) -> None:
        self._library = library

    @cached_property
    def has_device_api(self) -> bool:
        """False for ggml from before October 2024, and for the forks that began there."""
        return bool(self._library.address("ggml_backend_dev_init"))

    @cached_property
    def has_version(self) -> bool:
        """False for ggml from before July 2025, and for the forks that began there."""
        return bool(self._library.address("ggml_version"))

    @cached_property
    def major_version(self) -> int:
        """It is 0 for a build that does not say. ollama's ggml_version returns NULL."""
        worker = self._library.worker
        text = self.has_version and worker.call(self._library.address("ggml_version"))
        digits = re.match(r"\d+", worker.read_text(text)) if text else None
        return int(digits[0]) if digits else 0

    @property
    def is_before_the_pin(self) -> bool:
        return self.major_version < PINNED_MAJOR_VERSION

    @cached_property
    def needs_padded_mask(self) -> bool:
        """Whether flash attention asserts that its mask has more rows than there are queries, as it did until 2025."""
        # The answer may be a crash, so another worker gives it.
        with closing(Library(self._library.build, timeout=self._library.timeout)) as library:
            worker, context = library.worker, _new_context(library)
            square = worker.call(library.address("ggml_new_tensor_2d"), context, F16.id, 1, 1)
            try:
                worker.call(library.address("ggml_flash_attn_ext"), context, *[square] * 4, 1.0, 0.0, 0.0)
            except Crash:
                return True
        return False
