"""`parity verify`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from parity.cli import shared
from parity.errors import ParityError
from parity.jobs.verify.checkpoint import open_checkpoint
from parity.jobs.verify.run import verify_model
from parity.report.outputs import Outputs
from parity.report.progress_bar import progress_bar
from parity.report.verify_views import render_verification, verification_json, verification_junit, verification_markdown
from parity.trace.libllama import locate


def verify(
    model: Annotated[str, Argument(help="The GGUF model: a path, or hf://ORG/REPO/FILE.gguf.")],
    checkpoint: Annotated[str, Argument(help="The model that it was converted from: a folder, or a name on the Hub.")],
    llama: Annotated[Path | None, Option(help="An install prefix or a build tree. Default: the one installed.")] = None,
    text: Annotated[list[str] | None, Option(help="Also compare the tokenizers on this text. May be repeated.")] = None,
    text_file: Annotated[list[Path] | None, Option(help="A UTF-8 file with such a text. May be repeated.")] = None,
    positions: Annotated[
        int | None, Option(min=8, help="Compare the graphs on so many tokens. Default: past any sliding window.")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the Python code that comes with the checkpoint.")
    ] = False,
    json_file: shared.JsonFile = None,
    junit: shared.JunitFile = None,
    markdown: shared.MarkdownFile = None,
    html: shared.HtmlFile = None,
) -> None:
    """Check that a GGUF file, in llama.cpp, behaves like the model that it was converted from."""
    outputs = Outputs(json_file, junit, markdown, html, inputs=[model, checkpoint, *(text_file or ())])
    texts = [*(text or ()), *map(_read_text, text_file or ())]
    folder = shared.llama_or_installed(llama, locate)
    with progress_bar() as progress:
        found = verify_model(model, open_checkpoint(checkpoint, trust_remote_code), folder, texts, positions, progress)

    def write() -> None:
        outputs.write(
            "verify",
            verification_json(found),
            junit=lambda: verification_junit(found),
            markdown=lambda: verification_markdown(found),
        )

    shared.conclude(render_verification(found), write, found.exit_status, found.unproved)


def _read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError as error:
        raise ParityError(f"{path} is not UTF-8: {error}") from None
