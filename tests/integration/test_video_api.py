"""/v1/videos, /health, /metrics and H3_API_KEY, through the openai package and plain HTTP."""

import base64
import json
import threading
from contextlib import closing
from dataclasses import fields, replace

import httpx
import openai
import pytest

import h3_core
from benchmarks.load import read_metrics, run_clients
from h3_engine.media.mp4_metadata import read_settings
from h3_studio.api.uploads import get_file_url
from tests.support.media_files import write_image
from tests.support.servers import call_mcp_tools, create_client, run_app_in_process, wait_until, write_test_lora

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

API_KEY = "sk-test"
AUTHORIZATION = {"Authorization": f"Bearer {API_KEY}"}
TINY_REQUEST = {"prompt": "A fox.", "canvas": "32x32", "duration": 2, "steps": 1}


@pytest.fixture(scope="module")
def app(model, tmp_path_factory):
    settings = replace(model.settings, api_key=API_KEY, max_upload_mb=1, queue_size=2)
    with run_app_in_process(replace(model, settings=settings), tmp_path_factory.mktemp("videos")) as app:
        yield app


@pytest.fixture(scope="module")
def open_app(model, tmp_path_factory):
    """A server without a key."""
    with run_app_in_process(model, tmp_path_factory.mktemp("open")) as app:
        yield app


@pytest.fixture(scope="module")
def http(app):
    with httpx.Client(base_url=app.local_url, headers=AUTHORIZATION, timeout=120) as http:
        yield http


@pytest.fixture(scope="module")
def videos(app):
    with openai.OpenAI(base_url=f"{app.local_url}v1", api_key=API_KEY, max_retries=0) as client:
        yield client.videos


@pytest.fixture
def image_bytes(tmp_path):
    return write_image(tmp_path / "a.png").read_bytes()


@pytest.fixture
def last_task_gate(app, monkeypatch):
    """Blocks each job in its last task until it is cancelled. The event is set when one has got there."""
    has_arrived = threading.Event()
    run_task = h3_core.Model.run_task

    def block_in_last_task(model, task, context):
        while context.next_task_kind is None:
            has_arrived.set()
            yield h3_core.Progress("sample", 0, 1)
            threading.Event().wait(0.02)
        yield from run_task(model, task, context)

    monkeypatch.setattr(h3_core.Model, "run_task", block_in_last_task)
    yield has_arrived
    for job in reversed(app.service.jobs.list_jobs()):
        app.service.jobs.cancel_job(job)
    wait_until(lambda: not app.service.jobs.count_running_jobs())


def make_data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def create_video(http, body=TINY_REQUEST, **options):
    response = http.post("/v1/videos", json=body, **options)
    assert response.status_code == 200, response.text
    return response.json()


def wait_for_video(http, video):
    return wait_until(lambda: (latest := http.get(f"/v1/videos/{video['id']}").json())["completed_at"] and latest, 120)


def get_error(response):
    return response.status_code, *(response.json()["error"][key] for key in ("code", "param"))


def test_openai_client_creates_lists_downloads_and_deletes(app, videos, image_bytes, tmp_path):
    extra_body = {"seed": 2**62 + 1, "steps": 1, "keyframes": [{"seconds": 1, "file": make_data_url(image_bytes)}]}
    options = {"seconds": "2", "size": "70x32", "input_reference": ("a.png", image_bytes), "extra_body": extra_body}
    first = videos.create_and_poll(prompt="1984", model="any", poll_interval_ms=50, **options)
    assert (first.status, first.progress, first.size, first.seconds) == ("completed", 100, "64x32", "2.33")
    assert (first.prompt, first.reports[0]["task"]) == ("1984", "fl2va")
    videos.download_content(first.id).write_to_file(tmp_path / "a.mp4")
    assert read_settings(tmp_path / "a.mp4")["seed"] == 2**62 + 1

    extra_body = {"steps": 1, "extend": {"id": first.id}}
    second = videos.create_and_poll(prompt="It runs.", seconds="2", extra_body=extra_body, poll_interval_ms=50)
    assert second.reports[0]["frames"] == 56 + 51
    assert [video.id for video in videos.list(limit=1)][:2] == [second.id, first.id]

    spec = app.service.jobs.get_job(first.id).spec
    assert videos.delete(first.id).deleted
    assert not spec.upload_directory.exists()
    with pytest.raises(openai.NotFoundError):
        videos.retrieve(first.id)


