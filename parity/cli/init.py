"""`parity init`"""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from parity.cli import shared
from parity.errors import ParityError
from parity.init.drafter import draft_manifest
from parity.init.text import DRAFT, draft_summary, draft_text, save_draft
from parity.jobs.probe import DEFAULT_SECONDS, probed_manifest
from parity.overwrite import Output
from parity.report.outputs import Outputs
from parity.report.progress_bar import progress_bar
from parity.subjects.lineup import label_libraries


def init(
    lib: Annotated[list[str], Argument(help="A shared library, or one for each build: PATH or LABEL=PATH.")],
    output: Annotated[Path | None, Option("-o", "--output", help="Write it here. Default: print it.")] = None,
    force: Annotated[bool, Option("--force", help="Replace an earlier draft, unless it was edited.")] = False,
    probe: Annotated[bool, Option("--probe", help="Run the functions, to find out how each is called.")] = False,
    timeout: Annotated[
        float, Option(min=1, max=86400, help="With --probe, the seconds for each function.")
    ] = DEFAULT_SECONDS,
    json_file: shared.JsonFile = None,
) -> None:
    """Draft a manifest from a library's exports, commenting out what is only a guess."""
    libraries = label_libraries(lib)
    outputs = Outputs(json_file, inputs=libraries.values(), others=[Output("-o", output, DRAFT)] if output else [])
    if output and output.is_file() and DRAFT.recognises(output) and not force:
        raise ParityError(f"{output} holds an earlier draft. Name another file, or give --force to replace it.")
    if probe:
        with progress_bar() as progress:
            draft = probed_manifest(libraries, output and output.parent, timeout, progress)
    else:
        draft = draft_manifest(libraries, output and output.parent)
    if output:
        save_draft(draft, output)
    else:
        sys.stdout.buffer.write(draft_text(draft).encode())
    print(draft_summary(draft), file=sys.stdout if output else sys.stderr)
    outputs.write("init", asdict(draft))
    if not (draft.kernels or draft.commented):
        raise ParityError("No export looks like a kernel. Build with -g and give --probe, or write the lines yourself.")
