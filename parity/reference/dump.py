"""The dump format: llama.cpp's outputs for named cases, in a GGUF file. See docs/reference/json.md."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from parity.arrays import Array
from parity.errors import ParityError
from parity.inputs.gguf_reader import read_gguf
from parity.inputs.gguf_writer import GgufOutput, gguf_kind
from parity.locate import FIXTURES
from parity.ops.base import Case, Reference, parse_reference
from parity.reference.llama import Fingerprint
from parity.words import listed

ARCHITECTURE = "parity-dump"
DUMP = gguf_kind("a dump", ARCHITECTURE)
FORMAT_VERSION = 1
EMBEDDED_DUMP = FIXTURES / "dumps.gguf"
LARGEST_WHOLE_OUTPUT = 1 << 14
CHUNK_BYTES, HASH_BYTES = 1 << 16, 16
CANNOT_RUN = -1


@dataclass(frozen=True)
class Stored:
    """An output's bytes or, if there are many, a hash of each chunk of them."""

    content: bytes
    size: int

    @property
    def is_whole(self) -> bool:
        return self.size <= LARGEST_WHOLE_OUTPUT

    def values(self, case: Case) -> Array:
        return np.frombuffer(self.content, case.op.out_dtype).reshape(case.out_shape)


def store(output: Array) -> Stored:
    data = np.ascontiguousarray(output).reshape(-1).view(np.uint8).data
    if len(data) <= LARGEST_WHOLE_OUTPUT:
        return Stored(bytes(data), len(data))
    chunks = (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))
    return Stored(b"".join(hashlib.sha256(chunk).digest()[:HASH_BYTES] for chunk in chunks), len(data))


def dump_key(case: Case) -> str:
    """The name under which a dump holds a case."""
    return f"{case.op}/{'fixed' if case.fixed else 'model'}/{case.name}"


@dataclass
class Dump:
    model_digest: str = ""
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)  # by build
    digests: dict[str, str] = field(default_factory=dict)  # of the inputs, by case key
    outputs: dict[str, dict[Reference, Stored]] = field(default_factory=dict)  # by case key; absent: cannot run
    failures: list[str] = field(default_factory=list)  # the cases that aborted
    path: Path = Path()
    skipped: dict[str, str] = field(default_factory=dict)  # why the host that recorded it could not run a build
    crashes: int = field(default=0, compare=False)  # the runs that aborted while this process recorded; never stored

    @property
    def left_out(self) -> list[str]:
        """A message for each build and case that could not be recorded."""
        return [*(f"{build} cannot run on this host: {why}" for build, why in self.skipped.items()), *self.failures]

    def admit(self, found: Fingerprint) -> None:
        """Adds a build. All of its outputs must come from one llama.cpp, compiler and libm."""
        known = self.fingerprints.get(found.build, found)
        # Where one was recorded after a new op brought a function into the probe, the other says nothing of it.
        known, found = replace(known, libm=found.libm | known.libm), replace(found, libm=known.libm | found.libm)
        if unlike := [key for key, value in asdict(known).items() if key != "ran" and value != getattr(found, key)]:
            raise ParityError(
                f"{self.path} has a {found.build} with another {listed(unlike, 'and')}. "
                "Leave that build out with --builds, or record all of it again without --extend."
            )
        self.fingerprints[found.build] = known
        self.skipped.pop(found.build, None)

    def outputs_for(self, case: Case) -> Mapping[Reference, Stored] | None:
        """Each reference's stored output for a case, or None if the case was not recorded."""
        if dump_key(case) not in self.digests:
            return None
        if self.digests[dump_key(case)] != case.digest:
            raise ParityError(
                f"{self.path} was recorded from other inputs for {case.op}, case {case.name}. "
                "Record it again with `parity dump`."
            )
        return self.outputs[dump_key(case)]

    def references_by_op(self) -> dict[str, set[Reference]]:
        found: dict[str, set[Reference]] = {}
        for key, outputs in self.outputs.items():
            found.setdefault(op_of(key), set()).update(outputs)
        return found


def op_of(case_key: str) -> str:
    return case_key.partition("/")[0]


def case_of(case_key: str) -> str:
    return case_key.split("/", 2)[2]


def _checksum(contents: str, *tensors: Array) -> str:
    return hashlib.sha256(contents.encode() + b"".join(tensor.tobytes() for tensor in tensors)).hexdigest()


