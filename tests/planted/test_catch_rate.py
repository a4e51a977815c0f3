import re

from parity.subjects.manifest import read_manifest
from tests.planted.catch_rate import BUGS, SOUND, measure
from tests.planted.table import HERE, MANIFEST, PLANTED


def test_every_line_says_what_it_expects():
    assert [kernel.name for kernel in read_manifest(MANIFEST).kernels if kernel.name not in PLANTED] == []
    assert len({PLANTED[name].cause for name in BUGS}) >= 30
    assert len(SOUND) >= 10


def test_the_product_knows_no_planted_kernel_by_name():
    sources = (path.read_text() for path in (HERE.parents[1] / "parity").rglob("*.py"))
    words = {word for text in sources for word in re.findall(r"\w+", text)}
    assert [name for name in PLANTED if "_" in name and name in words] == []


def test_the_catch_rate():
    """One test, so that the workers of `-n auto` do not each check the library."""
    measured = measure()
    assert (measured.missed, measured.convicted) == ([], [])
    assert {name: measured.results[name] for name in measured.misdiagnosed} == {}
    assert set(SOUND) <= measured.pass_nmse  # or the comparison would be with a test that nothing passes
    assert measured.table() in (HERE.parents[1] / "docs" / "verdicts.md").read_text()
