"""Prompts for the scenes, free-form or in H3's template, and the held-out templates that scoring uses."""

import random
import string

from h3_engine.prompting import Scene, build
from h3_miniature.scenes import COLORS, DIRECTIONS, Subject

_NOUNS = {"ball": ("ball", "circle"), "square": ("square", "box")}
_DIRECTION_PHRASES = {
    "left": ("to the left", "left", "towards the left"),
    "right": ("to the right", "right", "towards the right"),
    "spot": ("on the spot", "on the spot", "up and down"),
}
_VERBS = ("bounces", "hops", "jumps", "moves", "is bouncing", "keeps hopping")
_TRAIN_TEMPLATES = (
    "A {noun} {verb} {direction}.",
    "a {noun} {verb} {direction}",
    "The {noun} {verb} {direction}.",
    "{noun}, {direction}",
    "{Noun} {verb} {direction}.",
    "One large {noun} {verb} {direction} on a black background.",
    "Flat animation. A {noun} {verb} {direction} in the dark.",
    "Going {direction}, a bright {noun} {verb} along the floor.",
    "A {noun} {verb} {direction}, and the camera stays still.",
)
HELD_OUT_TEMPLATES = (
    "In a dark room, a small {noun} skips {direction}.",
    "We see one {noun} that {verb} {direction} again and again.",
    "Simple cartoon: the {noun} travels {direction}!",
)
KEYWORDS = (  # the tokens that determine the subject
    *(f" {word}" for word in (*COLORS, *DIRECTIONS, *_NOUNS["ball"], *_NOUNS["square"], "up", "down")),
    *COLORS,
    *map(str.title, COLORS),
)
_AUDIO_DESCRIPTIONS = ("A tone sounds at each bounce.", "A short beep each time it lands.")


def sample_sentence(
    subject: Subject, rng: random.Random, names_appearance: bool = True, templates: tuple[str, ...] = _TRAIN_TEMPLATES
) -> str:
    """Without `names_appearance`, the sentence omits the color and the shape, which an image then has to supply."""
    noun = f"{subject.color} {rng.choice(_NOUNS[subject.shape])}" if names_appearance else "shape"
    direction = rng.choice(_DIRECTION_PHRASES[subject.direction])
    return rng.choice(templates).format(noun=noun, Noun=noun.capitalize(), verb=rng.choice(_VERBS), direction=direction)


def sample_training_prompt(subject: Subject, scene: Scene, rng: random.Random, names_appearance: bool = True) -> str:
    """Return a sentence with up to three random words inserted, free-form or as the prompt builder formats it."""
    words = sample_sentence(subject, rng, names_appearance).split()
    for _ in range(rng.choice((0, 0, 1, 3))):
        filler = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 6)))
        words.insert(rng.randint(0, len(words)), rng.choice((filler, filler.title(), f"{filler},")))
    text = " ".join(words)
    if rng.random() < 0.6:
        return text
    return build(f"{text}\nSound: {rng.choice(_AUDIO_DESCRIPTIONS)}" if rng.random() < 0.5 else text, scene)
