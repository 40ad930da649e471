"""Middleware for Gradio's own HTTP routes: it validates calls, narrows cancellations and attributes uploads."""

import json
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from h3_engine.errors import H3Error, InputError
from h3_engine.schema.validators import make_unknown_key_error, make_value_error
from h3_studio.api.clients import get_client_id
from h3_studio.api.gradio_queue import JobEvents
from h3_studio.api.http_errors import make_error_response
from h3_studio.service.generation import GenerationService
from h3_studio.service.storage import make_storage_error

MAX_TEXT_BYTES = 64 * 2**20  # of a JSON body or a form's text part, which are held in memory
_JSON_ROUTE = re.compile(r"/gradio_api/(?:(cancel|reset|queue/join)|(call/v2|call|run|api)/([^/]+))/?")
_NO_FUNCTION_INDEX = -1


class GradioRoutesMiddleware:
    """Gradio answers an unknown endpoint, or an unknown or missing argument, with a bare HTTP 500."""

    def __init__(self, app: ASGIApp, blocks: gr.Blocks, service: GenerationService, job_events: JobEvents) -> None:
        self._app, self._blocks, self._service, self._job_events = app, blocks, service, job_events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope.get("method") == "POST" else ""
        try:
            if path == "/gradio_api/upload":
                await self._handle_upload(Request(scope, receive), send)
                return
            if match := _JSON_ROUTE.fullmatch(path):
                body = await read_json_object(Request(scope, receive))
                await self._handle_body(match[1] or match[2], match[3], body)
                receive = _replay_body(json.dumps(body).encode(), receive)
        except H3Error as error:
            await make_error_response(error)(scope, receive, send)
            return
        await self._app(scope, receive, send)

    async def _handle_body(self, route: str, endpoint_name: str | None, body: dict[str, Any]) -> None:
        if route in ("cancel", "reset"):  # gradio_client sends only the second if it is cancelled before it has an id
            if isinstance(body.get("event_id"), str):
                await self._job_events.cancel_event(body["event_id"])
            body["fn_index"] = _NO_FUNCTION_INDEX  # so that Gradio cancels no other event
            return
        function = self._find_function(endpoint_name, None if route == "call/v2" else body.get("fn_index"))
        if route == "call/v2":
            self._check_named_arguments(function.api_name, body)
        elif not isinstance(data := body.get("data"), list):
            raise make_value_error("data", data, "give the list of the endpoint's arguments", "data")
        elif len(data) > len(function.inputs):
            message = f"data has {len(data)} arguments; /{function.api_name} takes {len(function.inputs)}."
            raise InputError(message, code="invalid_value", param="data")

    def _find_function(self, endpoint_name: str | None, index: object) -> Any:
        if endpoint_name is not None and index is None:
            functions = (function for function in self._blocks.fns.values() if function.api_name == endpoint_name)
            if (function := next(functions, None)) is None:
                raise InputError(f"There is no endpoint /{endpoint_name[:40]}; see /gradio_api/info.", code="not_found")
            return function
        if not isinstance(index, int) or index not in self._blocks.fns:
            raise make_value_error("fn_index", index, "give the id of a dependency in /config", "fn_index")
        return self._blocks.fns[index]

    @cached_property
    def _named_endpoints(self) -> dict[str, Any]:
        return self._blocks.get_api_info()["named_endpoints"]

    def _check_named_arguments(self, endpoint_name: str, body: dict[str, Any]) -> None:
        endpoint = self._named_endpoints.get(f"/{endpoint_name}")
        if endpoint is None:
            raise InputError(f"/{endpoint_name} takes no named arguments; see /gradio_api/info.", code="not_found")
        parameters = {parameter["parameter_name"]: parameter for parameter in endpoint["parameters"]}
        for name in sorted(body.keys() - parameters.keys() - {"oauth_token"}):
            raise InputError(str(make_unknown_key_error(name, list(parameters))), code="unknown_key", param=name[:40])
        for name, parameter in parameters.items():
            # Only a storyboard makes the prompt optional.
            is_required = not parameter["parameter_has_default"] or (name == "prompt" and not body.get("storyboard"))
            if is_required and name not in body:
                raise InputError(f"{name} is missing; add it.", code="missing_field", param=name)

    async def _handle_upload(self, request: Request, send: Send) -> None:
        """Charge the uploaded files, whose paths are the response's body, to the client's share of the disk."""
        client_id = get_client_id(request, self._service.model.settings)
        status = None

        async def send_and_record(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if status == 200 and message.get("body"):
                for path in map(Path, json.loads(message["body"])):
                    self._service.file_store.set_owner(path.parent, client_id, "upload")
                    if path.name.startswith("."):  # Gradio rejects such a file if it is below the working directory
                        message["body"] = _rename_dotfile(path, message["body"])
            await send(message)

        try:
            await self._app(request.scope, request.receive, send_and_record)
        except OSError as error:
            if status is not None:
                raise
            raise make_storage_error(error) from None


def limit_body_size(request: Request, max_bytes: int) -> Request:
    """Return `request` with a body that raises H3Error beyond `max_bytes`. A declared length is checked at once."""
    received_bytes = 0

    def check_size(size: int) -> None:
        if size > max_bytes:
            raise H3Error(f"The request exceeds the limit of {max_bytes // 2**20:,} MiB.", code="request_too_large")

    async def receive_within_limit() -> Message:
        nonlocal received_bytes
        message = await request.receive()
        check_size(received_bytes := received_bytes + len(message.get("body", b"")))
        return message

    check_size(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive_within_limit)


async def read_json_object(request: Request) -> dict[str, Any]:
    content = await limit_body_size(request, MAX_TEXT_BYTES).body()
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        raise InputError("The request's body is not valid JSON; send a JSON object.", code="invalid_json") from None
    if not isinstance(body, dict):
        raise make_value_error("The request's body", body, "send a JSON object")
    return body


def _rename_dotfile(path: Path, response_body: bytes) -> bytes:
    """Replace the leading dot by an underscore, on the disk and in the body, whose length therefore stays the same."""
    with suppress(FileNotFoundError):  # the same file may be listed twice
        path.replace(path.with_name(f"_{path.name[1:]}"))
    return response_body.replace(f"{path.parent.name}/.".encode(), f"{path.parent.name}/_".encode())


def _replay_body(body: bytes, receive: Receive) -> Receive:
    messages: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return messages.pop() if messages else await receive()

    return receive_again
