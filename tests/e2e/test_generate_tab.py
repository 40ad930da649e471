"""The Generate and Storyboard tabs in Chromium, against a real server."""

import re

import httpx
import numpy as np
import pillow_heif
import pytest
from PIL import Image
from playwright.sync_api import expect

from h3_engine.geometry import FPS
from h3_engine.media.mp4_metadata import read_settings
from h3_engine.media.probe import probe_media
from h3_engine.weights.configs import get_test_configs
from tests.support.addons import write_addon_file
from tests.support.browser import (
    INJECTION_TEXT,
    PHONE_VIEWPORT,
    click_button,
    download_result,
    expand_sections,
    fill_request,
    get_control,
    intercept_first_call,
    is_call,
    open_page,
    upload_files,
    wait_for_estimate,
    wait_for_route,
)
from tests.support.media_files import make_quadrant_image, write_audio, write_image, write_video
from tests.support.servers import LONG_REQUEST, SMALL_REQUEST, run_server, write_test_lora

pytestmark = pytest.mark.browser

COUNT_PAINTED_PIXELS_JS = """(canvas) => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data
    .filter((value, index) => index % 4 === 3 && value > 127).length"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    variables = {"H3_REPORT_URL": "mailto:abuse@example.org", "H3_MAX_UPLOAD_MB": 1}
    variables["H3_UPSCALER_FILE"] = write_addon_file(tmp_path_factory.mktemp("addons"), "upscaler", get_test_configs())
    with run_server(tmp_path_factory.mktemp("page"), **variables) as server:
        yield server


@pytest.fixture
def page(browser, server):
    with open_page(browser, server) as page:
        fill_request(page, "A fox.", **SMALL_REQUEST)
        yield page


def run_to_gallery(page, start=None, clip_count=1):
    """Click Generate, or call `start`, and wait for the result. Returns the form that was sent."""
    count = page.locator("#gallery li").count()
    with page.expect_request(lambda request: is_call(request, "submit_job")) as request_info:
        (start or page.locator("#generate").click)()
    expect(page.locator("#gallery li")).to_have_count(count + clip_count)
    expect(page.locator("#generate")).to_be_enabled()
    return request_info.value.post_data_json["form"]


def generate_clip(page, path, clip_count=1):
    """Save the resulting mp4 at `path`, and return its settings."""
    run_to_gallery(page, clip_count=clip_count)
    return read_settings(download_result(page, path))


def click_action(page, name):
    click_button(page.locator("#actions"), name)


def test_phone_shows_errors_at_their_row_and_a_playable_result(browser, server, tmp_path):
    with open_page(browser, server, viewport=PHONE_VIEWPORT, color_scheme="dark") as page:
        expect(page.locator("#model-notice")).to_contain_text("This is the miniature")
        expect(page.locator("#status")).to_contain_text("miniature at fp32")
        expect(page.locator("#generate")).to_be_in_viewport(ratio=1)
        assert page.get_by_role("link", name="terms").get_attribute("href").endswith("MiniMax-H3/blob/main/LICENSE")
        assert page.get_by_role("link", name="Report abuse").get_attribute("href") == "mailto:abuse@example.org"

        (tmp_path / "notes.txt").write_text("Not an image.")
        upload_files(page, "clip-keyframes", tmp_path / "notes.txt")
        row = page.locator("#clip-keyframes-list li")
        expect(row.get_by_role("alert")).to_have_text("notes.txt is not an image; use a JPEG, PNG, WebP or HEIC file.")
        expect(page.locator("#estimate .error")).to_be_in_viewport()
        click_button(row, "Remove keyframe 1")
        expect(page.locator(".error")).to_have_count(0)

        fill_request(page, "A fox.", **SMALL_REQUEST)
        run_to_gallery(page)
        expect(page.locator("#player video[controls]")).to_be_in_viewport()
        expect(page.get_by_role("link", name="Download")).to_be_in_viewport()
        expand_sections(page, "References", "Music and sound", "Delivery", "Report")
        for tab in ("Generate", "Storyboard", "Live"):
            page.get_by_role("tab", name=tab).click()
            assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]


def test_keyframes_show_their_crop_and_stay_inside_the_clip(page, tmp_path):
    pillow_heif.register_heif_opener()
    Image.fromarray(make_quadrant_image(64, 128)).save(tmp_path / "phone.heic")
    upload_files(page, "clip-last_image_path", tmp_path / "phone.heic")
    upload_files(page, "clip-keyframes", *(write_image(tmp_path / f"{index}.png") for index in range(3)))
    rows = page.locator("#clip-keyframes-list li")
    expect(rows).to_have_count(3)
    assert [field.input_value() for field in get_control(rows, "At (s)").all()] == ["1", "0.5", "1.5"]
    for aspect_ratio, size in (("3:2", (192, 128)), ("2:3", (128, 192))):
        get_control(page, aspect_ratio).check()
        for image in (page.locator("#clip-last_image_path img"), rows.first.locator("img")):
            expect(image).to_have_js_property("naturalWidth", size[0])
            expect(image).to_have_js_property("naturalHeight", size[1])
    rows.first.get_by_label("Remove").dblclick()
    expect(rows.locator(".name")).to_have_text(["1.png", "2.png"])
    get_control(rows.first, "At (s)").fill("9")
    expect(rows.first.get_by_role("alert")).to_contain_text("Keyframe 1 is at 9 s")


def test_rows_keep_their_values_and_round_trip_through_mp4(page, tmp_path):
    first, second = (write_video(tmp_path / f"{name}.mp4", 2, clicks_at=[1]) for name in ("first", "second"))
    lora = write_test_lora(tmp_path / "style.safetensors")
    expand_sections(page, "References", "Delivery")
    get_control(page, "Store the prompt in the mp4").check()
    get_control(page, "Seed").fill(str(2**60 + 1))
    get_control(page, "Prompt").fill(INJECTION_TEXT)
    upload_files(page, "clip-references", first, second, write_image(tmp_path / "extra.png"))
    rows, labels = page.locator("#clip-references-list li"), page.locator(".labels")
    expect(labels).to_have_text(["<Video 1> <Audio 1>", "<Video 2> <Audio 2>", "<Picture 1>"])
    click_button(page, "Remove reference 3")
    get_control(rows.first, "Sound").uncheck()
    get_control(rows.first, "Start (s)").fill("0.5")
    get_control(page, "Move reference 1 down").press("Enter")
    expect(get_control(page, "Move reference 2 down")).to_be_focused()
    expect(labels).to_have_text(["<Video 1> <Audio 1>", "<Video 2>"])
    assert [box.is_checked() for box in get_control(rows, "Sound").all()] == [True, False]
    upload_files(page, "clip-loras", lora)
    get_control(page, "Strength").fill("0,25")
    wait_for_estimate(page)
    settings = generate_clip(page, tmp_path / "clip.mp4")
    assert [(entry["start"], entry["sound"]) for entry in settings["references"]] == [(0, True), (0.5, False)]
    assert (settings["prompt"], settings["seed"], settings["loras"][0]["scale"]) == (INJECTION_TEXT, 2**60 + 1, 0.25)

    click_button(page, "Reset")
    expect(get_control(page, "Prompt")).to_have_value("")
    upload_files(page, "restore", tmp_path / "clip.mp4")
    expect(rows.get_by_role("alert")).to_have_count(2)
    upload_files(page, "clip-references", second, first)
    upload_files(page, "clip-loras", lora)
    wait_for_estimate(page)
    assert generate_clip(page, tmp_path / "repeated.mp4") == settings


def test_user_text_survives_examples_and_rewrites(page, tmp_path):
    prompt = get_control(page, "Prompt")
    for name in ("Red ball", "Cyan square", "Undo"):
        click_button(page, name)
    expect(prompt).to_have_value("A fox.")

    upload_files(page, "clip-references", write_image(tmp_path / "a.png"))
    click_button(page, "Rewrite")
    expect(prompt).to_have_value(re.compile("<Picture 1>"))
    upload_files(page, "clip-references", write_image(tmp_path / "b.png"))
    click_button(page, "Rewrite")
    expect(prompt).to_have_value(re.compile("<Picture 2>"))
    click_button(page, "Undo")
    expect(prompt).to_have_value("A fox.")

    intercepted = intercept_first_call(page, "rewrite")
    click_button(page, "Rewrite")
    route = wait_for_route(page, intercepted)
    prompt.fill("A fox and a hare.")
    route.continue_()
    expect(page.locator("#clip-prompt-notice")).to_contain_text("it is kept")
    expect(prompt).to_have_value("A fox and a hare.")


def test_invalid_values_are_refused_at_their_control(page, tmp_path):
    length = get_control(page, "Length")
    for text, expected in (("0", "Length is 0; give a number of seconds from 2"), ("", "Length is empty")):
        length.fill(text)
        page.locator("#generate").click()
        expect(page.locator("#clip-duration-error")).to_contain_text(expected)
        expect(length).to_be_focused()
    length.fill("30")
    expect(page.locator("#estimate")).to_contain_text(re.compile(r"30\.\d+ s in \d windows"))
    expect(page.locator(".presets .cost")).to_have_text([re.compile(r"\d+ s")] * page.locator(".presets input").count())

    get_control(page, "Prompt").fill("")
    get_control(page, "Prompt").press("Control+Enter")
    expect(page.locator("#clip-prompt-error")).to_contain_text("Prompt is blank")
    click_button(page, "+ LoRA from the Hub")
    get_control(page, "Hub id").fill(INJECTION_TEXT)
    get_control(page, "Hub id").blur()
    expect(page.locator("#clip-loras-list li .error")).to_contain_text("<img src=x")
    (tmp_path / "large.png").write_bytes(bytes(2**21))
    upload_files(page, "clip-image_path", tmp_path / "large.png")
    expect(page.locator("#clip-image_path-error")).to_contain_text("large.png is over the limit of 1 MB")
    upload_files(page, "restore", write_video(tmp_path / "foreign.mp4", 1))
    expect(page.locator("#form-notice")).to_contain_text("foreign.mp4 carries no settings")
    expect(page.locator("#gallery li")).to_have_count(0)


def test_gallery_restores_private_results(page, server, tmp_path):
    get_control(page, "Prompt").fill("My secret.")
    get_control(page, "Seed").fill(str(2**60))
    get_control(page, "Variations").fill("2")
    upload_files(page, "clip-keyframes", write_image(tmp_path / "middle.png"))
    second_settings = generate_clip(page, tmp_path / "second.mp4", clip_count=2)
    assert second_settings["seed"] == 2**60 + 1
    assert b"My secret" not in (tmp_path / "second.mp4").read_bytes()
    assert "My secret" not in httpx.get(f"{server.url}/config").text

    page.locator("#gallery button").nth(1).click()
    click_action(page, "Extend")
    expect(page.locator("#editing .name")).to_have_text(f"h3-{2**60}.mp4")
    get_control(page, "Length to add").fill("2")
    run_to_gallery(page)
    expect(page.locator("#caption")).to_contain_text(f"{(56 + 51) / FPS:.2f} s")

    page.locator("#gallery button").nth(1).click()
    click_action(page, "Reuse settings")
    expect(get_control(page, "Prompt")).to_have_value("My secret.")
    assert generate_clip(page, tmp_path / "repeated.mp4") == second_settings
    click_action(page, "Upscale")
    get_control(page, "Steps").fill("2")
    run_to_gallery(page)
    expect(page.locator("#caption")).to_contain_text("128x128")

    for path in server.list_files():
        if path.parent.name == "latents":
            path.unlink()
    page.locator("#gallery button").nth(2).click()
    click_action(page, "Reuse settings")
    expect(page.locator("#warnings")).to_contain_text("does not have this clip's latents")
    for path in server.list_files():
        path.unlink()
    page.reload()
    expect(page.locator("#clip-video-error")).to_contain_text("no longer on the server")
    expect(page.locator("#gallery li")).to_have_count(0)


def test_edits_use_the_region_and_span_that_are_shown(page, tmp_path):
    run_to_gallery(page)
    click_action(page, "Retake")
    expect(page.locator("#span")).to_have_text("Applies only from 1.2 s to the end.")
    brush = page.locator("#brush")
    brush.drag_to(brush, source_position={"x": 20, "y": 20}, target_position={"x": 60, "y": 40})
    painted_count = brush.evaluate(COUNT_PAINTED_PIXELS_JS)
    get_control(page, "New sound").check()
    expect(page.locator("#span")).to_contain_text("only from 1.2 s")
    get_control(page, "Retake").check()
    mask = np.asarray(Image.open(run_to_gallery(page)["mask"]["path"]).convert("L")) > 127
    assert mask[:320, :320].sum() == mask.sum() == pytest.approx(painted_count, rel=0.01)

    click_action(page, "Restyle")
    assert brush.evaluate(COUNT_PAINTED_PIXELS_JS) == 0
    brush.press("Space")
    assert brush.evaluate(COUNT_PAINTED_PIXELS_JS) > 0
    click_action(page, "Reuse settings")
    assert brush.evaluate(COUNT_PAINTED_PIXELS_JS) == painted_count

    click_action(page, "New sound")
    expect(page.locator("#span")).to_contain_text("whole length")
    settings = generate_clip(page, tmp_path / "new-sound.mp4")
    assert settings.keys() & {"new_sound", "retake", "mask", "strength"} == {"new_sound"}

    upload_files(page, "restore", tmp_path / "new-sound.mp4")
    expect(page.locator("#clip-video-error")).to_contain_text("again")


def test_long_video_is_delivered_with_music(page, tmp_path):
    click_button(page, "+ What happens next")
    page.keyboard.type("Dawn.")
    expect(get_control(page, "Length")).to_have_value("10")
    get_control(page, "Length").fill("5")
    expand_sections(page, "Music and sound", "Delivery")
    upload_files(page, "clip-music", write_audio(tmp_path / "song.wav", 5, rate=16_000))
    for label, value in {"Music gain (dB)": "-6", "Exact size": "100x50", "Exact length (s)": "5"}.items():
        get_control(page, label).fill(value)
    expect(page.locator("#estimate")).to_contain_text("100x50, 5.00 s in 2 windows")
    assert generate_clip(page, tmp_path / "long.mp4")["music_gain"] == -6
    info = probe_media(tmp_path / "long.mp4")
    assert (info.size, info.duration) == ((100, 50), pytest.approx(5, abs=0.01))
    click_action(page, "Extend")
    expect(get_control(page, "Prompt")).to_have_value("Dawn.")


def test_generate_waits_for_uploads_and_ignores_stale_estimates(page, tmp_path):
    uploads = []
    page.route("**/gradio_api/upload", lambda route: uploads.append(route))
    upload_files(page, "clip-image_path", write_image(tmp_path / "a.png"))
    expect(page.locator("#generate")).to_be_disabled()
    page.locator("#generate").press("Enter")
    expect(page.locator(".run")).to_have_count(0)
    wait_for_route(page, uploads).continue_()
    wait_for_estimate(page)

    intercepted = intercept_first_call(page, "estimate")
    get_control(page, "Steps").fill("2")
    route = wait_for_route(page, intercepted)
    get_control(page, "Steps").fill("3")
    route.continue_()
    wait_for_estimate(page)
    assert "in 3 steps" in page.locator("#estimate").inner_text()


def test_job_and_form_survive_reload_and_lost_connection(page, server, tmp_path):
    fill_request(page, "A long one.", **LONG_REQUEST | {"canvas": "160x160"})
    expand_sections(page, "Delivery")
    get_control(page, "Store the prompt in the mp4").check()
    upload_files(page, "clip-image_path", write_image(tmp_path / "a.png"))
    page.locator("#generate").click()
    expect(page.locator("#player .preview")).to_be_visible()
    page.reload()
    expect(page.locator("#runs")).to_contain_text("of 100 steps")
    expect(get_control(page, "Prompt")).to_have_value("A long one.")
    expect(page.locator("#clip-image_path img")).to_be_visible()
    expect(page.locator("#generate")).to_be_disabled()
    page.context.set_offline(True)
    expect(page.locator("#offline")).to_be_visible()
    page.context.set_offline(False)
    expect(page.locator("#offline")).to_be_hidden()

    other_tab = page.context.new_page()
    other_tab.goto(server.url)
    fill_request(other_tab, "A fox.", **SMALL_REQUEST)
    expect(get_control(other_tab, "Store the prompt in the mp4")).to_be_checked()
    other_tab.locator("#generate").click()
    expect(other_tab.locator("#runs")).to_contain_text("Queued behind 1 running job")
    other_tab.locator("#cancel").click()
    expect(other_tab.locator("#runs")).to_have_text("Cancelled.")

    fill_request(page, "A fox.", **SMALL_REQUEST)
    page.locator("#cancel").click()
    run_to_gallery(page)
    expect(page.locator("#caption")).to_contain_text("in 1 step")
    expect(page.locator("#runs")).to_be_empty()


def test_cancelled_job_adds_finished_windows_to_gallery(page):
    fill_request(page, "Dawn.", "32x32", 300, 8)
    page.locator("#generate").click()
    expect(page.locator("#runs")).to_contain_text(re.compile(r"part (?!1 )\d+ of"))
    page.locator("#cancel").click()
    expect(page.locator("#runs")).to_have_text("Cancelled. What was finished is in the gallery.")
    expect(page.locator("#result")).to_contain_text("windows are kept")


def test_storyboard_takes_are_picked_saved_and_opened(page, tmp_path):
    page.get_by_role("tab", name="Generate").press("ArrowRight")
    shots = page.locator("#shots > li")
    get_control(page, "Size").fill("64x64")
    expand_sections(page, "LoRAs and advanced")
    page.locator("#storyboard-steps").fill("1")
    for number, prompt in enumerate(["A fox.", "A hare."], 1):
        get_control(page, f"Shot {number}").fill(prompt)
        get_control(shots.nth(number - 1), "Length (s)").fill("2")
    shots.first.locator("summary").click()
    shots.first.locator("input[type=file]").first.set_input_files(write_image(tmp_path / "a.png"))
    wait_for_estimate(page)
    run_to_gallery(page)
    expect(page.locator("#caption")).to_contain_text("4.00 s in 2 shots (0 cached)")
    expect(shots.locator(".thumbnail img")).to_have_count(2)

    first_seed = get_control(shots.last, "Seed").input_value()
    sent_form = run_to_gallery(page, lambda: click_button(shots.last, "New take"))
    assert [shot["prompt"] for shot in sent_form["storyboard"]] == ["A hare."]
    expect(get_control(shots.last, "Take 2")).to_be_checked()
    get_control(shots.last, "Take 1").check()
    expect(get_control(shots.last, "Seed")).to_have_value(first_seed)
    click_button(page, "Move shot 2 up")
    run_to_gallery(page)
    expect(page.locator("#caption")).to_contain_text("(2 cached)")
    click_button(page, "Play all takes")
    expect(page.locator("#player video")).to_have_attribute("src", re.compile("shot-2"))
    get_control(page, "Shot 1").fill("A grey hare.")
    expect(shots.locator(".thumbnail")).to_have_text(["▶ Changed since", "▶"])

    with page.expect_download() as download:
        click_button(page, "Save")
    download.value.save_as(tmp_path / "storyboard.zip")
    click_button(page, "Reset")
    click_button(page, "Go back")
    expect(shots.locator(".thumbnail img")).to_have_count(2)
    click_button(page, "Reset")
    upload_files(page, "open-storyboard", tmp_path / "storyboard.zip")
    expect(get_control(page, "Shot 1")).to_have_value("A grey hare.")
    expect(get_control(shots.first, "Take 1")).to_be_checked()
    expect(shots.last.locator("summary")).to_contain_text("Image to animate")
    expect(page.locator("#estimate")).to_contain_text("64x64, 4.00 s in 2 shots")
