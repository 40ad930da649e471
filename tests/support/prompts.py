"""Scenes and prompts for the prompting tests."""

from h3_engine.prompting import Scene

PLAIN, FIRST, LAST, BOTH = (Scene(124 / 24, (), first, last) for last in (False, True) for first in (False, True))
REFERENCES = Scene(5, ("<Picture 1>", "<Video 1>", "<Audio 1>"))


def make_prompt(text):
    """Return a prompt in H3's format with `text` as its description."""
    return f"integrated_multimodal_description: {text}\n\noverall_soundscape: Wind.\n\nnon_diegetic_music: N/A"
