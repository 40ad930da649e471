"""The Live tab in Chromium and /stream, on one server in ZeroGPU mode, where a stream runs in a worker process."""

import re

import av
import httpx
import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError
from playwright.sync_api import expect

from h3_engine.geometry import FPS, count_audio_samples
from h3_engine.media.mp4_metadata import FILE_PLACEHOLDER, read_settings
from tests.support.browser import (
    INJECTION_TEXT,
    PHONE_VIEWPORT,
    click_button,
    download_result,
    expand_sections,
    fill_request,
    get_control,
    is_call,
    open_page,
    upload_files,
    wait_for_estimate,
    wait_for_route,
)
from tests.support.classifiers import write_image_classifier, write_text_classifier
from tests.support.media_files import run_ffmpeg, write_video
from tests.support.servers import run_server, wait_until, write_test_lora
from tests.support.zerogpu import MockScheduler, make_user_headers

SMALL_STREAM = {"canvas": "64x64", "steps": 1}
LONG_STREAM = SMALL_STREAM | {"duration": 600, "steps": 20}  # outlasts every test's timeout
# Records the player's state at its first pause, which is the end of live playback.
RECORD_PLAYBACK_JS = """() => {
    const toArray = (ranges) => Array.from({length: ranges.length}, (_, i) => [ranges.start(i), ranges.end(i)]);
    const getState = (video) => ({
        played: toArray(video.played), buffered: toArray(video.buffered), isLive: video.src.startsWith("blob:"),
        hasAudio: !video.muted && video.webkitAudioDecodedByteCount > 0,
    });
    document.addEventListener("pause", ({ target }) => (window.playbackState ??= getState(target)), true);
}"""


@pytest.fixture(scope="module")
def scheduler():
    with MockScheduler() as scheduler:
        scheduler.max_booking_quota = 10**6
        yield scheduler


@pytest.fixture(scope="module")
def server(scheduler, tmp_path_factory):
    directory = tmp_path_factory.mktemp("live")
    (directory / "tmp").mkdir()
    variables = scheduler.prepare_environment(directory) | {
        "TMPDIR": directory / "tmp",
        "H3_SAFETY": 1,
        "H3_SAFETY_TEXT_MODEL": write_text_classifier(directory / "text"),
        "H3_SAFETY_PICTURE_MODEL": write_image_classifier(directory / "image"),
    }
    with run_server(directory, **variables) as server:
        yield server


@pytest.fixture
def phone_page(browser, server, scheduler):
    """The Live tab on a phone, filled in for a long stream."""
    with open_page(browser, server, viewport=PHONE_VIEWPORT) as page:
        fill_live_form(page, "A fox.", **LONG_STREAM)
        yield page
    wait_until(lambda: all(booking.failed is not None for booking in scheduler.bookings), 60)


def count_frames(path):
    """Also checks that the audio is exactly as long as the video."""
    with av.open(path) as container:
        frame_count = sum(1 for _ in container.decode(video=0))
        assert container.streams.audio[0].duration == count_audio_samples(frame_count)
    return frame_count


def fill_live_form(page, prompt, canvas, duration, steps):
    page.get_by_role("tab", name="Live").click()
    expect(page.locator("#estimate")).to_contain_text("of your ZeroGPU quota")
    fill_request(page, prompt, canvas, duration, steps)


@pytest.mark.browser
def test_segments_play_in_order_and_settings_restore(browser, server, tmp_path):
    with open_page(browser, server) as page:
        intercepted = []
        page.route("**/segment-00002.mp4", lambda route: intercepted.append(route))
        fill_live_form(page, INJECTION_TEXT, duration=3, **SMALL_STREAM)
        click_button(page, "+ What happens next")
        get_control(page, "Prompt 2").fill("Rain.\nMore rain.")
        get_control(page, "Seed").fill(str(2**60 + 1))
        expand_sections(page, "Delivery")
        get_control(page, "Store the prompt in the mp4").check()
        page.evaluate(RECORD_PLAYBACK_JS)
        click_button(page, "Start")

        # The player stalls at the intercepted segment while the page receives the later ones and the report.
        video = page.wait_for_selector("#player video")
        page.wait_for_function("(video) => video.currentTime > 0.3 && video.readyState < 3", arg=video)
        expect(page.locator("#caption")).to_contain_text("Made in")
        assert page.evaluate("window.playbackState") is None
        wait_for_route(page, intercepted).continue_()
        full_range = [pytest.approx([0, 73 / FPS], abs=0.05)]
        state = page.wait_for_function("window.playbackState").json_value()
        assert state == {"played": full_range, "buffered": full_range, "isLive": True, "hasAudio": True}
        expect(page.locator("#player video")).to_have_attribute("src", re.compile(rf"h3-live-{2**60 + 1}\.mp4"))
        assert count_frames(download_result(page, tmp_path / "first.mp4")) == 73
        settings = read_settings(tmp_path / "first.mp4")
        assert settings["stream"]["prompt_changes"] == [{"seconds": 1.5, "prompt": "Rain.\nMore rain."}]

        click_button(page, "Reset")
        page.get_by_role("tab", name="Generate").click()
        page.reload()
        page.unroute("**/segment-00002.mp4")
        upload_files(page, "restore", tmp_path / "first.mp4")
        click_button(page, "Start")
        expect(page.locator("#gallery li")).to_have_count(2)
        assert read_settings(download_result(page, tmp_path / "second.mp4")) == settings