def write_dump(dump: Dump, path: Path) -> None:
    """Writes a dump as GGUF. Each distinct output is stored once, and `index` gives its number for each case and
    reference."""
    references = sorted(
        {reference for row in dump.outputs.values() for reference in row}, key=lambda reference: reference.rank
    )
    numbers: dict[Stored, int] = {}
    rows = [
        [
            numbers.setdefault(row[reference], len(numbers)) if reference in row else CANNOT_RUN
            for reference in references
        ]
        for row in dump.outputs.values()
    ]
    tensors: dict[str, Array] = {
        "index": np.array(rows, np.int32),
        "sizes": np.array([(len(stored.content), stored.size) for stored in numbers], np.int64),
        "outputs": np.frombuffer(b"".join(stored.content for stored in numbers), np.int8),
    }
    cases = {key: dump.digests[key] for key in dump.outputs}
    contents = json.dumps(
        {
            "model": dump.model_digest,
            "fingerprints": [asdict(fingerprint) for fingerprint in dump.fingerprints.values()],
            "references": [str(reference) for reference in references],
            "failures": dump.failures,
            "skipped": dump.skipped,
            "cases": cases,
        }
    )
    with GgufOutput(path, ARCHITECTURE) as file:
        file.metadata["parity.format_version"] = FORMAT_VERSION
        file.metadata["parity.inputs"] = hashlib.sha256(json.dumps(cases).encode()).hexdigest()
        file.metadata["parity.contents"] = contents
        file.metadata["parity.checksum"] = _checksum(contents, *tensors.values())
        for name, tensor in tensors.items():
            file.add(name, tensor)


def is_dump(path: Path) -> bool:
    return bool(read_gguf(path).metadata.get("general.architecture") == ARCHITECTURE)


def parts_folder(path: Path) -> Path:
    """The folder whose dumps add cases to the dump at `path`."""
    return path.with_name(f"{path.name}.d")


def _add_part(dump: Dump, part: Dump) -> None:
    if part.model_digest != dump.model_digest:
        raise ParityError("It was recorded from another model.")
    for fingerprint in part.fingerprints.values():
        dump.admit(fingerprint)
    for key, outputs in part.outputs.items():
        known = dump.outputs.setdefault(key, {})
        if dump.digests.setdefault(key, part.digests[key]) != part.digests[key] or known | outputs != outputs | known:
            raise ParityError(f"The two disagree on {key}.")
        known |= outputs
    dump.failures = list(dict.fromkeys(dump.failures + part.failures))


def read_dump(path: Path) -> Dump:
    """A dump with its parts, if it has any."""
    dump = read_one_file(path)
    for file in sorted(parts_folder(path).glob("*.gguf")):
        part = read_one_file(file)
        try:
            _add_part(dump, part)
        except ParityError as error:
            raise ParityError(f"{file} is no part of {path}, so remove it. {error}") from None
    return dump


def read_one_file(path: Path) -> Dump:
    file = read_gguf(path)
    if file.metadata.get("general.architecture") != ARCHITECTURE:
        raise ParityError(f"{path} is not a dump. `parity dump` records one.")
    if (version := file.metadata.get("parity.format_version")) != FORMAT_VERSION:
        raise ParityError(f"{path} has dump format {version}, and this parity reads {FORMAT_VERSION}. Upgrade parity.")
    try:
        text = file.metadata["parity.contents"]
        index, sizes, blob = (file.tensors[name].data for name in ("index", "sizes", "outputs"))
        if _checksum(text, index, sizes, blob) != file.metadata["parity.checksum"]:
            raise ValueError("its checksum is wrong")
        contents, data, extents = json.loads(text), blob.tobytes(), sizes.view(np.int64)
        ends = np.cumsum(extents[:, 0]).tolist()
        stored = [
            Stored(data[end - held : end], size) for end, (held, size) in zip(ends, extents.tolist(), strict=True)
        ]
        references = [parse_reference(name) for name in contents["references"]]
        outputs = {
            key: {
                reference: stored[number]
                for reference, number in zip(references, row, strict=True)
                if number != CANNOT_RUN
            }
            for key, row in zip(contents["cases"], index.view(np.int32).tolist(), strict=True)
        }
        fingerprints = {fields["build"]: Fingerprint(**fields) for fields in contents["fingerprints"]}
        failures, skipped = contents["failures"], contents.get("skipped", {})
        return Dump(contents["model"], fingerprints, contents["cases"], outputs, failures, path, skipped)
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise ParityError(f"{path} is damaged ({error}). Restore it, or record it again with `parity dump`.") from error
