"""The endpoints of a real server, through gradio_client, the browser's queue route and MCP."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import patch
from urllib.parse import quote, unquote

import httpx
import numpy as np
import pillow_heif
import psutil
import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError
from gradio_client.utils import QueueError
from PIL import Image

from h3_core import Request, Shot, save_storyboard
from h3_engine.media.mp4_metadata import read_settings
from h3_studio.api.gradio_schema import CLIP_API
from h3_studio.api.uploads import make_file_data
from tests.support.cache import REPO_ROOT
from tests.support.checkpoints import make_environment
from tests.support.hub import make_error_response
from tests.support.media_files import make_quadrant_image, write_audio, write_image, write_video
from tests.support.servers import (
    LONG_REQUEST,
    SMALL_REQUEST,
    MockChatServer,
    call_mcp_tools,
    call_via_queue,
    iter_queue_messages,
    run_server,
    submit_until_sampling,
    wait_until,
    write_test_lora,
)

QUEUE_SIZE = 3
SHORT_STEPS = {"canvas": "128x128", "variations": 8}  # as long as LONG_REQUEST in total, but it cancels sooner


@pytest.fixture(scope="module")
def chat_hub():
    with MockChatServer() as chat_hub:
        yield chat_hub


@pytest.fixture(scope="module")
def server(tmp_path_factory, chat_hub):
    directory = tmp_path_factory.mktemp("api")
    variables = chat_hub.get_environment(directory) | chat_hub.get_env()
    with run_server(directory, **variables, H3_QUEUE_SIZE=QUEUE_SIZE, H3_MAX_UPLOAD_MB=1) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return server.create_client()


@pytest.fixture
def private_image(tmp_path):
    """An image on the server's disk that was not uploaded."""
    return write_image(tmp_path / "private.png")


@pytest.fixture
def remote_image_url(chat_hub, private_image):
    chat_hub.add_repo("someone/images", {"a.png": private_image.read_bytes()})
    return f"{chat_hub.endpoint}/someone/images/resolve/main/a.png"


def generate_clip(client, *arguments, **options):
    return client.predict(*arguments, api_name="/generate", **options)


def test_documented_endpoints_are_public(client):
    endpoints = client.view_api(return_format="dict")["named_endpoints"]
    assert list(endpoints) == [
        "/generate",
        "/estimate",
        "/rewrite",
        "/status",
        "/stream",
        "/job",
        "/cancel_job",
        "/continue_job",
    ]
    names = [parameter["parameter_name"] for parameter in endpoints["/generate"]["parameters"]]
    positional_names = ["prompt", "image_path", "last_image_path", "canvas", "duration", "steps", "seed", "upsample"]
    assert names[:9] == [*positional_names, "references"]


def test_status_names_model(client):
    assert "miniature" in client.predict(api_name="/status")


def test_positional_arguments_of_other_spaces_work(client, tmp_path):
    image = handle_file(write_image(tmp_path / "a.png"))
    arguments = (" A <d>fox</d>. ", image, None, "96x64 · 3:2 fast", 2, 1.0, 42.0, False)
    video, report, prompt = generate_clip(client, *arguments)
    assert prompt == " A <d>fox</d>. "
    assert read_settings(video)["prompt"] is None
    assert [report[key] for key in ("task", "width", "frames", "steps", "seed")] == ["fl2va", 96, 56, 1, 42]
    assert report["rewritten_by"] is None
    assert any("names no language" in note for note in report["prompt_notes"])


def test_upsample_reports_chat_model(client):
    video, report, prompt = generate_clip(client, "A fox.", None, None, "64x64", 2, 1, 42, True, embed_prompt=True)
    assert (report["rewritten_by"], report["prompt_notes"]) == ("a/chat", [])
    assert "A silver fox." in prompt == read_settings(video)["prompt"]


def test_upsample_falls_back_to_builder(client, chat_hub, monkeypatch):
    monkeypatch.setattr(chat_hub, "reply", make_error_response(402, "No credit."))
    _, report, prompt = generate_clip(client, "A fox.", upsample=True, **SMALL_REQUEST)
    assert report["rewritten_by"] == "builder"
    assert "[Shot 1] A fox." in prompt
    assert "The chat model failed (HTTP 402)" in report["warnings"][-1]


