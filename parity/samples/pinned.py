"""What the pinned llama.cpp does with each op's nodes. `make layouts` records it, in a file for each op."""

import json
from dataclasses import asdict, dataclass, field, replace
from functools import cache

from parity.files import whole_or_nothing
from parity.locate import FIXTURES
from parity.samples.trials import REAL_SIZES, Trial

FOLDER = FIXTURES / "nodes"


@dataclass(frozen=True)
class Pinned:
    # The layouts that the pin accepts but does not compute correctly, so that no backend is held to them. By
    # `layout_key`, it "asserts", is "crashed" or is "wrong".
    unsupported: dict[str, str] = field(default_factory=dict)
    # By CPU variant, the digests of its results, with a space between them. Each was judged right when it was recorded.
    digests: dict[str, str] = field(default_factory=dict)

    def digests_of(self, build: str) -> set[str]:
        return set(self.digests[build].split())

    @property
    def all_digests(self) -> set[str]:
        return {digest for build in self.digests for digest in self.digests_of(build)}


@cache
def pinned(op: str) -> Pinned:
    path = FOLDER / f"{op}.json"
    return Pinned(**json.loads(path.read_text())) if path.exists() else Pinned()


def save_pinned(op: str, record: Pinned) -> None:
    with whole_or_nothing(FOLDER / f"{op}.json") as temporary:
        temporary.write_text(json.dumps(asdict(record), indent=1, sort_keys=True) + "\n")


def layout_key(trial: Trial) -> str:
    """It is the same at each shape of a sample. A device's own buffer types stand where the CPU has `repack`."""
    layout = replace(trial.layout, buffer="repack") if trial.layout.buffer else trial.layout
    inputs = trial.inputs
    return f"{'real size' if inputs.shape is REAL_SIZES else 'sample'} {inputs.number} ({inputs.types}): {layout}"
