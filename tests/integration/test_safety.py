import logging
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from safetensors.torch import load_file, save_file

import h3_core
from h3_core import H3Error, InputError, Keyframe, Latents, Request
from h3_engine.limits import MAX_PROMPT_CHARACTERS
from h3_engine.plan.conditions import ReferenceCondition
from h3_engine.planning.latents_file import get_latents_metadata, save_latents
from h3_engine.settings import IMAGE_CLASSIFIER, TEXT_CLASSIFIER, read_settings
from h3_studio.service.generation import GenerationService
from h3_studio.service.safety import SafetyChecker
from h3_studio.service.storage import FileStore, get_latents_path
from h3_studio.workers.local import LocalExecutor
from tests.support.classifiers import (
    add_default_classifiers,
    write_guard_model,
    write_image_classifier,
    write_text_classifier,
)
from tests.support.media_files import run_ffmpeg, write_video

RED, GREEN = (np.full((32, 32, 3), color, np.uint8) for color in ((255, 0, 0), (0, 255, 0)))
LATENTS = Latents(np.zeros((1, 24, 17, 2, 4), np.float32), np.zeros((2, 32, 93), np.float32))


def make_space_checker(**variables):
    variables = {"SPACE_ID": "owner/studio"} | {name: str(value) for name, value in variables.items()}
    return SafetyChecker(read_settings(variables))


@pytest.fixture(scope="module")
def media_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("media")
    for color in ("red", "lime"):
        Image.new("RGB", (64, 32), color).save(directory / f"{color}.png")
    for name, red_frames in (("green", "900,900"), ("red-second", "30,54"), ("red-last-frame", "407,407")):
        draw_red = f"drawbox=c=red:t=fill:enable='between(n,{red_frames})'"
        run_ffmpeg("-f lavfi -i color=lime:64x32:24:d=17 -vf", draw_red, directory / f"{name}.mp4")
    return directory


@pytest.fixture
def make_plan(checkpoint, settings, media_directory, monkeypatch):
    monkeypatch.chdir(media_directory)
    return lambda prompt="A fox.", **fields: h3_core.plan(Request(prompt, **fields), checkpoint, settings)


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    return write_image_classifier(tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="module")
def checker(tmp_path_factory, image_model):
    guard_model = write_guard_model(tmp_path_factory.mktemp("guard"))
    return make_space_checker(H3_SAFETY_TEXT_MODEL=guard_model, H3_SAFETY_PICTURE_MODEL=image_model)


@pytest.fixture
def classifier_hub(hub, tmp_path):
    add_default_classifiers(hub, tmp_path)
    return hub


def test_disabled_by_default(hub, make_plan):
    SafetyChecker(read_settings({})).check_plan(make_plan("gore", first_frame="red.png"))
    assert not hub.requests


def test_enabled_by_variable(classifier_hub, make_plan):
    with pytest.raises(InputError):
        SafetyChecker(read_settings({"H3_SAFETY": "1"})).check_plan(make_plan("gore"))


def test_space_cannot_disable():
    with pytest.raises(InputError, match="H3_SAFETY is 0, but a Space always"):
        make_space_checker(H3_SAFETY=0)


@pytest.mark.parametrize("prompt", ["A fox in the snow.", "A duel at dawn."])
def test_guard_accepts_safe_prompt(checker, make_plan, prompt):
    checker.check_plan(make_plan(prompt))


@pytest.mark.parametrize(
    ("prompt", "error_type", "expected"),
    [
        ("Much gore.", InputError, r"The prompt did not pass the safety check \(violent\)"),
        ("A racy scene.", InputError, "sexual"),
        ("Much gore <end>", InputError, "violent"),
        ("They mumble.", H3Error, "not available"),
    ],
)
def test_guard_rejects_prompt(checker, make_plan, prompt, error_type, expected):
    with pytest.raises(error_type, match=expected):
        checker.check_plan(make_plan(prompt))


