"""Writes docs/reference. Its tables come from the code, and the text around them from `templates`."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from parity.docs_maker.commands import commands
from parity.docs_maker.json_keys import JsonKeys
from parity.docs_maker.ops import SectionRows, node_table
from parity.jobs.atlas import atlas_of
from parity.ops.base.causes import CAUSES
from parity.report.atlas_views import atlas_markdown

PAGES = ("commands", "ops", "causes", "json", "atlas")


def page_text(name: str) -> str:
    if name == "atlas":
        return atlas_markdown(atlas_of())
    templates = Environment(
        loader=PackageLoader(__name__), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    text = templates.get_template(f"{name}.md.j2").render(
        commands=commands, section=SectionRows(), node_table=node_table, causes=CAUSES, keys=JsonKeys()
    )
    return f"<!-- `make docs` writes this page from the code and parity/docs_maker/templates. -->\n{text}"


def page_path(root: Path, name: str) -> Path:
    return root / "docs" / "reference" / f"{name}.md"