def test_only_identical_upload_is_extended_from_latents(client, tmp_path):
    _, report, _ = generate_clip(client, "A fox.", seed=11, variations=2, **SMALL_REQUEST)
    (second_clip,) = report["other_clips"]
    assert second_clip["seed"] == read_settings(second_clip["video"])["seed"] == 12
    content = Path(second_clip["video"]).read_bytes()

    def extend_upload(name, upload):
        (tmp_path / name).write_bytes(upload)
        video, _, _ = generate_clip(client, "It runs.", extend=handle_file(tmp_path / name), seed=1, **SMALL_REQUEST)
        return Path(video).read_bytes()

    from_frames = extend_upload("h3-11-2.mp4", content + b"\0\0\0\x08free")  # the same frames, with an empty box
    assert extend_upload("renamed.mp4", content) == extend_upload("h3-11-2.mp4", content) != from_frames


def test_none_selects_default(client):
    estimate = client.predict("A fox.", *[None] * 7, api_name="/estimate")
    assert [estimate[key] for key in ("width", "height", "frames", "preset")] == [96, 64, 124, "quality"]
    assert estimate["booking"] >= estimate["seconds"]


@pytest.mark.parametrize("name", ["rotated.jpg", "16-bit.png", "phone.heic"])
def test_uploaded_image_matches_python_api(client, model, tmp_path, name):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[274] = 6  # orientation: rotated by 90 degrees
    pixels = make_quadrant_image()
    if name == "16-bit.png":
        pixels = pixels[..., 0].astype(np.uint16) * 257
    Image.fromarray(pixels).save(tmp_path / name, exif=exif)
    video, _, _ = generate_clip(client, "A fox.", handle_file(tmp_path / name), seed=1, **SMALL_REQUEST)
    model.generate(Request("A fox.", tmp_path / name, seed=1, **SMALL_REQUEST), tmp_path / "python.mp4")
    assert Path(video).read_bytes() == (tmp_path / "python.mp4").read_bytes()


def test_lora_loads_from_upload_or_hub(client, chat_hub, tmp_path):
    lora = write_test_lora(tmp_path / "style.safetensors")
    chat_hub.add_repo("someone/style", {lora.name: lora.read_bytes()})
    for source, expected_name in ((handle_file(lora), "(file)"), ("someone/style", "someone/style")):
        video, report, _ = generate_clip(client, "A fox.", loras=[{"source": source, "scale": 0.5}], **SMALL_REQUEST)
        assert len(report["loras"]) == 1
        assert read_settings(video)["loras"] == [{"name": expected_name, "scale": 0.5}]


def test_lora_path_on_server_is_rejected(server, client):
    (server.directory / "private").mkdir()
    lora = write_test_lora(server.directory / "private" / "style.safetensors")
    for source in (str(lora), "private/style.safetensors", "../private/style.safetensors"):
        with pytest.raises(AppError, match=r"Hub|private/style"):
            generate_clip(client, "A fox.", loras=[source], **SMALL_REQUEST)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"prompt": " "}, "prompt is blank"),
        ({"prompt": None}, "prompt is missing"),
        ({"duration": "long"}, "duration is 'long'"),
        ({"steps": 1.5}, "steps is 1.5"),
        ({"canvas": "8x8"}, "canvas is 8x8"),
        ({"upsample": "yes"}, "upsample is 'yes'"),
        ({"image_path": "photo.png"}, "image_path is not an uploaded file"),
        ({"references": [{"path": "photo.png"}]}, "unknown key 'path'"),
        ({"references": ["a"] * 13}, "13 references"),
        ({"loras": [{"source": "a/b", "scale": "big"}]}, "scale is 'big'"),
        ({"keyframes": [{"file": None}]}, "A keyframe has no time"),
        ({"soundtrack": "song.wav"}, "soundtrack is not an uploaded file"),
        ({"retake": "1-2"}, "retake is '1-2'"),
        ({"strength": 0.5}, "strength needs a video"),
        ({"window_prompts": [7]}, "window prompt 1 is 7"),
        ({"variations": 9}, "variations is 9"),
    ],
)
def test_invalid_argument_gets_one_sentence(server, client, options, expected):
    for endpoint in ("/generate", "/estimate", "/rewrite"):
        with pytest.raises(AppError, match=expected) as exc_info:
            client.predict(**{"prompt": "A fox."} | options, api_name=endpoint)
        assert re.fullmatch(r"[^\n]+\.", str(exc_info.value))
    assert "Traceback" not in server.read_log()