@pytest.mark.usefixtures("last_task_gate")
@pytest.mark.parametrize("dialect", ["own", "vllm", "sglang"])
def test_dialects_give_same_request(app, http, model, image_bytes, tmp_path, dialect):
    image, url = ("a.png", image_bytes), make_data_url(image_bytes)
    lora = write_test_lora(tmp_path / "style.safetensors").read_bytes()
    loras = json.dumps([{"source": {"part": "style"}, "scale": 0.5, "audio_scale": 0}])
    extra_params = json.dumps({"task": "fl2va", "duration": 2, "frame_indices": [-1]})
    options = {
        "own": {
            "data": TINY_REQUEST | {"canvas": "64x32", "loras": loras},
            "files": {"last_frame": image, "style": ("style.safetensors", lora)},
        },
        "vllm": {
            "data": {"prompt": "A fox.", "width": 64, "height": 32, "num_inference_steps": 1}
            | {
                "extra_params": extra_params,
                "lora": json.dumps({"name": "a", "path": make_data_url(lora), "scale": 0.5}),
            },
            "files": [("input_references", image)],
        },
        "sglang": {
            "json": {
                "prompt": "A fox.",
                "task": "fl2va",
                "conditions": [{"type": "image", "uri": url, "role": "keyframe", "frame_index": -1}],
                "target": {"short_edge": 32, "aspect_ratio": "auto", "duration_seconds": 2},
                "num_inference_steps": 1,
                "flow_shift": model.checkpoint.video_shift,
                "lora": [{"path": make_data_url(lora), "scale": 0.5}],
            }
        },
    }[dialect]
    response = http.post("/v1/videos", **options)
    assert response.status_code == 200, response.text
    request = app.service.jobs.get_job(response.json()["id"]).spec.request
    assert request.last_frame.read_bytes() == image_bytes
    assert [(each.source.read_bytes(), each.scale) for each in request.loras] == [(lora, 0.5)]
    assert request.loras[0].audio_scale == (0 if dialect == "own" else None)
    assert replace(request, last_frame=None, loras=()) == h3_core.Request(**TINY_REQUEST | {"canvas": "64x32"})


@pytest.mark.parametrize(
    ("changes", "expected_code", "expected_param"),
    [
        ({"prompt": None}, "invalid_value", "prompt"),
        ({"colour": "red"}, "unknown_key", "colour"),
        ({"duration": None, "seconds": "long"}, "invalid_value", "seconds"),
        ({"size": "64x64"}, "conflicting_fields", "size"),
        ({"variations": 9}, "invalid_value", "variations"),
        ({"task": "ref2va"}, "invalid_value", "task"),
        ({"flow_shift": 1.25}, "invalid_value", "flow_shift"),
        ({"first_frame": "data:image/png;base64,bm90ZXM="}, "invalid_request", "first_frame"),
        ({"first_frame": "data:image/png;base64,a"}, "invalid_value", "first_frame"),
        ({"first_frame": __file__}, "not_an_upload", "first_frame"),
        ({"references": [{"part": "absent"}]}, "invalid_value", "references"),
        ({"keyframes": [{"file": None}]}, "missing_field", "keyframes"),
        ({"conditions": [7]}, "invalid_value", "conditions"),
        ({"storyboard": __file__}, "invalid_value", "storyboard"),
    ],
)
def test_invalid_field_gets_code_and_name(app, http, changes, expected_code, expected_param):
    entries = set(app.service.file_store.root.iterdir())
    assert get_error(http.post("/v1/videos", json=TINY_REQUEST | changes)) == (400, expected_code, expected_param)
    assert set(app.service.file_store.root.iterdir()) <= entries


def test_urls_are_not_fetched(http, app):
    body = TINY_REQUEST | {"input_reference": {"image_url": f"{app.local_url}favicon.ico"}}
    response = http.post("/v1/videos", json=body)
    assert get_error(response) == (400, "not_an_upload", "input_reference")
    assert "no URLs" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("method", "path", "options", "expected"),
    [
        ("POST", "/v1/videos", {"content": "{"}, (400, "invalid_json", None)),
        ("POST", "/v1/videos", {"files": {"first_frame": bytes(2**20 + 1)}}, (413, "request_too_large", None)),
        ("GET", "/v1/videos?limit=0", {}, (400, "invalid_value", "limit")),
        ("GET", "/v1/videos/absent", {}, (404, "job_not_found", "video_id")),
        ("GET", "/v1/images", {}, (404, "not_found", None)),
        ("POST", "/gradio_api/call/v2/generate", {"json": {"prompt": "A", "hue": 1}}, (400, "unknown_key", "hue")),
        ("POST", "/gradio_api/call/v2/generate", {"json": {"steps": 1}}, (400, "missing_field", "prompt")),
        ("POST", "/gradio_api/call/v2/paint", {"json": {}}, (404, "not_found", None)),
        ("POST", "/gradio_api/call/generate", {"json": {"prompt": "A"}}, (400, "invalid_value", "data")),
        ("POST", "/gradio_api/call/job", {"json": {"data": ["a", "b"]}}, (400, "invalid_value", "data")),
        ("POST", "/gradio_api/queue/join", {"json": {"data": [], "fn_index": 999}}, (400, "invalid_value", "fn_index")),
    ],
)
def test_malformed_call_gets_client_error(http, method, path, options, expected):
    assert get_error(http.request(method, path, **options)) == expected


