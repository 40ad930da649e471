"""Builds the Gradio app for a loaded model, and serves it."""

import os
import signal
from contextlib import ExitStack, closing, nullcontext
from functools import partial

import gradio as gr
from starlette.middleware import Middleware

from h3_core import H3Error, InputError, Model
from h3_studio.admin.auth import get_launch_overrides
from h3_studio.admin.tabs import add_admin_tabs
from h3_studio.api.auth import ApiKeyMiddleware
from h3_studio.api.gradio_compat import UploadsOnlyBlocks, preload_event_imports
from h3_studio.api.gradio_endpoints import add_endpoints
from h3_studio.api.gradio_queue import JobEvents
from h3_studio.api.gradio_routes import GradioRoutesMiddleware
from h3_studio.api.mcp import check_uploads_only_guard
from h3_studio.api.rest import make_rest_routes
from h3_studio.api.uploads import open_file_store
from h3_studio.booking import ZeroGpuExecutor
from h3_studio.service.generation import GenerationService
from h3_studio.service.storage import FileStore
from h3_studio.ui.page import add_page, make_page_routes, make_theme
from h3_studio.workers.executor import Executor
from h3_studio.workers.local import LocalExecutor
from h3_studio.workers.ray_cluster import connect_to_ray
from h3_studio.workers.spaces_compat import is_zerogpu


def build_app(model: Model, file_store: FileStore, executor: Executor | None = None) -> gr.Blocks:
    """Return the app, whose jobs have started. `app.service.jobs.close()` stops them."""
    executor = executor or (ZeroGpuExecutor(model) if is_zerogpu() else LocalExecutor(model))
    service = GenerationService(model, file_store, executor)
    with UploadsOnlyBlocks(file_store).queue(api_open=False) as app:
        job_events = JobEvents(app, service)
        add_endpoints(service, job_events)  # first: Gradio would assign the endpoints' names to the page's handlers
        with gr.Tab("Studio") if model.settings.debug else nullcontext():
            add_page(model)
        add_admin_tabs(model, executor)
    app.extra_routes += make_page_routes(app, service)
    if model.settings.api_key:
        app.extra_middleware.append(Middleware(ApiKeyMiddleware, model.settings.api_key))
    app.extra_middleware.append(Middleware(GradioRoutesMiddleware, app, service, job_events))
    if not is_zerogpu():
        app.extra_routes += make_rest_routes(service)
    app.service = service
    service.jobs.start()
    return app


def serve(model: Model, host: str | None = None, port: int | None = None, worker_count: int | None = None) -> None:
    """Serve until SIGINT, SIGTERM or SIGHUP. Then delete all uploads and results, except those of /v1/videos jobs."""
    settings = model.settings
    launch_options = {
        "server_name": host,
        "server_port": port,
        "max_file_size": settings.max_upload_mb * 2**20,
        "run_history": False,
        "enable_monitoring": False,
        "ssr_mode": False,
        "state_session_capacity": 100,  # the browser holds the page's state, so a session can be evicted at any time
        "mcp_server": True,
        "footer_links": ["api"],
        "prevent_thread_lock": True,
        "theme": make_theme(),
        **get_launch_overrides(settings),
    }
    # A ZeroGPU job needs its request's token, so it cannot be recovered after a restart.
    server_name = None if is_zerogpu() else str(port or os.environ.get("GRADIO_SERVER_PORT") or "default")
    with ExitStack() as stack:
        executor = _start_ray_executor(model, worker_count, stack) if worker_count else None
        app = build_app(model, stack.enter_context(open_file_store(settings, server_name)), executor)
        stack.enter_context(closing(app.service.jobs))
        _install_signal_handlers()
        preload_event_imports()
        app.service.warm_up()
        try:
            app.launch(**launch_options)
        except OSError as error:
            raise InputError("The server cannot listen on that address and port; choose another --port.") from error
        try:
            check_uploads_only_guard(app)
        except H3Error:
            app.close()
            raise
        app.block_thread()


def _start_ray_executor(model: Model, worker_count: int, stack: ExitStack) -> Executor:
    if is_zerogpu():
        raise InputError("--workers is for your own GPUs; ZeroGPU assigns a worker to each request itself.")
    stack.enter_context(connect_to_ray())
    from h3_studio.workers.ray_executor import RayExecutor

    return stack.enter_context(closing(RayExecutor(model, worker_count)))


def _install_signal_handlers() -> None:
    """Treat SIGTERM and SIGHUP like Ctrl-C, except in a forked worker. A signal that nohup ignores stays ignored."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
            os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))
