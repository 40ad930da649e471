import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.requests import Request

from h3_engine.errors import H3Error
from h3_studio.api import gradio_routes


def read_chunked_body(*chunks):
    messages = [{"type": "http.request", "body": chunk, "more_body": bool(chunk)} for chunk in (*chunks, b"")]

    async def receive_message():
        return messages.pop(0)

    request = Request({"type": "http", "headers": []}, receive_message)
    with ThreadPoolExecutor(1) as pool:  # Playwright may have left an event loop on this thread
        return pool.submit(asyncio.run, gradio_routes.read_json_object(request)).result()


def test_json_body_without_declared_length_is_limited(monkeypatch):
    monkeypatch.setattr(gradio_routes, "MAX_TEXT_BYTES", 8)
    assert read_chunked_body(b'{"a":', b" 1}") == {"a": 1}
    with pytest.raises(H3Error, match="exceeds the limit"):
        read_chunked_body(b'{"a":', b" 10}")