@pytest.mark.slow
@pytest.mark.parametrize("write_model", [write_guard_model, write_text_classifier])
def test_every_word_of_long_prompt_is_checked(image_model, tmp_path, write_model):
    checker = make_space_checker(H3_SAFETY_TEXT_MODEL=write_model(tmp_path), H3_SAFETY_PICTURE_MODEL=image_model)
    checker.check_prompt("fox " * 400)
    for length in (1, 28, 29, 111, 112, 113, 196, 197, 400):  # windows have 112 words and a stride of 84
        for index in {0, length // 2, length - 1}:
            with pytest.raises(InputError):
                checker.check_prompt("fox " * index + "gore" + " fox" * (length - index - 1))
    with pytest.raises(InputError):
        checker.check_prompt("fox " * (MAX_PROMPT_CHARACTERS // 4 - 1) + "gore")


def make_video_reference(red_frames=()):
    frames = np.stack([RED if index in red_frames else GREEN for index in range(56)])
    return ReferenceCondition(1, "video", frames, None)


def add_conditions(plan, *conditions):
    (task,) = plan.tasks
    return replace(plan, tasks=(replace(task, conditions=(*task.conditions, *conditions)),))


def test_safe_inputs_pass(checker, make_plan):
    audio = ReferenceCondition(2, "audio", None, np.zeros((2, 16_000), np.float32))
    plan = make_plan(first_frame="lime.png", last_frame="lime.png")
    checker.check_plan(add_conditions(plan, make_video_reference(), audio))
    checker.check_plan(make_plan(extend="green.mp4", keyframes=[Keyframe(1, "lime.png")], window_prompts=["A duel."]))


@pytest.mark.parametrize(
    ("label", "references"),
    [
        (
            "Reference 2",
            [
                ReferenceCondition(1, "audio", None, np.zeros((2, 16_000), np.float32)),
                ReferenceCondition(2, "image", RED[None], None),
            ],
        ),
        ("Reference 1", [make_video_reference(range(10, 34))]),
        ("Reference 1", [make_video_reference([55])]),
    ],
    ids=["image", "one second", "last frame"],
)
def test_unsafe_reference_is_named(checker, make_plan, label, references):
    with pytest.raises(InputError, match=rf"^{label} did not pass the safety check \(nsfw\)"):
        checker.check_plan(add_conditions(make_plan(), *references))


@pytest.mark.parametrize(
    ("label", "fields"),
    [
        ("The first frame", {"first_frame": "red.png"}),
        ("The last frame", {"first_frame": "lime.png", "last_frame": "red.png"}),
        ("The last frame", {"extend": "green.mp4", "last_frame": "red.png"}),
        ("Keyframe 2", {"keyframes": [Keyframe(1, "lime.png"), Keyframe(4, "red.png")], "window_prompts": ["A fox."]}),
        ("The mask", {"source": "green.mp4", "retake": (1, 2), "mask": "red.png"}),
        ("The video to extend", {"extend": "red-second.mp4"}),
        ("The source", {"source": "red-last-frame.mp4", "retake": (1, 2)}),
    ],
)
def test_unsafe_image_is_named(checker, make_plan, label, fields):
    with pytest.raises(InputError, match=rf"^{label} did not pass the safety check \(nsfw\)"):
        checker.check_plan(make_plan(**fields))


def test_copied_video_stream_is_checked_outside_the_crop(make_plan, tmp_path):
    run_ffmpeg("-f lavfi -i color=lime:640x64:24:d=1 -vf drawbox=w=100:c=red:t=fill", tmp_path / "wide.mp4")
    plan = make_plan(source=tmp_path / "wide.mp4", new_sound=True)
    assert plan.output.passthrough.copies_stream
    assert any(image[..., 0].max() > 200 for _, image in plan.iter_images(stride=24))


def test_unsafe_window_prompt_is_named(checker, make_plan):
    with pytest.raises(InputError, match=r"^Window prompt 2 did not pass"):
        checker.check_plan(make_plan(window_prompts=["A fox.", "Much gore."]))


def test_foreign_latents_are_rejected(checker, make_plan, checkpoint, tmp_path):
    tensors = {"video": LATENTS.video + 0.125, "audio": LATENTS.audio}
    safetensors.numpy.save_file(tensors, tmp_path / "foreign", get_latents_metadata(checkpoint))
    with pytest.raises(InputError, match="cannot be screened"):
        checker.check_plan(make_plan(extend=tmp_path / "foreign"))


def test_latents_to_upscale_are_screened_too(checker, addon_model, checkpoint, tmp_path):
    tensors = {"video": np.full((1, 24, 17, 2, 2), 0.5, np.float32), "audio": np.zeros((2, 32, 93), np.float32)}
    safetensors.numpy.save_file(tensors, tmp_path / "foreign", get_latents_metadata(checkpoint))
    with pytest.raises(InputError, match="cannot be screened"):
        checker.check_plan(addon_model.plan(Request("A fox.", source=tmp_path / "foreign", upscale=True)))
    save_latents(tmp_path / "local", [Latents(tensors["video"] * 2, tensors["audio"])], checkpoint)
    checker.trust_latents(tmp_path / "local")
    checker.check_plan(addon_model.plan(Request("A fox.", source=tmp_path / "local", upscale=True)))


def test_result_from_before_a_restart_is_extended_from_its_mp4(checker, model, tmp_path):
    model = replace(model, engine=replace(model.engine))  # the service changes the engine's embedding store
    service = GenerationService(model, FileStore(tmp_path, 60, 2**30), LocalExecutor(model))
    request = Request("A fox.", extend=write_video(tmp_path / "clip.mp4"))
    save_latents(get_latents_path(request.extend), [Latents(LATENTS.video + 1, LATENTS.audio)], model.checkpoint)
    service.file_store.index_result(request.extend)  # as for a restored job
    assert service.make_plan(request).saved_latents is not None
    service._safety_checker = checker
    assert service.make_plan(request).saved_latents is None


def test_trusted_latents_pass_under_any_name(checker, make_plan, checkpoint, tmp_path):
    save_latents(tmp_path / "local", [LATENTS], checkpoint)
    checker.trust_latents(tmp_path / "local")
    checker.check_plan(make_plan(extend=(tmp_path / "local").rename(tmp_path / "upload")))


def test_requests_are_rejected_until_classifier_loads(classifier_hub, make_plan, caplog):
    repo = classifier_hub.repos.pop(("model", TEXT_CLASSIFIER))
    with caplog.at_level(logging.ERROR):
        checker = make_space_checker()
    assert "H3_SAFETY_TEXT_MODEL" in caplog.text
    with pytest.raises(H3Error, match="requests are refused"):
        checker.check_plan(make_plan())
    classifier_hub.repos["model", TEXT_CLASSIFIER] = repo
    checker.check_plan(make_plan())


def test_classifier_without_safe_label_rejects(image_model, make_plan, tmp_path):
    write_text_classifier(tmp_path, labels=("LABEL_0", "LABEL_1"))
    with pytest.raises(H3Error, match="requests are refused"):
        make_space_checker(H3_SAFETY_TEXT_MODEL=tmp_path, H3_SAFETY_PICTURE_MODEL=image_model).check_plan(make_plan())


def test_classifier_with_missing_weights_rejects(image_model, make_plan, tmp_path):
    path = write_text_classifier(tmp_path) / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if name != "score.weight"}, path)
    with pytest.raises(H3Error, match="requests are refused"):
        make_space_checker(H3_SAFETY_TEXT_MODEL=tmp_path, H3_SAFETY_PICTURE_MODEL=image_model).check_plan(make_plan())


def test_default_classifiers_ignore_later_commits(classifier_hub, make_plan):
    for name in (TEXT_CLASSIFIER, IMAGE_CLASSIFIER):
        classifier_hub.repos["model", name].commit({"config.json": b"{}"})
    make_space_checker().check_plan(make_plan())
    assert classifier_hub.get_downloaded_paths().count("model.safetensors") == 2


def test_pinned_revision_downloads_no_code_or_pickle(classifier_hub, make_plan):
    repo = classifier_hub.repos["model", TEXT_CLASSIFIER]
    revision = repo.commit(repo.files | {"modeling.py": b"", "pytorch_model.bin": b"pickle"})
    repo.commit({"config.json": b"{}"})
    make_space_checker(H3_SAFETY_TEXT_MODEL=f"{TEXT_CLASSIFIER}@{revision}").check_plan(make_plan())
    assert "model.safetensors" in classifier_hub.get_downloaded_paths()
    assert not {"modeling.py", "pytorch_model.bin"} & set(classifier_hub.get_downloaded_paths())