def test_file_error_omits_directory(client, tmp_path):
    (tmp_path / "notes.png").write_text("not an image")
    with pytest.raises(AppError, match=r"^notes\.png [^/]+$"):
        generate_clip(client, "A fox.", handle_file(tmp_path / "notes.png"))


def test_local_paths_and_urls_are_rejected(server, private_image, remote_image_url):
    (root,) = (server.directory / "served").glob("h3-studio-*")
    traversal_path = f"{root}/x/{os.path.relpath(private_image, root / 'x')}"
    for path in (str(private_image), traversal_path, remote_image_url):
        file = {"path": path, "meta": {"_type": "gradio.FileData"}}
        response = call_via_queue(server.url, "generate", ["A fox.", file])
        assert response["output"]["error"].startswith("Only uploaded files are read")
    assert httpx.get(f"{server.url}/gradio_api/file={private_image}").status_code == 403


def test_oversized_upload_is_rejected(server):
    assert httpx.post(f"{server.url}/gradio_api/upload", files={"files": bytes(2**20 + 1)}).status_code == 413


def test_result_paths_are_unguessable(server):
    client = server.create_client(download_files=False)
    paths = [generate_clip(client, "A fox.", seed=5, **SMALL_REQUEST)[0]["path"] for _ in range(2)]
    assert paths[0] != paths[1]
    assert all(re.fullmatch(r"[0-9a-f]{64}", Path(path).parent.name) for path in paths)
    assert httpx.get(f"{server.url}/gradio_api/file={Path(paths[0]).parents[1]}").status_code == 403


def test_prompts_stay_private(server, client):
    generate_clip(client, "My secret.", **SMALL_REQUEST)
    config = httpx.get(f"{server.url}/config")
    assert "My secret" not in config.text + server.read_log()
    assert not config.json()["run_history"]
    assert not config.json()["analytics_enabled"]


def test_concurrent_users_get_their_own_clips(server):
    def request_clip(seed):
        client = server.create_client()
        video, report, prompt = generate_clip(client, f"User {seed}.", seed=seed, embed_prompt=True, **SMALL_REQUEST)
        return read_settings(video)["prompt"], report["seed"], prompt

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(request_clip, range(3))) == [(f"User {seed}.", seed, f"User {seed}.") for seed in range(3)]


def test_full_queue_drains_after_cancel(server, client):
    running_job = submit_until_sampling(server.create_client(), **SHORT_STEPS)
    queued_jobs = [client.submit("Next.", api_name="/generate", **SMALL_REQUEST) for _ in range(QUEUE_SIZE)]
    wait_until(lambda: all(job.outputs() and job.status().code.name == "IN_QUEUE" for job in queued_jobs))
    assert sorted(job.status().rank for job in queued_jobs) == list(range(QUEUE_SIZE))
    with pytest.raises(QueueError, match="Queue is full"):
        generate_clip(client, "One too many.", **SMALL_REQUEST)
    assert {report["stage"] for job in queued_jobs for _, report, _ in job.outputs()} == {"queued"}
    running_job.cancel()
    assert all(job.result(60)[1]["steps"] == 1 for job in queued_jobs)
    assert not [path for path in server.list_files() if path.suffix == ".part"]


def test_cancel_affects_only_its_own_job(server):
    client = server.create_client()
    running_job = submit_until_sampling(client, **SHORT_STEPS)
    cancelled_job, last_job = (client.submit("Next.", api_name="/generate", **SMALL_REQUEST) for _ in range(2))
    job_id = wait_until(cancelled_job.outputs)[0][1]["job_id"]
    wait_until(last_job.outputs)
    cancelled_job.cancel()
    with pytest.raises(AppError, match="cancelled before it started"):
        client.predict(job_id, api_name="/job")
    output_count = len(running_job.outputs())
    wait_until(lambda: len(running_job.outputs()) > output_count, 120)
    running_job.cancel()
    assert last_job.result(120)[1]["complete"]


