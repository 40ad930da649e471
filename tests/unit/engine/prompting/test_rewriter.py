"""Rewriting a request's prompts, by the builder and by a mock chat server on loopback."""

from dataclasses import replace

import pytest

from h3_engine.errors import InputError
from h3_engine.planning.planner import plan_request
from h3_engine.prompting import build, prompt_notes, rewrite
from h3_engine.schema.request import PromptChange, StreamRequest
from h3_engine.settings import read_settings
from tests.support.hub import WRITE_TOKEN, make_error_response
from tests.support.prompts import FIRST, PLAIN, make_prompt
from tests.support.servers import MockChatServer


@pytest.fixture
def chat_server(tmp_path):
    with MockChatServer() as server, server.connect(tmp_path, WRITE_TOKEN):
        yield server


@pytest.fixture
def chat_settings(settings, chat_server):
    return replace(settings, rewrite_model="a/chat", rewrite_url=chat_server.endpoint)


def test_rewrite_uses_reference_labels(plan_clip, settings):
    request = rewrite(plan_clip(references=("clip.mp4", "voice.wav")), settings).request
    assert "<Video 1>, <Audio 1>, <Audio 2>" in request.prompt


def test_rewrite_uses_each_window_duration(plan_clip, settings):
    fields = {"first_frame": "image.png", "last_frame": "image.png", "duration": 8}
    plan = plan_clip(window_prompts=("A den.",), **fields)
    assert prompt_notes(plan)[0].startswith("Window 1: ")
    request = rewrite(plan, settings).request
    assert request.prompt.startswith("For the target video")
    assert f"(from [Shot 1]) aligns with the {plan.tasks[1].num_frames / 24:.2f}-second" in request.window_prompts[0]
    assert not prompt_notes(plan_clip(request.prompt, window_prompts=request.window_prompts, **fields))


def test_rewrite_of_stream_changes_only_first_prompt(checkpoint, settings):
    request = StreamRequest("A fox.", prompt_changes=(PromptChange(3, "A den."),))
    rewritten = rewrite(plan_request(request, checkpoint, settings), settings).request
    assert rewritten == replace(request, prompt=build("A fox.", PLAIN))


def test_chat_model_rewrites_prompt(plan_clip, chat_server, chat_settings):
    expected = make_prompt("[Shot 1] A red fox.")
    chat_server.reply = f"<think>overall_soundscape: hm</think>Here it is:\n```\n{expected}\n```"
    result = rewrite(plan_clip(first_frame="image.png"), chat_settings)
    assert (result.by, result.warnings) == ("a/chat", ())
    assert result.request.prompt == f"{FIRST.get_keyframe_sentence(1)}\n\n{expected}"
    body = chat_server.requests[0].json()
    system_prompt, user_prompt = (message["content"] for message in body["messages"])
    assert "5.17-second" in system_prompt
    assert "<Picture 1> is the video's first frame" in system_prompt
    assert (user_prompt, body["model"]) == ("A fox.", "a/chat")


def test_chat_server_never_gets_hub_token(plan_clip, chat_server, chat_settings):
    chat_server.reply = make_prompt("[Shot 1] A red fox.")
    rewrite(plan_clip(), chat_settings)
    rewrite(plan_clip(), replace(chat_settings, rewrite_token="chat-token"))
    assert [request.token for request in chat_server.requests] == ["none", "chat-token"]


@pytest.mark.parametrize(
    ("reply", "finish_reason", "cause"),
    [
        (make_error_response(503, "Down at secret-host."), "stop", "HTTP 503"),
        ("I cannot help with that.", "stop", "not a prompt"),
        (None, "stop", "not a prompt"),
        (make_prompt("A"), "length", "cut off"),
        (make_prompt("<|image_pad|>"), "stop", "reserved"),
    ],
)
def test_chat_failure_falls_back_to_builder(plan_clip, chat_server, chat_settings, reply, finish_reason, cause):
    chat_server.reply, chat_server.finish_reason = reply, finish_reason
    result = rewrite(plan_clip(), chat_settings)
    assert (result.by, result.request.prompt) == ("builder", build("A fox.", PLAIN))
    (warning,) = result.warnings
    assert cause in warning
    assert "secret-host" not in warning


@pytest.mark.parametrize("variables", [{"MODEL": "https://a"}, {"URL": "https://a"}, {"MODEL": "a", "URL": "a"}])
def test_incomplete_chat_settings_are_rejected(variables):
    with pytest.raises(InputError, match="H3_REWRITE_MODEL"):
        read_settings({f"H3_REWRITE_{name}": value for name, value in variables.items()})
