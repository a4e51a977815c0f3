"""Loads one build of ggml in a worker, and starts its device, through the current API or the older one."""

from functools import cached_property
from pathlib import Path

from parity.errors import ParityError
from parity.formats import Format
from parity.native.process import Worker
from parity.subjects.ggml_files import ggml_runtime, init_calls, labelled_runtime
from parity.subjects.ggml_release import GgmlRelease
from parity.subjects.ggml_types import GgmlTypes
from parity.subjects.library import Build, Library

TIMEOUT_SECONDS = 600  # a grid quantizer takes minutes to set itself up under QEMU


class GgmlDevice(Library):
    """One build of ggml in a worker, with its device started. Raises Unavailable if the host cannot run the build."""

    def __init__(self, name: str, cpu_library: Path) -> None:
        runtime = labelled_runtime(name, cpu_library) or ggml_runtime(cpu_library)
        super().__init__(Build(name, cpu_library, runtime, runtime.ran), init_calls(cpu_library), TIMEOUT_SECONDS)
        self._types, self.release = GgmlTypes(self), GgmlRelease(self)

    @cached_property
    def is_cpu(self) -> bool:
        """Whether this is the CPU backend that the references come from, with their paths and methods. Ours is of the
        same device type, and one with the older API has other kernels, so both are checked as any other device."""
        if not self.release.has_device_api:
            return False
        return self.worker.read_text(self.api("ggml_backend_dev_name", self._device)) == "CPU"

    def most_memory(self) -> None:
        """No limit: a graph's buffers are ggml's own."""

    def _load(self, worker: Worker) -> None:
        super()._load(worker)
        self._threads = 0
        self.extra_buffers: dict[str, int] = {}
        if self.release.has_device_api:
            self._device = self._find_device()
            self.backend = self._started(self.api("ggml_backend_dev_init", self._device, 0))
            self.thread_setter = self._extension("ggml_backend_set_n_threads")  # 0 for a device that has no threads
            self.extra_buffers = self._list_extra_buffers()
        else:
            self.backend = self._started(self._start_without_device())
            has_threads = self.api("ggml_backend_is_cpu", self.backend) & 0xFF
            self.thread_setter = self.address("ggml_backend_cpu_set_n_threads") if has_threads else 0
        self.own_buffer = self.api("ggml_backend_get_default_buffer_type", self.backend)
        self.set_threads(1)

    def _started(self, backend: int) -> int:
        if not backend:
            raise ParityError(f"ggml cannot start the device {self.build.label}.")
        return backend

    def _start_without_device(self) -> int:
        return self.api("ggml_backend_cpu_init")

    def _find_device(self) -> int:
        return self.api("ggml_backend_reg_dev_get", self.api("ggml_backend_cpu_reg"), 0)

    def _extension(self, name: str) -> int:
        registry = self.api("ggml_backend_dev_backend_reg", self._device)
        return self.api("ggml_backend_reg_get_proc_address", registry, self.worker.put_text(name))

    def set_threads(self, threads: int) -> None:
        if self.thread_setter and threads != self._threads:
            self.worker.call(self.thread_setter, self.backend, threads)
            self._threads = threads

    def api(self, name: str, *arguments: int | float, returns: str = "q") -> int:
        return self.worker.call(self.needed(name), *arguments, returns=returns)

    def needed(self, name: str) -> int:
        """The address of a function that every supported release has."""
        if not (address := self.address(name)):
            raise ParityError(f"{self.path} has no {name}. Use a llama.cpp of September 2025 or later.")
        return address

    def _list_extra_buffers(self) -> dict[str, int]:
        """By path, the buffer types that rearrange weights: repack, and AMX or KleidiAI where they are built in."""
        worker, lister, found = self.worker, self._extension("ggml_backend_dev_get_extra_bufts"), {}
        entry = lister and worker.call(lister, self._device)
        while entry and (buffer_type := int.from_bytes(worker.read(entry, 8), "little")):
            title = worker.read_text(self.api("ggml_backend_buft_name", buffer_type))
            found[title.lower().removeprefix("cpu_")] = buffer_type
            entry += 8
        return found

    def has_type(self, fmt: Format) -> bool:
        return self._types.has(fmt)