def test_job_survives_disconnect_and_returns_windows_after_cancel(server, client):
    options = SMALL_REQUEST | {"prompt": "One.", "canvas": "32x32", "duration": 100, "window_prompts": ["More."] * 60}
    arguments = [options.get(name) for name in CLIP_API.argument_names]
    with closing(iter_queue_messages(server.url, "generate", arguments)) as messages:
        first_output = next(message for message in messages if message["msg"] == "process_generating")["output"]
    job_id = first_output["data"][1]["job_id"]
    follower = client.submit(job_id, api_name="/job")
    wait_until(lambda: any(report.get("part", 0) > 2 for _, report, _ in follower.outputs()), 120)
    client.predict(job_id, api_name="/cancel_job")
    video, report, _ = follower.result(120)
    assert (report["complete"], report["job_id"]) == (False, job_id)
    assert 2 <= report["windows"] < 61
    assert client.predict(job_id, api_name="/job")[0] == video


def test_expired_upload_is_named(server, tmp_path):
    path = Path(unquote(upload_file(server, write_image(tmp_path / "my face.png")).partition("=")[2]))
    path.unlink()
    response = call_via_queue(server.url, "generate", ["A fox.", make_file_data(path)])
    assert response["output"]["error"] == "my face.png is no longer on the server; upload it again."


def upload_file(server, path):
    """Return the URL that `gradio upload-mcp` gives for a local file."""
    response = httpx.post(f"{server.url}/gradio_api/upload", files={"files": (path.name, path.read_bytes())})
    (server_path,) = response.json()
    return f"{server.url}/gradio_api/file={quote(server_path)}"


def test_mcp_lists_documented_tools(server):
    tools, _ = call_mcp_tools(server.url)
    assert [tool.name for tool in tools] == ["generate", "estimate", "rewrite", "status", "continue_job"]
    assert all(argument["description"] for argument in tools[0].inputSchema["properties"].values())


def test_mcp_tools_accept_uploads_and_results(server, tmp_path):
    image = upload_file(server, write_image(tmp_path / "my face.png"))
    lora = upload_file(server, write_test_lora(tmp_path / "a.safetensors"))
    inputs = {"image_path": image, "references": [image], "keyframes": [{"seconds": 1, "file": image}]}
    request = {"prompt": "A fox.", "loras": [{"source": lora, "scale": 0.5}]} | SMALL_REQUEST | inputs
    calls = [("status", {}), *((name, request) for name in ("estimate", "rewrite", "generate"))]
    _, results = call_mcp_tools(server.url, *calls)
    assert not any(result.isError for result in results), results
    status, estimate, rewrite, clip_url = (result.content[0].text for result in results)
    assert "miniature" in status
    assert json.loads(estimate)["task"] == "ref2va"
    assert "subject_definitions" in rewrite
    (tmp_path / "clip.mp4").write_bytes(httpx.get(clip_url).content)
    settings = read_settings(tmp_path / "clip.mp4")
    assert settings["first_frame"] == settings["keyframes"][0]["name"] == "(file)"
    assert settings["loras"] == [{"name": "(file)", "scale": 0.5}]
    _, (extension,) = call_mcp_tools(
        server.url, ("estimate", {"prompt": "It runs.", "extend": clip_url, "duration": 2})
    )
    assert json.loads(extension.content[0].text)["frames"] == 107


def test_storyboard_is_cached_across_list_archive_and_mcp(server, client, tmp_path):
    image, options = write_image(tmp_path / "logo.png"), {"canvas": "64x32", "steps": 1, "duration": 2}
    shots = [{"prompt": "A fox.", "first_frame": handle_file(image)}, {"prompt": "It runs.", "transition": "continue"}]
    _, report, _ = client.predict(storyboard=shots, **options, api_name="/generate")
    assert (report["frames"], [shot["cached"] for shot in report["shots"]]) == (96, [False, False])
    assert read_settings(report["shots"][1]["video"])["seed"] == 0
    assert Image.open(report["shots"][0]["thumbnail"]).size == (64, 32)

    new_take = (Shot("A fox.", first_frame=image), Shot("It runs.", seed=5, transition="continue"))
    save_storyboard(Request(storyboard=new_take, **options), tmp_path / "film.zip")
    estimate = client.predict(storyboard=handle_file(tmp_path / "film.zip"), api_name="/estimate")
    assert [shot["cached"] for shot in estimate["shots"]] == [True, False]

    linked_shots = [shots[0] | {"first_frame": upload_file(server, image)}, shots[1]]
    unlinked_shots = [shots[0] | {"first_frame": str(image)}]
    calls = (("estimate", options | {"storyboard": value}) for value in (linked_shots, unlinked_shots, str(image)))
    _, (result, *rejected) = call_mcp_tools(server.url, *calls)
    assert [shot["cached"] for shot in json.loads(result.content[0].text)["shots"]] == [True, True]
    assert all(each.isError and "Only uploaded files" in each.content[0].text for each in rejected)