@pytest.mark.browser
def test_stream_takes_prompts_and_survives_reload_until_stopped(phone_page, server, scheduler, tmp_path):
    page, notice = phone_page, phone_page.locator("#stream-prompt-notice")
    click_button(page, "Rewrite")
    expect(get_control(page, "Prompt")).to_have_value(re.compile(r"\[Shot 1\] A fox\."))
    click_button(page, "Start")
    page.wait_for_function("document.querySelector('#player video')?.currentTime > 0.2")
    expect(page.locator("#player video")).to_be_in_viewport()
    (channel_directory,) = (server.directory / "tmp").glob("h3-prompts-*")

    get_control(page, "Prompt").fill("Much gore.")
    with page.expect_request(lambda request: is_call(request, "send_prompt")) as request_info:
        click_button(page, "Send prompt")
    expect(notice).to_contain_text("The prompt did not pass the safety check")
    body = {"job_id": "another job", "prompt": "A cat."}
    assert "No stream of yours is running" in httpx.post(request_info.value.url, json=body, timeout=60).text
    assert not list(channel_directory.iterdir())

    get_control(page, "Prompt").fill(INJECTION_TEXT)
    click_button(page, "Send prompt")
    expect(notice).to_contain_text(INJECTION_TEXT)
    wait_until((channel_directory / "prompt.taken").exists, 60)

    page.reload()
    expect(page.locator("#runs")).to_contain_text(re.compile("Streaming:|Stopped"))  # a slow reload exceeds the grace
    page.evaluate("document.querySelector('#cancel')?.click()")
    expect(page.locator("#runs")).to_contain_text("Stopped. What was finished is in the gallery.")
    assert count_frames(download_result(page, tmp_path / "stopped.mp4")) % 17 == 0
    wait_until(lambda: scheduler.bookings[-1].failed is False)
    assert not channel_directory.exists()


@pytest.mark.browser
def test_page_continues_with_fresh_token(browser, server, scheduler, monkeypatch):
    first_token, second_token, third_token = (make_user_headers(name)["x-ip-token"] for name in "abc")
    scheduler.token_lifetimes[first_token], scheduler.remaining_runs[second_token] = 1, 0
    tokens = iter([first_token, second_token, third_token])

    def add_token(route):
        is_booking = is_call(route.request, "submit_job") or is_call(route.request, "continue_job")
        route.continue_(headers=route.request.headers | ({"x-ip-token": next(tokens)} if is_booking else {}))

    with open_page(browser, server) as page:
        page.route("**/studio/calls/*_job", add_token)
        fill_request(page, "A fox.", "32x32", 2, 12)  # bookings are whole seconds, so three must take over one
        get_control(page, "Variations").fill("3")
        wait_for_estimate(page)
        quota = int(re.search(r"(\d+) s of quota", page.locator(".presets label:has(:checked)").inner_text())[1])
        monkeypatch.setattr(scheduler, "max_booking_quota", quota - 1)  # too little for one booking
        booking_count = len(scheduler.bookings)
        page.locator("#generate").click()
        expect(page.locator("#runs")).to_contain_text("runs limit")
        assert 1 <= page.locator("#gallery li").count() < 3
        click_button(page, "Continue")
        expect(page.locator("#runs")).to_be_empty()
        expect(page.locator("#gallery li")).to_have_count(3)
        assert {booking.user_token for booking in scheduler.bookings[booking_count:]} == {first_token, third_token}


