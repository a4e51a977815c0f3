"""`python -m parity.docs_maker [PAGE...]` rewrites docs/reference in the current checkout."""

import sys
from pathlib import Path

from parity.docs_maker import PAGES, page_path, page_text

if unknown := set(sys.argv[1:]) - set(PAGES):
    sys.exit(f"There is no page {', '.join(sorted(unknown))}. The pages are {', '.join(PAGES)}.")
for name in sys.argv[1:] or PAGES:
    path = page_path(Path(), name)
    if not path.parent.is_dir():
        sys.exit("Run this in the root of parity's repository.")
    path.write_text(page_text(name), encoding="utf-8")
