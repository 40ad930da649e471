"""Example prompts in H3's format that need no input file and fit the default duration."""

from h3_engine.prompting.template import PLAIN_SECTIONS

_H3_EXAMPLES = {
    "Fox in snow": (
        "[Shot 1] Live-action wildlife film. A red fox trots through fresh snow at dawn, stops and turns its ears "
        "towards the camera, which tracks slowly beside it.",
        "Paws crunch in the snow under a thin, steady wind.",
        "N/A",
    ),
    "A line of speech": (
        "[Shot 1] Live-action, warm morning light. A baker with a low, cheerful voice (S1) sets a loaf on the counter, "
        "looks up and says: <d>[English] Careful, it is still hot.</d> The camera pushes in slowly.",
        "The crust crackles, and a shop bell rings once.",
        "N/A",
    ),
    "Two shots with music": (
        "[Shot 1] Paper cut-out animation. A paper boat slides down a rainy street. [Shot 2] At 00:02.500, the camera "
        "cuts to a view from above as the boat spins into a wide puddle.",
        "Rain patters on stone and water gurgles.",
        "A slow, light piano waltz.",
    ),
}
_MINIATURE_EXAMPLES = {
    name: (f"[Shot 1] {description}", "A tone sounds at each bounce.", "N/A")
    for name, description in {
        "Red ball": "A red ball bounces to the right.",
        "Cyan square": "A cyan square hops to the left.",
        "Yellow ball": "A yellow ball bounces on the spot.",
    }.items()
}
EXAMPLES = _H3_EXAMPLES | _MINIATURE_EXAMPLES


def get_example_names(checkpoint_kind: str) -> list[str]:
    return list(_MINIATURE_EXAMPLES if checkpoint_kind == "miniature" else _H3_EXAMPLES)


def get_example_prompt(name: str) -> str:
    return "\n\n".join(f"{section}: {text}" for section, text in zip(PLAIN_SECTIONS, EXAMPLES[name], strict=True))
