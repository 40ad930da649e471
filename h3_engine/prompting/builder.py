"""Converts free text to H3's prompt format by rules. It adds structure and no content."""

import re
from collections.abc import Sequence

from h3_engine.prompting import template
from h3_engine.prompting.dialogue import SpeakerTracker, tag_speech
from h3_engine.prompting.template import MUSIC, RETENTION, SOUNDSCAPE, SUBJECTS, SUMMARY, Scene

_AUDIO_LINE = re.compile(r"(?:^|(?<=[.!?\"”>] ))(Sound|Music):([^\n]*?)(?= (?:Sound|Music):|$)", re.M | re.I)
_TIME = r"(?:(?P<minutes>\d{1,2}):(?=\d\d))?(?P<seconds>\d{1,3}(?:\.\d{1,3})?) ?(?:seconds?|s)?"
_CUT = re.compile(rf"(?:^|(?<=[.!?\"”>] ))Cut at {_TIME}(?::(?!\d)|,| to\b) ?", re.M | re.I)
_NO_MUSIC = re.compile(r"(?:\b(?:no|without(?: any)?) (?:background )?music\b|^none\b|^N/A)\.?", re.I)

# By label kind: the definition, the retention marker with its explanation, and the task name for the summary.
_REFERENCE_ROLES = {
    "Picture": ("is the main subject of {}", "fully_preserved - its look is kept", "reference generation"),
    "Video": ("guides the motion and the camera", "weak_reference - its movement is followed", "reference generation"),
    "Audio": ("guides the voice or the sound", "reference - its character is followed", "audio reference"),
}


def build(text: str, scene: Scene, speakers: SpeakerTracker | None = None) -> str:
    """Return `text` in H3's format. Existing sections are kept, so a second call only adapts it to `scene`."""
    preamble, provided_sections = template.split_sections(template.strip_keyframe_sentence(text))
    bodies: dict[str, list[str]] = {name: [] for name in scene.sections}
    description_bodies = bodies[scene.description_section]
    for name, body in [(scene.description_section, preamble), *_drop_default_references(provided_sections)]:
        bodies.get(name, description_bodies).append(body)  # sections of the other mode join the description
    description = "\n".join(filter(None, description_bodies))
    for line in _AUDIO_LINE.finditer(description):
        bodies[SOUNDSCAPE if line[1].lower() == "sound" else MUSIC].append(line[2].strip())
    description = tag_speech(_insert_shot_markers(_AUDIO_LINE.sub("", description).strip()), speakers)

    sections = {name: " ".join(filter(None, section_bodies)) for name, section_bodies in bodies.items()}
    sections[scene.description_section] = description
    if _NO_MUSIC.fullmatch(sections[MUSIC]):
        sections[MUSIC] = "N/A"
    defaults = _get_default_audio_sections(description) | _get_default_reference_sections(scene.references)
    separator = "\n" if scene.references else " "
    paragraphs = [f"{name}:{separator}{body or defaults[name]}" for name, body in sections.items()]
    keyframe_sentence = scene.get_keyframe_sentence(template.get_last_shot(description))
    return "\n\n".join(filter(None, [keyframe_sentence, *paragraphs]))


def _insert_shot_markers(description: str) -> str:
    if not any(number == 1 for number, _ in template.parse_shots(description)):
        description = f"[Shot 1]\n{description}"  # on its own line for now, so that `_CUT` matches at the start
    number = template.get_last_shot(description)

    def format_cut(match: re.Match[str]) -> str:
        nonlocal number
        number += 1
        seconds = 60 * int(match["minutes"] or 0) + float(match["seconds"])
        return f"[Shot {number}] At {template.format_timestamp(seconds)}, the camera cuts to "

    return _CUT.sub(format_cut, description).replace("[Shot 1]\n", "[Shot 1] ", 1).strip()


def _get_default_audio_sections(description: str) -> dict[str, str]:
    has_music = re.search(r"\b(music|soundtrack)\b", _NO_MUSIC.sub("", description), re.I)
    return {
        SOUNDSCAPE: "The natural sounds of the place and of the action.",  # N/A would ask for silence
        MUSIC: "Only the music that is described above." if has_music else "N/A",
    }


def _drop_default_references(sections: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Remove the unedited reference sections of an earlier `build`, since the references may have changed."""
    labels = [match[0] for match in template.LABEL.finditer(dict(sections).get(SUBJECTS, "")) if match[1] != "Subject"]
    defaults = _get_default_reference_sections(labels)
    return [(name, body) for name, body in sections if body != defaults.get(name)]


def _get_default_reference_sections(labels: Sequence[str]) -> dict[str, str]:
    """Assign each reference its most common role, as a default for the user to edit."""
    definitions, retention, names, tasks = [], [], [], []
    for label in labels:
        definition, retention_note, task = _REFERENCE_ROLES[label[1:].split()[0]]
        names.append(name := label.replace("Picture", "Subject"))
        definitions.append(f"{name} {definition.format(label)}.")
        retention.append(f"{name}: {retention_note}.")
        tasks.append(task)
    summary = f"[{' + '.join(dict.fromkeys(tasks))}] The target video draws on {', '.join(names)}."
    return {SUBJECTS: "\n".join(definitions), SUMMARY: summary, RETENTION: "\n".join(retention)}
