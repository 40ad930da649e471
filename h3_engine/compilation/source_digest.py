"""Digests of the source code that a block executes, which decide whether its compiled package is stale."""

import ast
import hashlib
import importlib.util
from collections.abc import Iterator
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path

from torch import nn

_ROOT_PACKAGE = "h3_engine"
# Blocks use these only at construction, whose result the parameters' shapes and dtypes describe.
_EXCLUDED_MODULES = frozenset({"h3_engine.errors", "h3_engine.settings"})


def compute_source_digest(block: nn.Module) -> str:
    """Hash the source of `find_source_modules(block)`. Any edit changes it, even to a comment."""
    digest = hashlib.sha256()
    for name in sorted(find_source_modules(block)):
        digest.update(f"{name}\0{read_module_source(name)}\0".encode())
    return digest.hexdigest()


def find_source_modules(block: nn.Module) -> set[str]:
    """Return the engine modules that define the block's submodules and attributes, and all that those import.

    Import statements are parsed, not executed, so lazily imported kernels count even where Triton is not installed.
    """
    objects = [value for module in block.modules() for value in (module, *vars(module).values())]
    pending = [type(value).__module__ for value in objects if _is_tracked(type(value).__module__)]
    if not _is_tracked(type(block).__module__):
        raise ValueError(f"{type(block)} is not defined in {_ROOT_PACKAGE}, so its source cannot be hashed")
    found: set[str] = set()
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += _list_imports(name)
    return found


@cache
def read_module_source(name: str) -> str:
    return Path(str(_get_spec(name).origin)).read_text(encoding="utf-8")


def _is_tracked(name: str) -> bool:
    return name.partition(".")[0] == _ROOT_PACKAGE and name not in _EXCLUDED_MODULES


def _get_spec(name: str) -> ModuleSpec:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"The source digest needs the module {name}, which has no source file", name=name)
    return spec


@cache
def _list_imports(name: str) -> list[str]:
    return list(filter(_is_tracked, _iter_imports(read_module_source(name), _get_spec(name).parent)))


def _iter_imports(source: str, package: str | None) -> Iterator[str]:
    """Yield the modules that `source` imports, also inside functions. Relative imports resolve against `package`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            if _is_tracked(parent) and _get_spec(parent).submodule_search_locations is not None:
                yield from (f"{parent}.{alias.name}" for alias in node.names)  # packages re-export nothing
            else:
                yield parent
