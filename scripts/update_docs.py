"""Rewrites the generated sections of the docs from the request schema. `make docs` runs it."""

import re
from pathlib import Path

from h3_engine.schema.options import render_markdown_table
from h3_engine.schema.request import Request, StreamRequest

DOCS_DIRECTORY = Path(__file__).resolve().parents[1] / "docs"
_GENERATED_SECTION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end generated -->)", re.DOTALL)


def _drop_column(table: str, title: str) -> str:
    rows = [re.split(r"(?<!\\)\|", line) for line in table.splitlines()]
    index = rows[0].index(f" {title} ")
    return "\n".join("|".join(row[:index] + row[index + 1 :]) for row in rows)


def render_page(text: str) -> str:
    """Return `text` with each `<!-- generated: NAME -->` section rendered from the schema."""
    tables = {
        "Request": render_markdown_table(Request),
        "StreamRequest": _drop_column(render_markdown_table(StreamRequest), "Batch key"),  # streams have no batches
    }
    return _GENERATED_SECTION.sub(lambda match: f"{match[1]}\n{tables[match[2]]}\n\n{match[3]}", text)


if __name__ == "__main__":
    for page in DOCS_DIRECTORY.rglob("*.md"):
        page.write_text(render_page(page.read_text(encoding="utf-8")), encoding="utf-8")
