"""Rewrites a prompt with the chat model of H3_REWRITE_MODEL. It sends only text, never a file."""

import huggingface_hub

from h3_engine.errors import H3Error
from h3_engine.prompting import template
from h3_engine.prompting.template import Scene
from h3_engine.schema.validators import validate_prompt
from h3_engine.settings import Settings

TIMEOUT_SECONDS = 60
MAX_TOKENS = 4096

_INSTRUCTIONS = """\
You turn an idea into a prompt for MiniMax-H3, which makes a {seconds:.2f}-second video with sound. Reply with the \
prompt alone, as plain text. Keep all that the idea asks for, and add concrete things to see and hear that suit it. \
Write English, but leave speech, lyrics and visible text exactly as given. Say what is there, never what to avoid.

Write these sections in this order, each as its name, a colon and its text, with a blank line between them: {sections}.

{description} gives the visual style, then the events in order. It opens the first shot with [Shot 1], which has no \
time. A later shot opens like "[Shot 2] At 00:02.500, the camera cuts to", and such times rise and stay within the \
video. Cut only where the idea needs it. Camera moves are ordinary sentences. Whoever speaks or sings gets a lasting \
id, (S1), (S2), and a few words on the voice. A line is written <d>[English] The exact words.</d> with its own \
language's name, and is short enough to be said in time. Double quotes are only for text that is seen.
overall_soundscape has one to four sentences on ambience and the sounds of actions, without speech or music.
non_diegetic_music has one to three sentences on the score's instruments and tempo, or N/A if there is no score."""

_REFERENCE_INSTRUCTIONS = """\
The references are {labels}. Mention each, and no other. You cannot see or hear them, so invent nothing about them.
subject_definitions has a line for each thing taken from them, such as "<Subject 1> is the dog in <Picture 1>."
summary is a short paragraph. It opens with whichever of these apply, in square brackets and joined by +: reference \
generation, keyframe completion, video editing, video continuation, audio reuse, audio reference.
retention_analysis has a line for each definition, as "<Subject 1>: MARKER - what is kept". For what is seen, MARKER \
is fully_preserved, partially_preserved, attribute_transfer or weak_reference. For audio it is fully_copy, \
partially_copy, reference or weak_reference.
detailed_description has 350 to 500 words, and states the style before [Shot 1]."""


def request_rewrite(text: str, scene: Scene, settings: Settings) -> str:
    """Return the rewritten prompt. On failure, raise an H3Error whose message is a short reason."""
    client = huggingface_hub.InferenceClient(
        base_url=settings.rewrite_url or None,
        # Without `api_key` the client sends HF_TOKEN, which must not reach a server other than Hugging Face.
        api_key=settings.rewrite_token or ("none" if settings.rewrite_url else None),
        timeout=TIMEOUT_SECONDS,
    )
    messages = [{"role": "system", "content": _build_system_prompt(scene)}, {"role": "user", "content": text}]
    try:
        with client:
            choice = client.chat_completion(messages, model=settings.rewrite_model, max_tokens=MAX_TOKENS).choices[0]
        content, finish_reason = choice.message.content or "", choice.finish_reason
    except Exception as error:  # its message may contain the server's URL or key
        status = getattr(getattr(error, "response", None), "status_code", None)
        raise H3Error(f"HTTP {status}" if status else type(error).__name__) from None
    if finish_reason == "length":
        raise H3Error("its answer was cut off")
    # Drop the text before the first section, such as reasoning or "Here is your prompt".
    _, sections = template.split_sections(content.rpartition("</think>")[2].strip().removesuffix("```"))
    if not dict(sections).get(scene.description_section):
        raise H3Error("its answer was not a prompt")
    return validate_prompt("\n\n".join(f"{name}: {body}" for name, body in sections))


def _build_system_prompt(scene: Scene) -> str:
    paragraphs = [
        _INSTRUCTIONS.format(
            seconds=scene.seconds, sections=", ".join(scene.sections), description=scene.description_section
        )
    ]
    if scene.references:
        paragraphs.append(_REFERENCE_INSTRUCTIONS.format(labels=", ".join(scene.references)))
    for label, end in zip(scene.labels, ["first"] * scene.first_frame + ["last"] * scene.last_frame, strict=False):
        paragraphs.append(
            f"{label} is the video's {end} frame. You cannot see it: describe the motion, and not the look."
        )
    return "\n\n".join(paragraphs)
