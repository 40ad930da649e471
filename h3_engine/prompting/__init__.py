"""Prompt help: a rule-based builder, a checker, and rewriting by a chat model if one is configured."""

from h3_engine.prompting.builder import build
from h3_engine.prompting.checker import check
from h3_engine.prompting.rewriter import Rewrite, prompt_notes, rewrite
from h3_engine.prompting.template import Scene

__all__ = ["Rewrite", "Scene", "build", "check", "prompt_notes", "rewrite"]
