"""Asks a build of ggml whether its types are the pin's. A fork may keep a type's name and change its block, or keep a
dot product's name and give it other activations."""

import struct

from parity.formats import BF16, F16, F32, I32, I64, Q8_1, Format
from parity.subjects.ggml_files import ggml_exports
from parity.subjects.kernel import Kernel
from parity.subjects.library import Library

WITHOUT_DEQUANTIZER = (F32, F16, BF16, I32, I64, Q8_1)
CPU_TRAITS_WORDS, OLD_TRAITS_WORDS = 3, 64  # enough to reach vec_dot_type, and to hold any struct that is returned


class GgmlTypes:
    def __init__(self, library: Library) -> None:
        self._library, self._exports = library, ggml_exports(library.path)
        self._has: dict[Format, bool] = {}

    def _call(self, function: str, *arguments: int) -> int:
        return self._library.worker.call(self._library.address(function), *arguments)

    def _name(self, type_id: int) -> str:
        name = self._call("ggml_type_name", type_id)
        return self._library.worker.read_text(name).upper() if name else ""

    def has(self, fmt: Format) -> bool:
        """Whether the build has the type, with the pin's id, name and block size."""
        if fmt not in self._has:
            # The getters read out of bounds for an id that they do not know, so ask the exports first.
            is_known = fmt in WITHOUT_DEQUANTIZER or f"dequantize_row_{fmt}".lower() in self._exports
            self._has[fmt] = (
                is_known
                and self._name(fmt.id) == fmt.name.upper()
                and self._call("ggml_blck_size", fmt.id) == fmt.block_size
                and self._call("ggml_type_size", fmt.id) == fmt.block_bytes
            )
        return self._has[fmt]

    def mismatch(self, kernel: Kernel) -> str | None:
        """Why an exported function cannot be called as the pin's function of that name is. None if it can."""
        for fmt in filter(None, (kernel.op.format, kernel.x)):
            if not self.has(fmt):
                return f"this build's {fmt} is another type than llama.cpp's"
        if not kernel.x:
            return None
        if (traits := self._traits(kernel.op.format)) is None:
            return "this build cannot be asked which activations its dot products take"
        # The struct has changed over time, but vec_dot_type has always followed vec_dot.
        if (dot := self._library.address(kernel.call.symbol)) in traits[:-1]:
            activations = traits[traits.index(dot) + 1] & 0xFFFFFFFF
            if activations != kernel.x.id:
                return f"this build gives it {self._name(activations)} activations, not {kernel.x}"
        return None

    def _traits(self, fmt: Format) -> tuple[int, ...] | None:
        """The first words of the struct that names the type's dot product."""
        library = self._library
        if library.address("ggml_get_type_traits_cpu"):
            content = library.worker.read(self._call("ggml_get_type_traits_cpu", fmt.id), 8 * CPU_TRAITS_WORDS)
        elif library.address("ggml_internal_get_type_traits") and library.build.runtime.arch == "x86_64":
            # It returns the struct by value, and x86-64 passes the place for that as a first argument.
            place = library.worker.put("struct", bytes(8 * OLD_TRAITS_WORDS))
            self._call("ggml_internal_get_type_traits", place, fmt.id)
            content = library.worker.read(place, 8 * OLD_TRAITS_WORDS)
        else:
            return None
        return struct.unpack(f"{len(content) // 8}Q", content)
