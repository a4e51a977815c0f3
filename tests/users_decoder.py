import subprocess
from pathlib import Path

from parity.native.compile import host_compiler


def users_manifest(folder, text, *flags):
    """Builds users_decoder.c as the build `mine`, and describes it with `text`."""
    source = Path(__file__).with_suffix(".c")
    command = [*host_compiler(), "-O1", "-ffp-contract=off", "-shared", "-fPIC", *flags, source, "-lm"]
    subprocess.run([*command, "-o", folder / "libmine.so"], check=True)
    (folder / "mine.toml").write_text(f'{text}\n[builds]\nmine = "libmine.so"\n')
    return folder / "mine.toml"