def test_client_receives_segments_then_mp4(server, tmp_path):
    inputs = {
        "opening": handle_file(write_video(tmp_path / "opening.mp4", 1)),
        "loras": [{"source": handle_file(write_test_lora(tmp_path / "style.safetensors")), "scale": 0.5}],
        "prompt_changes": [{"seconds": 2, "prompt": "It sleeps."}],
    }
    job = server.create_client().submit("A fox.", duration=3, seed=7, api_name="/stream", **SMALL_STREAM, **inputs)
    *segments, (video, report) = job
    assert [position["index"] for _, position in segments] == list(range(5))
    for path, position in segments:
        with av.open(path) as container:
            times = [frame.time for frame in container.decode(video=0)]
        assert (times[0], len(times) / FPS) == pytest.approx((position["start"], position["seconds"]))
    assert (count_frames(video), report["frames"], report["seed"], report["complete"]) == (90, 90, 7, True)
    settings = read_settings(video)
    assert (settings["stream"]["opening"], settings["loras"][0]["scale"]) == (FILE_PLACEHOLDER, 0.5)


def test_killed_worker_keeps_streamed_video(server, scheduler):
    job = server.create_client().submit("A fox.", api_name="/stream", **LONG_STREAM)
    wait_until(job.outputs, 60)
    scheduler.kill_worker(scheduler.bookings[-1].gpu_index)
    video, report = job.result()
    assert not report["complete"]
    assert "ZeroGPU stopped the run" in report["warnings"][-1]
    assert count_frames(video) == report["frames"] == 17 * (len(job.outputs()) - 1)


def test_cancel_keeps_streamed_video(server, tmp_path):
    job = server.create_client().submit("A fox.", api_name="/stream", **LONG_STREAM)
    _, position = wait_until(job.outputs, 60)[0]
    job.cancel()
    url = server.url + position["whole"]
    content = wait_until(lambda: (response := httpx.get(url)).is_success and response.content, 60)
    (tmp_path / "stream.mp4").write_bytes(content)
    assert count_frames(tmp_path / "stream.mp4") >= 17


def test_quota_error_suggests_largest_admitted_streams(server, scheduler):
    headers, large_stream = make_user_headers("short"), {"canvas": "1344x768", "duration": 300}
    client = server.create_client(headers=headers)

    def get_quota_error(remaining, **changes):
        scheduler.remaining_quota[headers["x-ip-token"]] = remaining
        with pytest.raises(AppError, match="of ZeroGPU quota") as exc_info:
            client.predict("A fox.", api_name="/stream", **large_stream | changes)
        return str(exc_info.value)

    def get_quota(**changes):
        return int(re.search(r"needs (\d+) s", get_quota_error(0, **changes))[1])

    remaining = (get_quota() + get_quota(duration=2)) // 2
    advice_pattern = r"canvas (\d+x\d+) \((\d+) s\), or duration (\d+) \((\d+) s\)\."
    canvas, *numbers = re.search(advice_pattern, get_quota_error(remaining)).groups()
    canvas_quota, duration, duration_quota = map(int, numbers)
    assert get_quota(canvas=canvas) == canvas_quota <= remaining
    assert get_quota(duration=duration) == duration_quota <= remaining < get_quota(duration=duration + 1)


def test_rejected_streams_book_nothing(server, scheduler, tmp_path):
    client, booking_count = server.create_client(), len(scheduler.bookings)
    run_ffmpeg("-f lavfi -i color=red:s=64x64:d=1:r=24", tmp_path / "red.mp4")
    for options, expected in (
        ({"prompt": "Much gore."}, "The prompt did not pass"),
        ({"prompt_changes": [{"seconds": 2, "prompt": "Much gore."}]}, "Prompt change 1 did not pass"),
        ({"opening": handle_file(tmp_path / "red.mp4")}, "The opening did not pass"),
        ({"opening": str(tmp_path / "red.mp4")}, "not an uploaded file"),
        ({"loras": [str(tmp_path / "style.safetensors")]}, "Hub id"),
        ({"prompt_changes": ["Rain."]}, "has no time"),
        ({"prompt_changes": [{"seconds": 2}]}, "prompt change 1 is missing"),
        ({"duration": 9999}, "duration is 9999"),
    ):
        with pytest.raises(AppError, match=expected):
            client.predict(api_name="/stream", **{"prompt": "A fox."} | SMALL_STREAM | options)
    assert len(scheduler.bookings) == booking_count
