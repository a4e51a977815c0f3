"""`python -m parity.reference.ggml_backend`: builds our ggml backend for a llama.cpp, and says how to load it."""

import os
import sys
import tarfile
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from filelock import FileLock

from parity.errors import ParityError
from parity.locate import ROOT, cache_dir
from parity.native.compile import build_dir, run_tool
from parity.reference.pin import PACKAGE, PINNED_VERSION

SOURCE_IN_PACKAGE = "*/vendor/llama.cpp"
SOURCE_SUFFIXES = (".h", ".hpp", ".cpp")


def pinned_source(part: str = "source", suffixes: tuple[str, ...] = SOURCE_SUFFIXES) -> Path:
    """The pin's files with these suffixes, from pip and then cached as `part`. No installation has them."""
    folder = cache_dir() / f"llama.cpp-{PINNED_VERSION}-{part}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            with TemporaryDirectory(dir=folder.parent) as staging:
                fetch_source(Path(staging), suffixes).rename(folder)
    return folder


def fetch_source(staging: Path, suffixes: tuple[str, ...]) -> Path:
    """Unpacks the files of the pin whose names end in one of `suffixes` under `staging`, and gives the tree's root."""
    command = [sys.executable, "-m", "pip", "download", "--no-deps", f"--no-binary={PACKAGE}", f"--dest={staging}"]
    run_tool([*command, f"{PACKAGE}=={PINNED_VERSION}"], "our backend without llama.cpp's headers, which pip fetches")
    with tarfile.open(next(staging.glob("*.tar.gz"))) as package:
        wanted = (member for member in package if member.name.endswith(suffixes))
        package.extractall(staging, wanted, filter="data")
    return next(staging.glob(SOURCE_IN_PACKAGE))


def build_backend(source: Path | None = None, folder: Path | None = None, settings: Mapping[str, str] = {}) -> Path:
    """Builds our ggml backend against the source tree of a llama.cpp, or else of the pin, and returns its path.
    `settings` are for Make."""
    folder = folder or build_dir()
    variables = {**settings, "LLAMA_SOURCE": (source or pinned_source()).absolute(), "BUILD": folder}
    command = ["make", "-s", f"-j{os.cpu_count()}", "-C", str(ROOT / "ggml_backend")]
    command += [f"{name}={str(value).replace('$', '$$')}" for name, value in variables.items()]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "ggml.lock"):
        run_tool(command, "our ggml backend")
    return folder / "ggml" / "libggml-parity.so"


def main(
    source: Annotated[Path | None, typer.Option(help="llama.cpp's source. Default: the pin.")] = None,
) -> None:
    """Build our ggml backend, and print the file to name in GGML_BACKEND_PATH."""
    try:
        print(build_backend(source))
    except (ParityError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None


if __name__ == "__main__":
    typer.run(main)
