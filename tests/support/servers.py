"""Runs the real app in a subprocess or in this process.

with run_server(tmp_path, H3_QUEUE_SIZE=2) as server:
    server.create_client().predict("A fox.", api_name="/generate", **SMALL_REQUEST)
"""

import asyncio
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import httpx
from gradio_client import Client

from tests.support.cache import REPO_ROOT
from tests.support.checkpoints import make_environment
from tests.support.hub import HubResponse, MockHub
from tests.support.lora_files import sample_pairs, write_plain_lora

SMALL_REQUEST = {"canvas": "64x64", "duration": 2, "steps": 1}
LONG_REQUEST = {"canvas": "256x256", "duration": 15, "steps": 100}  # outlasts every test's timeout


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen
    directory: Path  # the working directory, with the log, the file store and the clients' downloads
    clients: list = field(default_factory=list)

    def create_client(self, **options):
        """Return a client that is closed with the server."""
        self.clients.append(create_client(self.url, **{"download_files": self.directory / "downloads"} | options))
        return self.clients[-1]

    def read_log(self):
        return (self.directory / "server.log").read_text()

    def list_files(self):
        """Return the stored uploads and results."""
        return [path for path in (self.directory / "served").rglob("*") if path.is_file()]


class MockChatServer(MockHub):
    """A mock Hub that also serves OpenAI's chat API. `reply` is the completion's text, or an error response."""

    routes = (("POST", "/v1/chat/completions", "handle_chat"), *MockHub.routes)
    reply, finish_reason = "integrated_multimodal_description: [Shot 1] A silver fox.", "stop"

    def handle_chat(self, request):
        if isinstance(self.reply, HubResponse):
            return self.reply
        message = {"role": "assistant", "content": self.reply}
        return {"choices": [{"index": 0, "finish_reason": self.finish_reason, "message": message}]}

    def get_env(self):
        return {"H3_REWRITE_MODEL": "a/chat", "H3_REWRITE_URL": self.endpoint}


def create_client(url, **options):
    return Client(url, verbose=False, analytics_enabled=False, **options)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=30):
    """Poll `condition` and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.05)
    return result


@contextmanager
def run_server(directory, cache=None, port=None, **variables):
    """Run app.py on the miniature, as a Space does, with these additional environment variables."""
    port = port or find_free_port()
    defaults = {"GRADIO_SERVER_PORT": port, "GRADIO_TEMP_DIR": directory / "served", "PYTHONUNBUFFERED": 1}
    environment = make_environment(cache, **defaults | variables)
    with (directory / "server.log").open("w") as log:
        command = [sys.executable, REPO_ROOT / "app.py"]
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=subprocess.STDOUT)
    server = Server(f"http://127.0.0.1:{port}", process, directory)

    def has_launched():
        assert process.poll() is None, server.read_log()
        return "Running on local URL" in server.read_log()

    try:
        wait_until(has_launched, 240)
        httpx.get(f"{server.url}/gradio_api/startup-events", timeout=60).raise_for_status()
        yield server
    finally:
        for client in server.clients:
            client.close()
        process.terminate()
        try:
            process.wait(120)
        finally:
            process.kill()


@contextmanager
def launch_in_process(app, **options):
    """Launch the `gr.Blocks` on a thread of this process, and yield its URL."""
    defaults = {"server_name": "127.0.0.1", "server_port": find_free_port(), "ssr_mode": False}
    with closing(app):
        yield app.launch(prevent_thread_lock=True, quiet=True, **defaults | options)[1]


@contextmanager
def run_app_in_process(model, directory, executor=None):
    """Yield the launched app, which has `local_url` and `service`."""
    from h3_studio.api.uploads import open_file_store
    from h3_studio.server import build_app

    with patch.dict(os.environ, GRADIO_TEMP_DIR=str(directory)), open_file_store(model.settings) as file_store:
        app = build_app(model, file_store, executor)
        with closing(app.service.jobs), launch_in_process(app, mcp_server=True):
            yield app


def call_mcp_tools(url, *calls, headers=None):
    """Return the list of tools, and the result of each (name, arguments) in `calls`."""
    from mcp import ClientSession
    from mcp.client.streamable_http import streamable_http_client

    async def run_session():
        async with (
            httpx.AsyncClient(headers=headers, timeout=300) as http,
            streamable_http_client(f"{url.rstrip('/')}/gradio_api/mcp/", http_client=http) as (read, write, _),
            ClientSession(read, write) as session,
        ):
            await session.initialize()
            return (await session.list_tools()).tools, [await session.call_tool(*call) for call in calls]

    with ThreadPoolExecutor() as pool:  # Playwright may have left an event loop on this thread
        return pool.submit(asyncio.run, run_session()).result()


def iter_queue_messages(url, endpoint, data=(), headers=None, **body):
    """Call a handler, hidden or not, as the page's script does, and yield the queue's messages.

    Unlike gradio_client, this sends `data` unchanged. Closing the generator drops the connection.
    """
    with httpx.Client(base_url=url, timeout=300) as client:
        dependencies = client.get("/config").json()["dependencies"]
        (index,) = [dependency["id"] for dependency in dependencies if dependency["api_name"] == endpoint]
        session = {"session_hash": secrets.token_hex(8)}
        event = {"fn_index": index, "data": list(data), **session, **body}
        response = client.post("/gradio_api/queue/join", json=event, headers=headers)
        if response.is_error:
            yield {"msg": "process_completed", "success": False, "output": {"error": response.text}}
            return
        with client.stream("GET", "/gradio_api/queue/data", params=session, headers=headers) as stream:
            yield from (json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:"))


def call_via_queue(url, endpoint, data=(), headers=None, **body):
    """Return the final message of `iter_queue_messages`."""
    with closing(iter_queue_messages(url, endpoint, data, headers, **body)) as messages:
        return next(message for message in messages if message["msg"] == "process_completed")


def submit_until_sampling(client, **options):
    """Submit a long /generate job, and return it once it has finished a denoising step."""
    job = client.submit("A long one.", api_name="/generate", **LONG_REQUEST | options)
    wait_until(lambda: any(report.get("stage") == "sample" and report["done"] for _, report, _ in job.outputs()), 120)
    return job


def write_test_lora(path):
    """Write a small LoRA for the miniature."""
    return write_plain_lora(path, sample_pairs(only="to_q"))
