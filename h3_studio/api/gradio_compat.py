"""Every dependency on Gradio's private attributes, except those in `mcp` and `gradio_queue`."""

import contextvars
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr
from gradio.context import LocalContext
from gradio.utils import MatplotlibBackendMananger
from starlette.requests import Request

from h3_engine.errors import H3Error
from h3_studio.api.gradio_schema import ApiSchema
from h3_studio.api.mcp import UploadsOnlyMcpServer
from h3_studio.api.uploads import check_uploads
from h3_studio.service.storage import FileStore

_MAX_ACTIVE_EVENTS = 1000  # each client that follows a job holds one, but no thread


class UploadsOnlyBlocks(gr.Blocks):
    """Rejects an event or MCP call that names a file outside `file_store`, before Gradio opens or downloads it."""

    def __init__(self, file_store: FileStore) -> None:
        if not hasattr(gr.Blocks, "preprocess_data"):
            raise H3Error(f"Gradio {gr.__version__} has no Blocks.preprocess_data; install the pinned version.")
        super().__init__(title="MiniMax H3 Studio", analytics_enabled=False)
        self._file_store = file_store
        self.extra_routes: list[Any] = []  # matched before Gradio's own
        self.extra_middleware: list[Any] = []  # inside Gradio's own, so it sees responses uncompressed

    def launch(self, *, app_kwargs: dict[str, Any] | None = None, **options: Any) -> Any:
        app_kwargs = dict(app_kwargs or {})
        app_kwargs["routes"] = [*self.extra_routes, *app_kwargs.get("routes", ())]
        app_kwargs["middleware"] = [*self.extra_middleware, *app_kwargs.get("middleware", ())]
        return super().launch(app_kwargs=app_kwargs, max_threads=_MAX_ACTIVE_EVENTS, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mcp_server_obj" and value is not None:  # `launch` has no parameter for a custom MCP server
            value = UploadsOnlyMcpServer(self, self._file_store)
        super().__setattr__(name, value)

    async def preprocess_data(self, block_fn: Any, inputs: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        with raise_as_gradio_error():
            check_uploads(self._file_store, inputs)
        # Let a plain HTTP client omit trailing arguments, as gradio_client does.
        inputs = inputs + [None] * (len(block_fn.inputs) - len(inputs))
        return await super().preprocess_data(block_fn, inputs, *args, **kwargs)


def preload_event_imports() -> None:
    """Gradio's first event imports any installed matplotlib on the event loop, which would stall all replies."""
    with MatplotlibBackendMananger():
        pass


@contextmanager
def raise_as_gradio_error() -> Iterator[None]:
    """Convert an `H3Error` to `gr.Error`, the only exception whose message Gradio sends to the client."""
    try:
        yield
    except H3Error as error:
        raise gr.Error(str(error), print_exception=False) from None


def set_endpoint_signature(function: Any, schema: ApiSchema, return_type: object) -> Callable[..., Any]:
    """Give `function(*values)` the parameters of `schema`. `gr.api` derives an endpoint only by introspection."""
    signature: inspect.Signature = schema.signature
    function.__signature__ = signature.replace(return_annotation=return_type)
    function.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    function.__annotations__["return"] = return_type
    function.__doc__ += schema.description
    return function


def get_current_request() -> gr.Request | None:
    """Return the HTTP request of the handler that is running."""
    return LocalContext.request.get(None)


def copy_detached_context() -> contextvars.Context:
    """Return the handler's context without its event, since `spaces` gives up once the event's client disconnects."""
    context = contextvars.copy_context()
    context.run(LocalContext.event_id.set, None)
    return context


def bind_http_request(function: Callable[..., Any], app: gr.Blocks, request: Request) -> Callable[..., Any]:
    """Make `function` run as a Gradio handler of `request` does. `spaces` hooks this to read the ZeroGPU token."""
    return gr.utils.get_function_with_locals(
        function, app, event_id=None, in_event_listener=False, request=gr.Request(request), state=None
    )
