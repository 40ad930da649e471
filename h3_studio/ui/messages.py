"""Rewords the engine's messages, which name request fields, in the words of the page's labels."""

import re
from collections.abc import Iterable

from h3_engine.output.report import TEST_MODEL_NOTICES
from h3_studio.ui.controls import LABELS

_REPLACEMENTS = {
    **{name: label.partition(" (")[0] for name, label in LABELS.items() if "_" in name},
    "first_frame": "the image to animate",
    "last_frame": "the last frame",
    "upscale": "Upscale",
    "new_sound": "New sound",
    "leave out canvas": "choose Auto as the aspect ratio",
    "The latents are": "The video is",
    "canvas": "size",
    "duration": "length",
    "the source": "the video",
    "The source": "The video",
    "extend takes": "Extend takes",
    "source takes": "this task takes",
    "'s scale": "'s strength",
    "'s audio scale": "'s audio strength",
    "give a scale": "give a strength",
    "--music": "Music",
    "use h3 stream or the Live tab": "use the Live tab",
}
# A phrase matches as a whole word, except that a possessive follows a word.
_PHRASE_PATTERN = re.compile(
    "|".join(
        ("" if phrase.startswith("'") else r"(?<![\w/-])") + re.escape(phrase) + r"(?![\w/-]|\.\w)"
        for phrase in sorted(_REPLACEMENTS, key=len, reverse=True)
    )
)


def reword_message(message: str, file_names: Iterable[str] = ()) -> str:
    """Return `message` in the page's words. Quoted values and `file_names` stay as they are."""
    verbatim_patterns = [r"(?<!\w)'[^']*'", r"^\S+\.\w+", *map(re.escape, sorted(file_names, key=len, reverse=True))]
    parts = re.split(f"({'|'.join(verbatim_patterns)})", message)
    parts[::2] = [_PHRASE_PATTERN.sub(lambda match: _REPLACEMENTS[match[0]], part) for part in parts[::2]]
    parts[0] = parts[0][:1].upper() + parts[0][1:]
    return "".join(parts)


def reword_warnings(warnings: Iterable[str], file_names: Iterable[str] = ()) -> list[str]:
    """Omit the test model's notice, which the page's header shows."""
    return [reword_message(text, file_names) for text in warnings if text not in TEST_MODEL_NOTICES.values()]
