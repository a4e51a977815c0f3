import pytest

from parity.errors import ParityError
from parity.trace.file import open_trace
from parity.trace.prompt import parse_prompt
from tests.cli import run_parity

TEXT = "Grüße from C:\\new\nThe same bits"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_file_gives_its_text_however_it_was_saved(tmp_path, encoding, line_end, ending):
    (file := tmp_path / "p.txt").write_text(TEXT + ending, encoding, newline=line_end)
    assert parse_prompt(None, None, file) == TEXT


def test_only_one_final_newline_is_dropped(tmp_path):
    (file := tmp_path / "p.txt").write_text(" a \n\n")
    assert parse_prompt(None, None, file) == " a \n"


@pytest.mark.parametrize("data", [b"", b"\n", TEXT.encode("cp1252"), b"GGUF\3\0\0\0", None])
def test_a_file_without_text_is_refused(tmp_path, data):
    file = tmp_path / "p.txt"
    if data is not None:
        file.write_bytes(data)
    with pytest.raises(ParityError, match="--prompt-file"):
        parse_prompt(None, None, file)


@pytest.mark.parametrize("text", [".", "no-such-file.txt", "word " * 2000])
def test_a_prompt_that_names_no_file_is_text(text):
    assert parse_prompt(text, None) == text


def test_the_command_traces_a_files_text_and_never_its_name(any_llama, fixture_trace, fixture_model, tmp_path):
    (file := tmp_path / "p.txt").write_bytes(b"\xef\xbb\xbfThe same bits on every machine\r\n")
    output = tmp_path / "trace.gguf"
    command = ["trace", fixture_model.path, "--llama", any_llama, "--steps", 0, "-o", output]
    for wrong in (["--prompt", file], ["--prompt", "text", "--prompt-file", file]):
        assert (run_parity(*command, *wrong).status, output.exists()) == (2, False)
    assert run_parity(*command, "--prompt-file", file).status == 0
    assert open_trace(output).prompt == fixture_trace.prompt
