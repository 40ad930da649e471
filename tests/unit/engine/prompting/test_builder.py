import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from h3_engine import limits
from h3_engine.prompting import Scene, build, check
from tests.support.measures import measure_cpu_seconds
from tests.support.prompts import BOTH, FIRST, LAST, PLAIN, REFERENCES


def test_free_text_gets_sections_shots_and_dialogue():
    text = 'A baker says "Still hot." Cut at 2.5s: the street. Sound: A bell rings.\nMusic: Slow piano.'
    assert build(text, PLAIN) == (
        "integrated_multimodal_description: [Shot 1] A baker (S1) says: <d>[English] Still hot.</d> "
        "[Shot 2] At 00:02.500, the camera cuts to the street.\n\n"
        "overall_soundscape: A bell rings.\n\nnon_diegetic_music: Slow piano."
    )


@pytest.mark.parametrize(
    ("text", "tagged"),
    [
        ('A man says "A." A woman replies "B." The man adds "C."', "man (S1)|woman (S2)|The man (S1)"),
        ('A man says "A." He adds "B." She replies "C."', "A man (S1)|He (S1)|She (S2)"),
        ('"Run," the girl shouts.', "the girl (S1) shouts: <d>[English] Run.</d>"),
        ('"Run," says the girl.', "the girl (S1) says: <d>[English] Run.</d>"),
        ('A girl screams "Out!" A man holding a sign tells her "No."', "girl (S1) screams: <d>|sign (S2) tells her"),
        ("She turns and whispers softly, “你好”", "whispers (S1) softly: <d>[Chinese] 你好</d>"),
        ('He says in French "Salut."', "<d>[French] Salut.</d>"),
        ('A cook (S1) says "A." A guest asks "B?"', "cook (S1) says: <d>|guest (S2) asks"),
        ('A sign that says "OPEN" glows above a door marked "7".', 'says "OPEN" glows above a door marked "7".'),
    ],
)
def test_only_speech_is_tagged(text, tagged):
    assert all(part in build(text, PLAIN) for part in tagged.split("|")), build(text, PLAIN)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Rain. No music.", "non_diegetic_music: N/A"),
        ("Rain. Music: none.", "non_diegetic_music: N/A"),
        ("Rain, with music from a radio.", "described above."),
        ("A cat. Cut at 0:03 to a bird.", "[Shot 2] At 00:03.000, the camera cuts to a bird."),
    ],
)
def test_informal_wording_is_preserved(text, expected):
    assert expected in build(text, PLAIN)


def test_keyframe_sentences_match_prompt_guide():
    sentences = [build("A fox. Cut at 3s: a den.", scene).split("\n\n")[0] for scene in (FIRST, BOTH, LAST)]
    assert sentences == [
        "For the target video, at 0.00 seconds into the target video, <Picture 1> (from [Shot 1]) is fully referenced.",
        "How the reference pictures align with the target video — Picture 1 (from Shot 1) aligns with the 0.00-second "
        "mark of the target video; Picture 2 (from Shot 2) aligns with the 5.17-second mark of the target video.",
        "How the reference pictures align with the target video — <Picture 1> (from [Shot 2]) aligns with the "
        "5.17-second mark of the target video.",
    ]


FRAGMENTS = ["A fox runs.", 'She says "Hello."', '"Wait," he shouts.', "Sound: Wind.\n", "Music: A drum.\n", "雪だ。\n"]
SCENES = st.sampled_from([PLAIN, FIRST, LAST, BOTH, REFERENCES])


@hypothesis_settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=6), SCENES, SCENES)
def test_built_prompt_passes_check(fragments, scene, other_scene):
    prompt = build(" ".join(fragments), scene)
    assert not check(prompt, scene)
    assert build(prompt, scene) == prompt
    assert all(word in prompt for word in ("fox", "Hello", "Wait", "Wind", "drum", "雪") if word in "".join(fragments))
    if scene != REFERENCES:
        assert not check(build(prompt, other_scene), other_scene)


@pytest.mark.parametrize("unit", ["<d>", 'a says "b" ', '"a," ', "says ", "[Shot 2] ", ". Sound:", "\n", "(S1,"])
def test_longest_prompt_is_fast(unit):
    text = unit * (limits.MAX_PROMPT_CHARACTERS // len(unit))

    def check_and_build():
        assert len(check(text, PLAIN)) <= 10
        assert "overall_soundscape" in build(text, PLAIN)

    assert measure_cpu_seconds(check_and_build) < 2


@pytest.mark.parametrize("new_scene", [PLAIN, Scene(5, ("<Picture 1>", "<Picture 2>")), Scene(5, ("<Video 1>",))])
def test_default_reference_sections_follow_changed_references(new_scene):
    edited = build("A fox.", Scene(5, ("<Picture 1>", "<Audio 1>"))).replace("A fox.", "A hare.")
    assert build(edited, new_scene) == build("A hare.", new_scene)
