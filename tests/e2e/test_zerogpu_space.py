"""app.py as a ZeroGPU Space, with a mock scheduler and Hub."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import httpx
import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError
from PIL import Image

from h3_studio.api.gradio_schema import CLIP_API
from tests.support.classifiers import add_default_classifiers
from tests.support.hub import READ_TOKEN, WRITE_TOKEN
from tests.support.package_fixtures import copy_miniature_package
from tests.support.servers import SMALL_REQUEST, call_via_queue, run_server, submit_until_sampling, wait_until
from tests.support.zerogpu import MockScheduler, make_user_headers

SPACE_ID, PACKAGE_REPO = "owner/studio", "owner/packages"
SPACE_TOKEN = "hf_of_the_space"


@pytest.fixture(scope="module")
def scheduler():
    with MockScheduler() as scheduler:
        yield scheduler


@pytest.fixture(scope="module")
def space(scheduler, tmp_path_factory):
    directory = tmp_path_factory.mktemp("space")
    add_default_classifiers(scheduler, directory)
    scheduler.add_repo(SPACE_ID, {}, "space")
    scheduler.tokens[SPACE_TOKEN] = scheduler.tokens[WRITE_TOKEN]
    variables = scheduler.prepare_environment(directory) | scheduler.get_environment(directory / "hub", SPACE_TOKEN)
    variables |= {"SPACE_ID": SPACE_ID, "H3_DEBUG": 1, "H3_AOTI_REPO": PACKAGE_REPO, "H3_QUEUE_SIZE": 8}
    with run_server(directory, directory / "cache", H3_QUANT="int8", **variables) as server:
        yield server
        user_tokens = [booking.user_token for booking in scheduler.bookings if booking.user_token]
        log = server.read_log()
        assert not [secret for secret in (SPACE_TOKEN, WRITE_TOKEN, READ_TOKEN, *user_tokens) if secret in log]


def generate_clip(client, prompt="A fox.", **options):
    video, report, _ = client.predict(prompt, api_name="/generate", **SMALL_REQUEST | options)
    with av.open(video) as container:
        assert sum(1 for _ in container.decode(video=0)) == report["frames"]
    return report


def test_estimate_is_booked_on_each_users_quota(space, scheduler):
    assert scheduler.has_startup_report
    estimate = space.create_client().predict("A fox.", api_name="/estimate", **SMALL_REQUEST)
    for headers, keep_warm in ((make_user_headers("a"), False), (make_user_headers("b"), True), ({}, True)):
        scheduler.keep_warm = keep_warm
        generate_clip(space.create_client(headers=headers))
        booking = scheduler.bookings[-1]
        assert (booking.user_token, booking.is_warm, booking.failed) == (headers.get("x-ip-token"), keep_warm, False)
        assert (booking.size, 2 * booking.seconds) == ("xlarge", estimate["quota_seconds"])


def test_cancel_releases_gpu_and_keeps_worker(space, scheduler):
    client = space.create_client()
    job = submit_until_sampling(client, duration=2)
    job.cancel()
    wait_until(lambda: scheduler.bookings[-1].failed is False)
    assert all(report["stage"] != "decode" for _, report, _ in job.outputs())
    generate_clip(client)
    assert scheduler.bookings[-1].is_warm


def test_killed_worker_is_reported_and_replaced(space, scheduler):
    client = space.create_client()
    job = submit_until_sampling(client, duration=2)
    scheduler.kill_worker(scheduler.bookings[-1].gpu_index)
    with pytest.raises(AppError, match="ZeroGPU stopped the run"):
        job.result()
    generate_clip(client)
    assert not scheduler.bookings[-1].is_warm


def test_quota_error_suggests_largest_admitted_requests(space, scheduler):
    headers, large_request = make_user_headers("short"), {"canvas": "1344x768", "duration": 8, "steps": 40}
    client = space.create_client(headers=headers)

    def get_quota(**changes):
        return client.predict("A fox.", api_name="/estimate", **large_request | changes)["quota_seconds"]

    remaining = scheduler.remaining_quota[headers["x-ip-token"]] = (get_quota() + get_quota(duration=2)) // 2
    expected = rf"needs {get_quota()} s .* have {remaining} s left.* returns in 1:02:03"
    with pytest.raises(AppError, match=expected) as exc_info:
        client.predict("A fox.", api_name="/generate", **large_request)
    advice_pattern = r"canvas (\d+x\d+) \((\d+) s\), or duration (\d+) \((\d+) s\), or (\d+) steps \((\d+) s\)"
    canvas, *numbers = re.search(advice_pattern, str(exc_info.value)).groups()
    canvas_quota, duration, duration_quota, steps, steps_quota = map(int, numbers)
    assert get_quota(canvas=canvas) == canvas_quota <= remaining
    assert get_quota(duration=duration) == duration_quota <= remaining < get_quota(duration=duration + 1)
    assert get_quota(steps=steps) == steps_quota <= remaining < get_quota(steps=steps + 1)
    generate_clip(client)


@pytest.mark.parametrize(
    ("options", "limit_name", "expected"),
    [
        ({"duration": 5, "window_prompts": ["Two.", "Three."]}, "token_lifetimes", "token expired"),
        ({"variations": 3}, "remaining_runs", "runs limit"),
    ],
)
def test_refused_job_continues_with_fresh_token(space, scheduler, monkeypatch, options, limit_name, expected):
    # Bookings are whole seconds, so the three tasks together must take longer than one second.
    request = SMALL_REQUEST | {"canvas": "32x32", "steps": 12, "seed": 3} | options
    headers = make_user_headers(limit_name)
    client, booking_count = space.create_client(headers=headers), len(scheduler.bookings)
    estimate = client.predict("A fox.", api_name="/estimate", **request)
    expected_video, expected_report, _ = client.predict("A fox.", api_name="/generate", **request)
    assert len(scheduler.bookings) - booking_count == estimate["runs"] == 1

    monkeypatch.setattr(scheduler, "max_booking_quota", estimate["quota_seconds"] - 1)
    getattr(scheduler, limit_name)[headers["x-ip-token"]] = 1
    _, report, _ = client.predict("A fox.", api_name="/generate", **request)
    assert (report["complete"], report["can_continue"]) == (False, True)
    assert re.search(rf"{expected}.*/continue_job with the job_id {report['job_id']}", report["warnings"][-1])

    fresh_headers = make_user_headers("fresh")
    video, report, _ = space.create_client(headers=fresh_headers).predict(report["job_id"], api_name="/continue_job")
    assert report["complete"]
    first_token, *later_tokens = (booking.user_token for booking in scheduler.bookings[booking_count + 1 :])
    assert (first_token, set(later_tokens)) == (headers["x-ip-token"], {fresh_headers["x-ip-token"]})
    videos, expected_videos = (
        [Path(path).read_bytes() for path in (first, *(clip["video"] for clip in each_report["other_clips"]))]
        for first, each_report in ((video, report), (expected_video, expected_report))
    )
    assert videos == expected_videos
    assert not [path for path in space.list_files() if path.name.isdecimal()]  # the journal is deleted


def test_job_api_is_absent(space):
    assert httpx.post(f"{space.url}/v1/videos", json={"prompt": "A fox."}).status_code in (404, 405)


def test_rejected_requests_book_nothing(space, scheduler, tmp_path):
    client, booking_count = space.create_client(), len(scheduler.bookings)
    Image.new("RGB", (64, 64), "red").save(tmp_path / "red.png")
    for options, expected in (
        ({"prompt": "Much gore."}, "The prompt did not pass"),
        ({"image_path": handle_file(tmp_path / "red.png")}, "The first frame did not pass"),
        ({"duration": 999}, "duration"),
    ):
        with pytest.raises(AppError, match=expected):
            generate_clip(client, **options)
    assert len(scheduler.bookings) == booking_count


def test_twenty_users_get_own_clip_or_full_queue(space, scheduler):
    def request_clip(index):
        options = SMALL_REQUEST | {"prompt": f"Fox {index}.", "seed": index, "embed_prompt": True}
        arguments = [options.get(name) for name in CLIP_API.signature.parameters]
        return call_via_queue(space.url, "generate", arguments, make_user_headers(str(index)))

    booking_count = len(scheduler.bookings)
    with ThreadPoolExecutor(20) as pool:
        responses = list(pool.map(request_clip, range(20)))
    results = {index: response["output"]["data"] for index, response in enumerate(responses) if response["success"]}
    assert len(results) >= 8
    errors = [response["output"]["error"] for response in responses if not response["success"]]
    assert [error for error in errors if "Queue is full" not in error] == []
    charged_tokens = sorted(booking.user_token for booking in scheduler.bookings[booking_count:])
    assert charged_tokens == sorted(make_user_headers(str(index))["x-ip-token"] for index in results)
    for index, (video, report, prompt) in results.items():
        assert (report["seed"], prompt) == (index, f"Fox {index}.")
        assert prompt.encode() in httpx.get(video["url"]).content  # in the mp4's settings tag
        for directory in Path(video["path"]).parents[:2]:
            assert httpx.get(f"{space.url}/gradio_api/file={directory}").is_error
    assert len({Path(video["path"]).parent for video, _, _ in results.values()}) == len(results)


@pytest.mark.parametrize("token", [None, READ_TOKEN])
def test_unauthorized_compile_books_nothing(space, scheduler, token):
    booking_count = len(scheduler.bookings)
    assert not call_via_queue(space.url, "compile", [True, True], oauth_token=token)["success"]
    assert len(scheduler.bookings) == booking_count


def test_warm_worker_loads_package_built_in_compile_tab(space, scheduler):
    client = space.create_client(oauth_token=WRITE_TOKEN)
    assert not generate_clip(client)["compiled"]
    # The build reuses the shared package, except for one small stack, which the worker really compiles.
    copy_miniature_package(space.directory / "cache", stale=("conditioner_layers",))
    job = client.submit(True, False, api_name="/compile")
    log = job.result()
    assert len(job.outputs()) > 5
    assert scheduler.bookings[-1].seconds == 900
    assert re.search(r"transformer_blocks: largest error \S+ \(limit \S+\); .* ms compiled", log)
    key = re.search(r"Compiled blocks: (\S+)\.", log)[1]
    assert f"{key}/package/manifest.json" in scheduler.repos["dataset", PACKAGE_REPO].files
    assert f"{key}  (in use)" in client.predict(api_name="/packages")
    assert generate_clip(client)["compiled"]
    assert scheduler.bookings[-1].is_warm
