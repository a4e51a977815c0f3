import gc
import os
import pickle
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
os.environ["PARITY_EFFORT"] = "quick"  # the tests of generated cases name their own
os.environ["PARITY_RAISE"] = "1"  # an error in a diagnosis fails the test, in the commands that it starts too
# Every core already has a test to run. OpenBLAS reads this as NumPy is imported, so this file imports no part of
# parity at its top.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Thousands of items live to the end, and the garbage collector would walk them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_report_to_serializable(config):
    """xdist encodes each field of each report in Python, which costs as much as a small test. Bytes pass as one."""
    data = yield
    return {"pickled": pickle.dumps(data)} if data and hasattr(config, "workerinput") else data


@pytest.hookimpl(tryfirst=True)
def pytest_report_from_serializable(config, data):
    if "pickled" not in data:
        return None
    return config.hook.pytest_report_from_serializable(config=config, data=pickle.loads(data.pop("pickled")) | data)


@pytest.fixture
def cannot_run(monkeypatch):
    """Makes this process a machine that cannot run a user's build of the given label."""
    from parity.subjects import library, lineup

    def foreign_build(unrunnable, label, path):
        if label == unrunnable:
            return library.Build(label, why_skipped="this CPU lacks it")
        return library.foreign_build(label, path)

    return lambda label: monkeypatch.setattr(lineup, "foreign_build", partial(foreign_build, label))


def llama_named_by(variable, what):
    if not os.environ.get(variable):
        pytest.skip(f"needs a live llama.cpp: set {variable} to {what}")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def pinned_llama():
    return llama_named_by("PARITY_PINNED_LLAMA", "the folder that `make reference` prints")


@pytest.fixture(scope="session")
def pinned_build(pinned_llama):
    """Gives one of the pin's builds by name, or skips: the quick reference has only x64 and this CPU's variant."""
    from parity.reference.llama import find_llama

    builds = find_llama(pinned_llama).builds

    def build_named(name):
        if name not in builds:
            pytest.skip(f"needs the whole of `make reference`: {pinned_llama} has no {name}")
        return builds[name]

    return build_named


@pytest.fixture(scope="session")
def conda_llama():
    return llama_named_by("PARITY_CONDA_LLAMA", "a prefix with conda-forge's llama.cpp b9222")
