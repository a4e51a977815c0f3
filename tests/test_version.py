"""What the package says of its release, and of how to install it."""

import re
import subprocess
import sys

from parity.locate import KERNELS, ROOT
from parity.reference.pin import PINNED_COMMIT, short_commit
from parity.version import __version__


def test_the_version():
    printed = subprocess.check_output([sys.executable, "-m", "parity", "--version"], text=True)
    assert {__version__, short_commit(PINNED_COMMIT)} <= set(re.split(r"[\s()]+", printed))
    assert f"\nVERSION := {__version__}\n" in (KERNELS / "Makefile").read_text()


def test_nothing_says_to_install_parity_by_name():
    """That name on PyPI is another project's."""
    files = [
        *ROOT.glob("*.md"),
        *(path for name in ("docs", "parity", "examples") for path in (ROOT / name).rglob("*")),
    ]
    by_name = re.compile(r"""\bparity\[[a-z,]+\](?! @)|(pipx?|uv tool) install +["']?parity\b(?![-/\[])""")
    texts = (path for path in files if path.suffix in (".md", ".py", ".yml", ".j2", ".h"))
    assert [path for path in texts if by_name.search(path.read_text())] == []