def test_mcp_rejects_local_paths_and_urls(server, chat_hub, private_image, remote_image_url, tmp_path):
    file_urls = [f"{host}/gradio_api/file={private_image}" for host in (server.url, chat_hub.endpoint)]
    texts = [str(private_image), remote_image_url, *file_urls]
    inputs = [{"image_path": text} for text in texts] + [{"references": [text]} for text in texts]
    upload_url, file_data = upload_file(server, write_image(tmp_path / "a.png")), handle_file(private_image)
    for nested in (file_data, {"path": upload_url.partition("=")[2], "meta": {}, "more": file_data}):
        inputs.append({"references": [{"file": upload_url, "more": nested}]})
    chat_hub.requests.clear()
    _, results = call_mcp_tools(server.url, *(("estimate", {"prompt": "A fox."} | arguments) for arguments in inputs))
    for result in results:
        assert result.isError, result
        assert "Only uploaded files" in result.content[0].text
    assert not chat_hub.requests
    assert "private.png" not in {path.name for path in server.list_files()}


def test_documentation_examples_run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "photo.png")
    write_video(tmp_path / "dance.mp4", 3, clicks_at=[1])
    write_audio(tmp_path / "voice.wav")
    Image.new("L", (128, 64), 255).save(tmp_path / "mask.png")
    write_test_lora(tmp_path / "style.safetensors")
    text = "".join((REPO_ROOT / "docs" / "guides" / name).read_text() for name in ("api.md", "prompts.md"))
    first_example, *later_examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    namespace = {"SERVER": server.url}
    environment = make_environment(GRADIO_ANALYTICS_ENABLED=False, HF_HUB_DISABLE_TELEMETRY=1)
    with patch.dict(os.environ, environment, clear=True):
        client_arguments = f"(SERVER, analytics_enabled=False, download_files='{tmp_path}')"
        exec(first_example.replace("(SERVER)", client_arguments), namespace)
        server.clients.append(namespace["client"])
        for example in later_examples:
            exec(example, namespace)
    assert read_settings(namespace["video"])["prompt"] is None
    assert read_settings("dance-again.mp4")["references"][1] == {"name": "(file)", "start": 0.5, "sound": False}


def test_jobs_survive_kill_and_shutdown_deletes_all_but_api_jobs(server, client):
    """Must be the last test: it kills the module's server."""
    videos_url = f"{server.url}/v1/videos"
    video, report, _ = generate_clip(client, "A fox.", **SMALL_REQUEST)
    running, queued = (
        httpx.post(videos_url, json={"prompt": "A fox.", "seed": 77} | options, timeout=60).json()["id"]
        for options in (LONG_REQUEST, SMALL_REQUEST)
    )
    client.close()
    server.process.kill()
    server.process.wait()
    with run_server(server.directory, port=httpx.URL(server.url).port) as restarted:
        # Otherwise Gradio's first event imports it on the event loop, which stalls all replies.
        assert any("/matplotlib/" in each.path for each in psutil.Process(restarted.process.pid).memory_maps())
        recovered_video, _, _ = restarted.create_client().predict(report["job_id"], api_name="/job")
        assert Path(recovered_video).read_bytes() == Path(video).read_bytes()
        assert httpx.get(f"{videos_url}/{running}").json()["status"] == "in_progress"
        httpx.delete(f"{videos_url}/{running}").raise_for_status()
        wait_until(lambda: httpx.get(f"{videos_url}/{queued}").json()["status"] == "completed", 120)
        restarted.clients[0].close()
        restarted.process.send_signal(signal.SIGHUP)
        assert restarted.process.wait(60) == 0
    assert {path.stem for path in server.list_files()} == {"h3-77"}
