"""Works out, from a manifest and the libraries named, which kernels there are to check and in which builds."""

import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from parity.errors import ParityError, nearest
from parity.native.elf import read_elf
from parity.native.targets import all_rows, build_labels, isas, port_entries, ports
from parity.subjects.ggml_files import exported_functions, ggml_manifest, is_ggml
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build, foreign_build, our_build
from parity.subjects.manifest import OUR_MANIFEST, CommentedOut, Manifest, check_label, our_manifest, read_manifest

VECTOR_LENGTH = re.compile(r"-\d+$")


class MissingLibrary(ParityError):
    pass


def label_libraries(libraries: Sequence[str | Path]) -> dict[str, Path]:
    """The libraries by label. Each is given as `LABEL=PATH` or as a path, whose label is its folder's name if that is
    an ISA, and else its own name."""
    labelled: dict[str, Path] = {}
    for library in libraries:
        path = Path(library)
        is_isa = path.parent.name in all_rows() | port_entries()
        label = path.parent.name if is_isa else path.name.partition(".so")[0].removesuffix(".wasm")
        label = "library" if label.strip() in ("", "all") else label.strip().replace(",", "-")
        if "=" in str(library) and not path.exists():
            label, _, rest = str(library).partition("=")
            path = Path(rest)
        check_label(label)
        if label in labelled:
            raise ParityError(f"Two libraries would both be called {label!r}. Name them: --lib LABEL=PATH.")
        labelled[label] = path
    return labelled


def _at_each_length(libraries: Mapping[str, Path]) -> dict[str, Path]:
    """The libraries by label, where one for vectors of any length becomes a build at each length. One that is named for
    a length keeps it."""
    builds: dict[str, Path] = {}
    for label, path in libraries.items():
        elf = read_elf(path) if path.exists() else None
        names = build_labels(label, elf.arch, elf.port) if elf else build_labels(label)
        builds |= {name: libraries.get(name, path) for name in names}
    return builds


@dataclass(frozen=True)
class Lineup:
    """What there is to check: a manifest's kernels, and the libraries that are its builds."""

    manifest: Manifest
    libraries: Mapping[str, Path]  # by label; empty for our own kernels
    is_ggml: bool = False  # they are ggml's CPU libraries, with no manifest

    @property
    def labels(self) -> list[str]:
        return list(self.libraries or isas())

    @property
    def choices(self) -> list[str]:
        """The labels that --isa may name: `labels`, and our ports, which run only when they are named."""
        return self.labels + [name for name, port in ports().items() if port.sources and not self.libraries]

    def known(self, labels: Sequence[str], option: str) -> list[str]:
        """The builds that `labels` name, in the order of `choices`. A label without its vector length stands for every
        length. An unknown label is an error that names `option`."""
        meant = {"all": self.labels} | {label: [label] for label in self.choices}
        for label in self.choices:
            if (family := VECTOR_LENGTH.sub("", label)) not in self.choices:
                meant.setdefault(family, []).append(label)
        for label in labels:
            if label not in meant:
                raise ParityError(f"{option}: there is no build {label!r}. {nearest(label, self.choices)}")
        return [label for label in self.choices if any(label in meant[asked] for asked in labels)]

    def build(self, label: str) -> Build:
        if not self.libraries:
            return our_build(label)
        path = self.libraries[label]
        if not path.exists():
            raise MissingLibrary(
                f"The library of the build {label!r}, {path}, does not exist. "
                "Correct the path, build it, or name the other builds with --isa."
            )
        return foreign_build(label, path)

    def lacks_every_kernel(self, label: str) -> bool:
        """Whether a build's library exports no kernel of the manifest, as when its path names another library."""
        if not self.libraries:
            return False
        return exported_functions(self.libraries[label]).isdisjoint(kernel.call.symbol for kernel in self.kernels)

    def builds(self, labels: Sequence[str] = ()) -> list[Build]:
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return list(threads.map(self.build, self.known(labels, "--isa") or self.labels))

    @cached_property
    def kernels(self) -> list[Kernel]:
        """The manifest's kernels, with globs expanded. A name that no build exports is an error in the manifest."""
        if not self.libraries:
            return list(self.manifest.kernels)
        present = [path for path in self.libraries.values() if path.exists()] or list(self.libraries.values())
        exports = sorted({name for path in present for name in exported_functions(path)})
        kernels = {kernel.name: kernel for kernel in self.manifest.kernels if kernel.call.symbol in exports}
        missing = []
        if self.manifest.name and self.manifest.name not in exports:
            missing.append(self.manifest.name)
        for kernel in self.manifest.kernels:
            names = [name for name in exports if fnmatchcase(name, kernel.call.symbol)]
            required = kernel.symbols[1:] if names else kernel.symbols  # the first may be a glob, which has matched
            missing += [name for name in required if name not in exports]
            if kernel.call.symbol in exports:
                continue
            for name in names:
                title = name if kernel.name == kernel.call.symbol else f"{kernel.name}-{name}"
                kernels.setdefault(title, replace(kernel, name=title, call=replace(kernel.call, symbol=name)))
        if self.manifest.path == OUR_MANIFEST:  # a library may have any part of our API
            if not kernels:
                raise ParityError(f"{present[0]} needs a manifest, given with --kernels. `parity init` drafts one.")
        elif missing:
            lines = [f"  {name}. {nearest(name, exports)}"[:300] for name in dict.fromkeys(missing)]
            lines += (f"{path} does not exist." for path in self.libraries.values() if not path.exists())
            raise ParityError("\n".join([f"{self.manifest.path} names functions that no build exports:", *lines]))
        return list(kernels.values())

    @property
    def commented_out(self) -> tuple[CommentedOut, ...]:
        """The functions whose line is a comment, unless another line or a glob has them."""
        active = {kernel.call.symbol for kernel in self.kernels}
        return tuple(line for line in self.manifest.commented_out if line.symbol not in active)


def find_lineup(manifest: Path | None = None, libraries: Sequence[str | Path] = ()) -> Lineup:
    """The kernels and builds that --kernels and --lib name. With neither, they are our own."""
    labelled = label_libraries(libraries)
    first = next(iter(labelled.values()), None)
    if not manifest and first and is_ggml(first):
        return Lineup(ggml_manifest(first), _at_each_length(labelled), is_ggml=True)
    is_ours = not manifest or manifest.resolve() == OUR_MANIFEST
    parsed = read_manifest(manifest) if manifest and not is_ours else our_manifest()
    if not (is_ours or labelled or parsed.builds):
        raise ParityError(f"{manifest} names no library. Add a [builds] table, or give --lib.")
    return Lineup(parsed, _at_each_length(labelled or parsed.builds))
