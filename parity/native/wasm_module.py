"""A WebAssembly module in wasmtime, for `wasm_worker.py`: its memory, and its functions called many times over."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import wasmtime

from parity.arrays import Array
from parity.native.wasm_file import with_growing_memory

PAGE_BYTES, SLOT_BYTES = 1 << 16, 8
CALLS_AT_ONCE, MOST_SLOTS = 1 << 14, 64
# A slot holds an int64 or a double. These turn it into a parameter, and a result into it.
LOADS = {"i32": "i32.load", "i64": "i64.load", "f32": "f64.load f32.demote_f64", "f64": "f64.load"}
STORES = {"i32": "i64.extend_i32_u i64.store", "i64": "i64.store", "f32": "f64.promote_f32 f64.store"}
STORES["f64"] = "f64.store"
# A call from Python costs far more than a dot product, so this makes them: one for each row of slots.
LOOP = """(module
  (import "" "rows" (memory 1))
  (import "" "function" (func $function (param {parameters}) (result {result})))
  (func (export "run") (param $end i32) (local $row i32)
    loop
      {call}
      local.get $row i32.const {row_bytes} i32.add local.tee $row
      local.get $end i32.lt_u br_if 0
    end))"""


class Unloadable(Exception):
    pass


class Module:
    """It gets WASI with no files and no network, and its output goes where the worker's does."""

    def __init__(self, path: Path) -> None:
        config, system = wasmtime.Config(), wasmtime.WasiConfig()
        config.parallel_compilation = False
        system.inherit_stdout()
        system.inherit_stderr()
        self.store = wasmtime.Store(wasmtime.Engine(config))
        self.store.set_wasi(system)
        code = wasmtime.Module(self.store.engine, with_growing_memory(path.read_bytes()))
        linker, memories = self._link(code)
        self._exports = linker.instantiate(self.store, code).exports(self.store)
        memories += [export for export in self._exports.values() if isinstance(export, wasmtime.Memory)]
        if not memories or memories[0].type(self.store).is_64:
            raise Unloadable("it must export or import a 32-bit memory, which is not shared, to hold the buffers.")
        self.memory = memories[0]
        self._rows = self.new_memory(CALLS_AT_ONCE * MOST_SLOTS * SLOT_BYTES // PAGE_BYTES)
        self._loop = cache(self._new_loop)
        if constructors := self.function("_initialize") or self.function("__wasm_call_ctors"):
            constructors(self.store)

    def new_memory(self, pages: int) -> wasmtime.Memory:
        return wasmtime.Memory(self.store, wasmtime.MemoryType(wasmtime.Limits(pages, 1 << 16)))

    def _link(self, code: wasmtime.Module) -> tuple[wasmtime.Linker, list[wasmtime.Memory]]:
        linker, memories, missing = wasmtime.Linker(self.store.engine), [], []
        linker.define_wasi()
        for imported in code.imports:
            if isinstance(imported.type, wasmtime.MemoryType):
                memories.append(self.new_memory(imported.type.limits.min))
                linker.define(self.store, imported.module, str(imported.name), memories[-1])
            elif isinstance(imported.type, wasmtime.FuncType) and imported.name == "emscripten_notify_memory_growth":
                linker.define_func(imported.module, imported.name, imported.type, lambda _: None)
            elif not imported.module.startswith("wasi_"):
                missing.append(f"{imported.module}.{imported.name}")
        if missing:
            raise Unloadable(f"it imports what only its host defines: {', '.join(missing)}. Link in the code for them.")
        return linker, memories

    def function(self, name: str) -> wasmtime.Func | None:
        return found if isinstance(found := self._exports.get(name), wasmtime.Func) else None

    def _new_loop(self, name: str) -> tuple[wasmtime.Func, list[str], str]:
        function = self.function(name)
        assert function
        declared = function.type(self.store)
        parameters, result = list(map(str, declared.params)), " ".join(map(str, declared.results))
        if not {*parameters} <= LOADS.keys() or result not in ("", *STORES) or len(parameters) >= MOST_SLOTS:
            raise Unloadable(f"{name} takes ({' '.join(parameters)}) and gives ({result}); only numbers can be passed")
        loads = (
            f"local.get $row i32.const {SLOT_BYTES * at} i32.add {LOADS[kind]}" for at, kind in enumerate(parameters)
        )
        call = " ".join([*loads, "call $function"])
        text = LOOP.format(
            parameters=" ".join(parameters),
            result=result,
            call=f"local.get $row {call} {STORES[result]}" if result else call,
            row_bytes=SLOT_BYTES * max(len(parameters), 1),
        )
        loop = wasmtime.Instance(self.store, wasmtime.Module(self.store.engine, text), [self._rows, function])
        run = loop.exports(self.store)["run"]
        assert isinstance(run, wasmtime.Func)
        return run, parameters, result

    def call(self, name: str, signature: str, arguments: Sequence[Array], count: int) -> Array:
        """Arguments and results are slots, as int64. As in registers, integers and floats each go in their own order,
        and a parameter that gets no argument is 0."""
        run, parameters, result = self._loop(name)
        integers = (argument for kind, argument in zip(signature[1:], arguments, strict=True) if kind not in "fd")
        reals = (argument for kind, argument in zip(signature[1:], arguments, strict=True) if kind in "fd")
        passed = [next(reals if kind.startswith("f") else integers, None) for kind in parameters]
        results = np.zeros(count, np.int64)
        for first in range(0, count, CALLS_AT_ONCE):
            part = slice(first, min(first + CALLS_AT_ONCE, count))
            shape = part.stop - first, max(len(parameters), 1)
            rows: Array = np.ndarray(shape, np.int64, memoryview(self._rows.get_buffer_ptr(self.store)))
            for column, values in enumerate(passed):
                rows[:, column] = 0 if values is None else values.flat[part]
            run(self.store, rows.nbytes)
            if result and result.startswith("f") == (signature[0] in "fd"):
                results[part] = rows[:, 0].astype(np.int32) if signature[0] == "i" else rows[:, 0]
        return results
