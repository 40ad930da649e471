"""Checks that the manual agrees with the schema, and that its links and names resolve."""

import pkgutil
import re
from dataclasses import fields

import pytest

from h3_engine.settings import Settings
from scripts.update_docs import DOCS_DIRECTORY, render_page
from tests.support.cache import REPO_ROOT

PAGES = [REPO_ROOT / "README.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO_ROOT)))


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_links(page):
    """Return the target path and the anchor of each relative link."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


@each_page
def test_generated_sections_are_current(page):
    text = page.read_text(encoding="utf-8")
    assert text == render_page(text), "Run `make docs`."


def test_render_page_replaces_a_stale_table():
    text = render_page("<!-- generated: StreamRequest -->\nstale\n<!-- end generated -->")
    assert "stale" not in text
    assert "| `sampler` | `--sampler renoise\\|euler` | `sampler` | renoise" in text


@each_page
def test_links_resolve(page):
    for target, anchor in list_links(page):
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target)


def test_readme_links_every_page():
    readme, *other_pages = PAGES
    assert set(other_pages) <= {target for target, _ in list_links(readme)}


@each_page
def test_source_paths_exist(page):
    paths = re.findall(r"`((?:h3_\w+|benchmarks|tests)(?:/[\w./]*|\.py))`", read_prose(page))
    assert [path for path in paths if not (REPO_ROOT / path).exists()] == []


@each_page
def test_dotted_names_resolve(page):
    for name in re.findall(r"\b(?:h3_[a-z]+|benchmarks)(?:\.(?!py\b)\w+)+", page.read_text(encoding="utf-8")):
        assert pkgutil.resolve_name(name) is not None


def test_every_setting_is_documented():
    text = (DOCS_DIRECTORY / "reference" / "settings.md").read_text(encoding="utf-8")
    variables = [field.metadata.get("variable", "") for field in fields(Settings)]
    assert [name for name in variables if name.startswith("H3_") and f"`{name}`" not in text] == []
