"""`parity audit`"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from parity.cli import shared
from parity.errors import ParityError
from parity.jobs.audit.run import audit_arrays, audit_run
from parity.report.audit_views import audit_json, render_audit
from parity.report.outputs import Outputs
from parity.report.progress_bar import progress_bar
from parity.trace.libllama import locate
from parity.trace.prompt import parse_prompt
from parity.trace.user_arrays import holds_arrays


def audit(
    path: Annotated[
        Path,
        Argument(
            metavar="ARRAYS|TRACE",
            help="Your engine's tensors: an .npz, .safetensors or .pt file, or a folder. Or a trace.",
        ),
    ],
    arrays: Annotated[
        Path | None, Argument(help="If the first path is a trace: the tensors of an engine that ran its tokens.")
    ] = None,
    model: Annotated[str | None, Option(help="The GGUF model. For a trace, the default is the fixture.")] = None,
    llama: Annotated[Path | None, Option(help="An install prefix or a build tree. Default: the one installed.")] = None,
    prompt: Annotated[str | None, Option(help="The text that your engine was given.")] = None,
    prompt_file: Annotated[Path | None, Option(help="A file with that text.")] = None,
    tokens: Annotated[str | None, Option(help="The token ids that your engine ran, like 1,504,338.")] = None,
    arithmetic: Annotated[
        str | None, Option(help="What your engine computes in: float32, float16, bfloat16, or int8 activations.")
    ] = None,
    sequence: shared.BatchSequence = None,
    every: Annotated[bool, Option("--all", "--verbose", "-v", help="List every wrong tensor.")] = False,
    json_file: shared.JsonFile = None,
    html: shared.HtmlFile = None,
) -> None:
    """Find the first wrong token, weight or op in your engine's arrays, or in a trace."""
    outputs = Outputs(json_file, html=html, inputs=[path, arrays, model, prompt_file])
    has_prompt = any(given is not None for given in (prompt, tokens, prompt_file))
    if holds_arrays(path) and not arrays:
        if not model:
            raise ParityError("name the GGUF file that your engine ran with --model")
        text_or_ids = parse_prompt(prompt, tokens, prompt_file) if has_prompt else None
        run = partial(audit_arrays, path, model, shared.llama_or_installed(llama, locate), text_or_ids)
    elif has_prompt or llama:
        raise ParityError("a trace has its own graph and tokens; leave out either it, or --llama and the prompt")
    else:
        run = partial(audit_run, path, arrays, model)
    with progress_bar() as progress:
        found = run(progress, arithmetic=arithmetic, sequence=sequence)
    view = render_audit(found, every)
    shared.conclude(view, lambda: outputs.write("audit", audit_json(found)), found.exit_status, found.unproved)
