"""The app in this process, where a test can inject failures."""

import signal
from contextlib import closing

import gradio as gr
import httpx
import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError

import h3_core
from h3_studio.api.gradio_compat import UploadsOnlyBlocks
from h3_studio.api.mcp import UploadsOnlyMcpServer
from h3_studio.api.uploads import open_file_store
from h3_studio.server import build_app, serve
from h3_studio.service.storage import FileStore
from tests.support.checkpoints import make_settings
from tests.support.classifiers import write_image_classifier, write_text_classifier
from tests.support.media_files import decode_frames_with_ffmpeg
from tests.support.servers import SMALL_REQUEST, MockChatServer, create_client, find_free_port, launch_in_process

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def chat_server():
    with MockChatServer() as chat_server:
        yield chat_server


@pytest.fixture(scope="module")
def client(tmp_path_factory, chat_server):
    directory = tmp_path_factory.mktemp("server")
    settings = make_settings(
        safety=True,
        text_classifier=str(write_text_classifier(directory / "text")),
        image_classifier=str(write_image_classifier(directory / "image")),
        rewrite_model="a/chat",
        rewrite_url=chat_server.endpoint,
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("GRADIO_TEMP_DIR", str(directory))
        with (
            open_file_store(settings) as file_store,
            launch_in_process(build_app(h3_core.load(settings), file_store)) as url,
            closing(create_client(url, download_files=directory)) as client,
        ):
            yield client


@pytest.mark.parametrize("endpoint", ["/generate", "/rewrite"])
@pytest.mark.parametrize(("prompt", "expected_call_count"), [("Some gore here.", 0), ("A fox.", 1)])
def test_rewrite_input_and_output_are_checked(client, chat_server, endpoint, prompt, expected_call_count):
    chat_server.reply = "integrated_multimodal_description: [Shot 1] Some gore here."
    chat_server.requests.clear()
    with pytest.raises(AppError, match="The prompt did not pass the safety check"):
        client.predict(prompt, upsample=True, api_name=endpoint, **SMALL_REQUEST)
    assert len(chat_server.requests) == expected_call_count


def test_result_is_extended_from_latents_despite_the_safety_check(client):
    video, _, _ = client.predict("A fox.", api_name="/generate", **SMALL_REQUEST)
    _, report, _ = client.predict("It runs.", api_name="/generate", extend=handle_file(video), **SMALL_REQUEST)
    assert report["frames"] == 56 + 51


def test_result_is_extended_from_pixels_at_another_resolution(client):
    video, _, _ = client.predict("A fox.", api_name="/generate", **SMALL_REQUEST)
    options = SMALL_REQUEST | {"canvas": "96x96", "extend": handle_file(video)}
    estimate = client.predict("It runs.", api_name="/estimate", **options)
    assert (estimate["width"], estimate["frames"]) == (96, 56 + 51)


@pytest.mark.parametrize("options", [{"window_prompts": ["A den."], "duration": 5}, {"variations": 2}], ids=str)
def test_failed_job_returns_finished_tasks(client, monkeypatch, options):
    run_task = h3_core.Model.run_task

    def fail_in_last_task(model, task, context):
        if context.next_task_kind is None:
            raise h3_core.GenerationError("The quota is spent.")
        yield from run_task(model, task, context)

    monkeypatch.setattr(h3_core.Model, "run_task", fail_in_last_task)
    video, report, _ = client.predict("A fox.", api_name="/generate", **SMALL_REQUEST | options)
    assert (report["complete"], report["other_clips"]) == (False, [])
    assert report["warnings"][-1].startswith("The run stopped early: The quota is spent.")
    assert 56 <= len(decode_frames_with_ffmpeg(video, 64, 64)) == report["frames"] < 124


def test_mcp_omits_admin_endpoints(tmp_path):
    with gr.Blocks(analytics_enabled=False) as app:
        for name in ("status", "compile"):
            gr.Button().click(lambda: None, api_name=name)
    assert list(UploadsOnlyMcpServer(app, FileStore(tmp_path, 1, 1)).tool_to_endpoint.values()) == ["/status"]


def test_server_refuses_to_start_without_mcp_guard(model, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)
    monkeypatch.setattr(UploadsOnlyBlocks, "__setattr__", gr.Blocks.__setattr__)  # as if Gradio renamed the attribute
    port = find_free_port()
    with pytest.raises(h3_core.H3Error, match="restricts file arguments to uploads is not in place"):
        serve(model, "127.0.0.1", port)
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"http://127.0.0.1:{port}/config")
