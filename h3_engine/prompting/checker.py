"""Finds where a prompt deviates from H3's format or from the request. The model accepts any text, so none is fatal."""

import re
from collections.abc import Iterator
from itertools import islice

from h3_engine.prompting import template
from h3_engine.prompting.dialogue import find_untagged_speech
from h3_engine.prompting.template import Scene

MAX_NOTES = 10
_DIALOGUE = re.compile(r"<d>((?:(?!</?d>).)*)</d>", re.S)


def check(prompt: str, scene: Scene) -> tuple[str, ...]:
    """Return up to `MAX_NOTES` notes, each naming a problem and its fix."""
    preamble, sections = template.split_sections(prompt)
    descriptions = [text for name, text in sections if name in (template.DESCRIPTION, template.REFERENCE_DESCRIPTION)]
    description = " ".join(descriptions) or preamble
    notes = [
        *_check_labels(prompt, dict(sections).get(template.SUBJECTS, ""), scene),
        *_check_shots(description, scene),
        *_check_dialogue(prompt),
        *_check_quoted_speech(prompt if sections else ""),  # free text gets one note, since rewriting fixes this too
        *_check_structure(
            preamble,
            [name for name, _ in sections],
            scene.get_keyframe_sentence(template.get_last_shot(description)),
            scene,
        ),
    ]
    return tuple(islice(dict.fromkeys(notes), MAX_NOTES))


def _check_structure(preamble: str, names: list[str], sentence: str | None, scene: Scene) -> Iterator[str]:
    if not names:
        yield "The prompt is loose text, which H3 may read aloud; rewrite it in H3's form."
        return
    if tuple(names) != scene.sections:
        yield f"These inputs call for the sections {', '.join(scene.sections)}, once each and in that order."
    if sentence and preamble != sentence:
        yield f"With these keyframes and this duration the prompt should open with: {sentence}"
    elif not sentence and template.KEYFRAME_SENTENCE.match(preamble):
        yield "The opening sentence is for a first or last frame alone; remove it."


def _check_labels(prompt: str, definitions: str, scene: Scene) -> Iterator[str]:
    used_labels = dict.fromkeys(match[0] for match in template.LABEL.finditer(prompt))
    defined_labels = {match[0] for match in template.LABEL.finditer(definitions)}
    hint = f"the inputs are {', '.join(scene.labels)}" if scene.labels else "add a reference, or remove the label"
    for label in used_labels:
        if label.startswith("<Subject"):
            if label not in defined_labels:
                yield f"{label} is not defined; say under {template.SUBJECTS} what it is."
        elif label not in scene.labels:
            yield f"{label} matches no input; {hint}."
    for label in scene.references:
        if label not in used_labels:
            yield f"The prompt never mentions {label}; say what to take from it."
    for match in re.finditer(r"[<\[@](picture|image|video|audio)[ _]?(\d{1,2})\b[>\]]?", prompt, re.I):
        label = f"<{match[1].capitalize().replace('Image', 'Picture')} {match[2]}>"
        if match[0] != label:
            yield f"{match[0]} is not a label; write {label}."


def _check_shots(description: str, scene: Scene) -> Iterator[str]:
    previous_number, previous_time = 0, 0.0
    for number, time in template.parse_shots(description):
        if number != previous_number + 1:
            yield f"[Shot {number}] stands where [Shot {previous_number + 1}] should; number the shots in order from 1."
        if number == 1:
            if time is not None:
                yield "[Shot 1] has a time; only later shots take one."
        elif time is None:
            yield f"[Shot {number}] has no time in the form that H3 knows; write [Shot {number}] At 00:02.500, ..."
        elif time >= scene.seconds:
            yield f"[Shot {number}] starts at {time:g} s, but the clip lasts {scene.seconds:.2f} s; cut earlier."
        elif time <= previous_time:
            yield f"[Shot {number}] starts at {time:g} s, no later than the shot before it; make the times rise."
        previous_number, previous_time = number, time or previous_time


def _check_dialogue(prompt: str) -> Iterator[str]:
    lines, outside = _DIALOGUE.findall(prompt), _DIALOGUE.sub("", prompt)
    if re.search("</?d>", outside):
        yield "The dialogue tags do not pair up; put each line between <d> and </d>."
    for line in lines:
        if not re.match(r"\s*\[[A-Za-z -]+\]", line):
            yield f"The line {line[:30]!r} names no language; start it like <d>[English] ..."
        if template.SPEAKER.search(line):
            yield "A speaker's id is inside <d>, where it would be spoken; put it before the tag."
    if lines and not template.SPEAKER.search(prompt) and "<Audio" not in prompt:
        yield "Nobody is named as the speaker; put (S1) after whoever speaks first."


def _check_quoted_speech(prompt: str) -> Iterator[str]:
    for words in find_untagged_speech(_DIALOGUE.sub("", prompt)):
        yield f"The speech {words[:30]!r} is in quotes, which mean visible text; write <d>[English] ...</d>."
