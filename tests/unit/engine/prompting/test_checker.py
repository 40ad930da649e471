import pytest

from h3_engine.prompting import Scene, build, check
from h3_studio.ui.examples import EXAMPLES, get_example_prompt
from tests.support.prompts import BOTH, FIRST, PLAIN, REFERENCES, make_prompt


@pytest.mark.parametrize(
    ("prompt", "scene", "note"),
    [
        ("A fox.", PLAIN, "may read aloud"),
        (make_prompt("[Shot 1] A. [Shot 2] At 00:06.000, B."), PLAIN, "starts at 6 s, but the clip lasts 5.17 s"),
        (make_prompt("[Shot 1] A. [Shot 2] At 00:03.000, B. [Shot 3] At 00:02.000, C."), PLAIN, "make the times rise"),
        (make_prompt("[Shot 1] A. [Shot 2] At 3s, B."), PLAIN, "[Shot 2] has no time"),
        (make_prompt("[Shot 1] At 00:00.000, A."), PLAIN, "only later shots"),
        (make_prompt("[Shot 1] A. [Shot 3] At 00:03.000, the door from [Shot 1]."), PLAIN, "where [Shot 2] should"),
        (make_prompt("A man (S1) says <d>[English] Hi."), PLAIN, "do not pair up"),
        (make_prompt("A man (S1) says <d>Hi.</d>"), PLAIN, "names no language"),
        (make_prompt("A man says <d>[English] Hi.</d>"), PLAIN, "put (S1)"),
        (make_prompt("A man says <d>[English] (S1) Hi.</d>"), PLAIN, "would be spoken"),
        (make_prompt('A man says "Hi."'), PLAIN, "is in quotes"),
        (make_prompt("<Picture 1> waves."), PLAIN, "<Picture 1> matches no input"),
        (make_prompt("<Subject 1> waves."), PLAIN, "<Subject 1> is not defined"),
        (make_prompt("A fox."), FIRST, "should open with: For the target video"),
        (build("A fox.", BOTH), Scene(8, (), True, True), "the 8.00-second mark"),
        (build("<Audio 2> plays.", REFERENCES), REFERENCES, "the inputs are <Picture 1>, <Video 1>, <Audio 1>"),
        (build("@image1 waves.", REFERENCES), REFERENCES, "write <Picture 1>"),
        (build("A fox.", Scene(5, REFERENCES.references[:2])), REFERENCES, "never mentions <Audio 1>"),
        ("integrated_multimodal_description: A fox.", PLAIN, "call for the sections"),
    ],
)
def test_check_reports_exactly_one_note(prompt, scene, note):
    (actual,) = check(prompt, scene)
    assert note in actual


def test_page_examples_pass_check():
    assert [check(get_example_prompt(name), PLAIN) for name in EXAMPLES] == [()] * len(EXAMPLES)
