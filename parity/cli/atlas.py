"""`parity atlas`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from parity.cli import shared
from parity.jobs.atlas import atlas_of
from parity.report.atlas_views import render_atlas
from parity.report.outputs import Outputs
from parity.report.progress_bar import progress_bar
from parity.selection import Selection, any_of, comma_list


def atlas(
    llama: shared.Llama = None,
    dumps: Annotated[Path | None, Option(help="Read this dump. Default: the embedded one.")] = None,
    builds: Annotated[list[str] | None, Option(help="With --llama, only these builds, as a comma list.")] = None,
    select: shared.Select = None,
    json_file: shared.JsonFile = None,
    markdown: shared.MarkdownFile = None,
    html: shared.HtmlFile = None,
) -> None:
    """Show which builds and paths of llama.cpp agree, type by type."""
    outputs = Outputs(json_file, markdown=markdown, html=html, inputs=[dumps])
    with progress_bar() as progress:
        made = atlas_of(llama, dumps, comma_list(builds), Selection(any_of(select)), progress)
    shared.present(render_atlas(made), lambda: outputs.write_atlas(made))
