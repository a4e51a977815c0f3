import errno
import os

import pytest

from parity.errors import ParityError
from parity.files import whole_or_nothing


def write(path, failure=None):
    with whole_or_nothing(path) as temporary:
        temporary.write_text("new")
        if failure:
            raise failure


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def test_the_file_appears_only_at_the_end(tmp_path):
    with whole_or_nothing(tmp_path / "out") as temporary:
        temporary.write_text("new")
        assert "out" not in contents(tmp_path)
    assert contents(tmp_path) == {"out": "new"}


def test_permissions_are_those_of_an_ordinary_write(tmp_path):
    path, ordinary = tmp_path / "out", tmp_path / "ordinary"
    ordinary.touch()
    write(path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o600)
    write(path)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("failure", "seen", "message"),
    [
        (OSError(errno.ENOSPC, "No space left"), ParityError, "cannot write .*out: No space left"),
        (KeyboardInterrupt("stop"), KeyboardInterrupt, "stop"),
    ],
)
def test_a_failure_keeps_the_old_file(tmp_path, failure, seen, message):
    (tmp_path / "out").write_text("old")
    with pytest.raises(seen, match=message):
        write(tmp_path / "out", failure)
    assert contents(tmp_path) == {"out": "old"}


@pytest.mark.parametrize(("name", "message"), [("no/out", "No such file"), (".", "it is a folder")])
def test_impossible_targets(tmp_path, name, message):
    with pytest.raises(ParityError, match=message):
        write(tmp_path / name)
    assert contents(tmp_path) == {}


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link")
    assert contents(tmp_path) == {"link": "new", "real": "new"}


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(pipe)
        assert reader.read() == "new"
    assert pipe.is_fifo()
