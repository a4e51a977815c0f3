from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

from parity.jobs.verify.checkpoint import open_checkpoint
from parity.jobs.verify.run import verify_model

# bench/verify_planted.py runs all the architectures and all the faults.
TESTED = ("llama", "llama-bfloat16", "llama3-long", "mistral-window", "mixtral", "gemma2", "gpt2", "mamba")


@dataclass(frozen=True)
class Conversions:
    folder: Path
    llama: Path

    def checkpoint(self, name):
        return self.folder / name

    def model(self, name):
        return self.folder / f"{name}.gguf"

    def verify(self, name, model=None, checkpoint=None, **options):
        original = open_checkpoint(str(checkpoint or self.checkpoint(name)))
        return verify_model(model or self.model(name), original, self.llama, **options)


@pytest.fixture(scope="session")
def conversions(pinned_llama, tmp_path_factory):
    if not all(map(find_spec, ("torch", "transformers", "accelerate"))):
        pytest.skip("needs the transformers extra")
    from tests.verify.checkpoints import write_conversions

    folder = tmp_path_factory.mktemp("conversions")
    write_conversions(folder, TESTED)
    return Conversions(folder, pinned_llama)
