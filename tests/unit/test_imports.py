"""The import rules of the top-level modules. import-linter checks packages only; theirs are in pyproject.toml."""

import ast
import sys

import pytest

from tests.support.cache import REPO_ROOT

PACKAGES = {path.parent.name for path in REPO_ROOT.glob("*/__init__.py")}
RESTRICTED_MODULES = {path.stem for path in REPO_ROOT.glob("*.py")} | PACKAGES | {"gradio", "spaces"}


def get_imported_packages(module):
    nodes = list(ast.walk(ast.parse((REPO_ROOT / f"{module}.py").read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize(
    ("module", "allowed"),
    [
        ("app", {"h3_studio", "spaces"}),
        ("h3_core", {"h3_engine", "h3_aoti"}),
        ("h3_aoti", {"spaces_constant_binding_patch"}),
        ("spaces_constant_binding_patch", set()),
    ],
)
def test_top_level_module_imports_only_allowed_modules(module, allowed):
    assert get_imported_packages(module) & RESTRICTED_MODULES == allowed


def test_packing_imports_only_torch_and_numpy():
    assert get_imported_packages("packing") - sys.stdlib_module_names == {"torch", "numpy"}
