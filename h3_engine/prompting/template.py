"""The prompt format that H3 was trained on, as MiniMax's prompt guide specifies it."""

import re
from dataclasses import dataclass

DESCRIPTION, REFERENCE_DESCRIPTION = "integrated_multimodal_description", "detailed_description"
SUBJECTS, SUMMARY, RETENTION = "subject_definitions", "summary", "retention_analysis"
SOUNDSCAPE, MUSIC = "overall_soundscape", "non_diegetic_music"
PLAIN_SECTIONS = (DESCRIPTION, SOUNDSCAPE, MUSIC)
REFERENCE_SECTIONS = (SUBJECTS, SUMMARY, RETENTION, REFERENCE_DESCRIPTION, SOUNDSCAPE, MUSIC)

# The model was trained on exactly these three sentences, including the dash and the missing brackets.
_FIRST_FRAME_SENTENCE = (
    "For the target video, at 0.00 seconds into the target video, <Picture 1> (from [Shot 1]) is fully referenced."
)
_BOTH_FRAMES_SENTENCE = (
    "How the reference pictures align with the target video — Picture 1 (from Shot 1) aligns with the 0.00-second "
    "mark of the target video; Picture 2 (from Shot {shot}) aligns with the {end:.2f}-second mark of the target video."
)
_LAST_FRAME_SENTENCE = (
    "How the reference pictures align with the target video — <Picture 1> (from [Shot {shot}]) aligns with the "
    "{end:.2f}-second mark of the target video."
)
KEYFRAME_SENTENCE = re.compile(
    r"\s*(For the target video, at 0|How the reference pictures align)[^\n]{0,250}?(referenced|target video)\.(?=\s|$)"
)

LABEL = re.compile(r"<(Picture|Video|Audio|Subject) (\d{1,4})>")
SHOT = re.compile(r"\[Shot (\d{1,4})\](?: At (\d\d):(\d\d\.\d{3})(?!\d))?")
SPEAKER = re.compile(r"\(S\d{1,3}(?:, ?S\d{1,3}){0,9}\)")
_HEADING = re.compile(rf"(?:^(?={SUMMARY})|\b(?!{SUMMARY}))({'|'.join((DESCRIPTION, *REFERENCE_SECTIONS))}):", re.M)


@dataclass(frozen=True)
class Scene:
    """The duration and the inputs that a prompt must be consistent with."""

    seconds: float
    references: tuple[str, ...] = ()  # their labels, such as <Picture 1>
    first_frame: bool = False  # whether the text encoder sees a first frame, as a <Picture>
    last_frame: bool = False

    @property
    def sections(self) -> tuple[str, ...]:
        return REFERENCE_SECTIONS if self.references else PLAIN_SECTIONS

    @property
    def description_section(self) -> str:
        return REFERENCE_DESCRIPTION if self.references else DESCRIPTION

    @property
    def labels(self) -> tuple[str, ...]:
        return self.references or ("<Picture 1>", "<Picture 2>")[: self.first_frame + self.last_frame]

    def get_keyframe_sentence(self, last_shot: int) -> str | None:
        if self.last_frame:
            return (_BOTH_FRAMES_SENTENCE if self.first_frame else _LAST_FRAME_SENTENCE).format(
                shot=last_shot, end=self.seconds
            )
        return _FIRST_FRAME_SENTENCE if self.first_frame else None


def split_sections(prompt: str) -> tuple[str, list[tuple[str, str]]]:
    """Return the text before the first section, and (name, text) of each section."""
    preamble, *parts = (part.strip() for part in _HEADING.split(prompt))
    return preamble, list(zip(parts[::2], parts[1::2], strict=True))


def strip_keyframe_sentence(prompt: str) -> str:
    return prompt[match.end() :].lstrip() if (match := KEYFRAME_SENTENCE.match(prompt)) else prompt


def parse_shots(description: str) -> list[tuple[int, float | None]]:
    """Return (number, start time) of each shot. A mere mention, as in "the door from [Shot 1]", is skipped."""
    shots: list[tuple[int, float | None]] = []
    for match in SHOT.finditer(description):
        is_mention = re.search(r"\b(in|from|of) $", description[max(0, match.start() - 6) : match.start()])
        if match[2] or not is_mention:
            shots.append((int(match[1]), 60 * int(match[2]) + float(match[3]) if match[2] else None))
    return shots


def get_last_shot(description: str) -> int:
    return max((number for number, _ in parse_shots(description)), default=1)


def format_timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes:02d}:{milliseconds / 1000:06.3f}"