@pytest.mark.usefixtures("last_task_gate")
def test_idempotency_key_returns_same_job(http, image_bytes):
    body, headers = TINY_REQUEST | {"first_frame": make_data_url(image_bytes)}, {"Idempotency-Key": "order-1"}
    assert create_video(http, body, headers=headers)["id"] == create_video(http, body, headers=headers)["id"]
    other_body = body | {"first_frame": make_data_url(image_bytes + b" ")}
    assert get_error(http.post("/v1/videos", json=other_body, headers=headers))[:2] == (409, "idempotency_conflict")


def test_cancelled_job_serves_finished_windows(http, last_task_gate, tmp_path):
    video = create_video(http, TINY_REQUEST | {"duration": 4, "window_prompts": ["A den."]})
    path = f"/v1/videos/{video['id']}"
    assert last_task_gate.wait(120)
    assert wait_until(lambda: http.get(path).json()["progress"] >= 50)
    assert get_error(http.get(f"{path}/content"))[:2] == (404, "no_content")
    video = http.post(f"{path}/cancel").json()
    assert (video["status"], video["error"]["code"], video["reports"][0]["windows"]) == ("failed", "cancelled", 1)
    assert http.get(f"{path}/content").headers["content-type"] == "video/mp4"


def test_full_queue_admits_other_client_and_estimates(app, http, last_task_gate):
    videos = [create_video(http) for _ in range(3)]
    assert [(video["status"], video["queue_position"]) for video in videos[1:]] == [("queued", 0), ("queued", 1)]
    assert get_error(http.post("/v1/videos", json=TINY_REQUEST))[:2] == (429, "queue_full")
    assert create_video(http, headers={"X-Forwarded-For": "other"})["queue_position"] == 1
    with closing(create_client(app.local_url, headers=AUTHORIZATION)) as client:
        assert client.predict(api_name="/estimate", **TINY_REQUEST)["frames"] == 56
    metrics = read_metrics(app.local_url.rstrip("/"), AUTHORIZATION)
    assert [metrics[name] for name in ("h3_jobs_queued", "h3_jobs_running", "h3_workers")] == [3, 1, 1]


def test_openapi_document_has_every_request_field(http):
    paths = http.get("/v1/openapi.json").json()["paths"]
    assert {"/v1/videos/{video_id}/content", "/health", "/metrics"} < paths.keys()
    properties = paths["/v1/videos"]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
    assert all(properties[field.name]["description"] for field in fields(h3_core.Request))


def test_key_guards_everything_but_health(app):
    paths = ["/", "/config", "/v1/videos", "/metrics", "/gradio_api/info", "/gradio_api/mcp/", "/gradio_api/file=a"]
    with httpx.Client(base_url=app.local_url) as http:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic !"}):
            assert {http.get(path, headers=headers).status_code for path in paths} == {401}
        assert http.post("/gradio_api/upload", files={"files": b"a"}).status_code == 401
        assert http.post("/studio/calls/get_status", json={}).status_code == 401
        assert http.get("/health").json() == {"status": "ok"}
        assert http.get("/config", auth=("anyone", API_KEY)).status_code == 200
        assert http.get("/config", auth=("anyone", API_KEY), headers={"Origin": "http://other.test"}).is_error


def test_mcp_tools_work_with_key(app):
    _, (result,) = call_mcp_tools(app.local_url, ("estimate", TINY_REQUEST), headers=AUTHORIZATION)
    assert json.loads(result.content[0].text)["frames"] == 56


def test_server_without_key_reveals_no_other_clients_job(open_app):
    with httpx.Client(base_url=open_app.local_url, headers={"Idempotency-Key": "1"}, timeout=120) as http:
        first, second = (create_video(http, headers={"X-Forwarded-For": name}) for name in "ab")
        assert first["id"] != second["id"]
        assert get_error(http.get("/v1/videos"))[:2] == (403, "api_key_required")
        response = http.post("/v1/videos", json=TINY_REQUEST, headers={"Origin": "http://other.test"})
        assert get_error(response)[:2] == (403, "cross_site_request")
        wait_for_video(http, second)


def test_concurrent_clients_get_their_own_results(open_app):
    url = open_app.local_url.rstrip("/")
    assert run_clients(url, 3, 6, timeout_seconds=300, poll_seconds=0.3) == list(range(6))
    assert read_metrics(url)["h3_jobs_finished_total completed"] >= 6


@pytest.mark.parametrize("name", ["a b#1?%41&.png", ".png", "..png", "-", "a%d.jpg", "照片.txt", "x" * 300, "a\\b"])
def test_upload_works_under_any_name(open_app, image_bytes, name, monkeypatch):
    monkeypatch.chdir(open_app.service.file_store.root.parent)  # as when the cache is below the working directory
    with httpx.Client(base_url=open_app.local_url, timeout=120) as http:
        (path,) = http.post("/gradio_api/upload", files={"files": (name, image_bytes)}).raise_for_status().json()
        body = {"prompt": "A fox.", "image_path": {"path": path, "meta": {"_type": "gradio.FileData"}}}
        event_id = http.post("/gradio_api/call/v2/estimate", json=body).json()["event_id"]
        assert '"fl2va"' in http.get(f"/gradio_api/call/estimate/{event_id}").text
        assert http.get(get_file_url(path)).content == image_bytes
