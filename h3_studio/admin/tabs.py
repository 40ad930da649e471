"""The Compile (AoTI), Packages and Verify tabs."""

import asyncio
import html
import os
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any

import gradio as gr

import h3_aoti
from h3_core import Model
from h3_engine.errors import H3Error
from h3_engine.settings import Settings
from h3_studio.admin.auth import require_maintainer
from h3_studio.admin.background_action import BackgroundAction
from h3_studio.admin.packages import build_package, list_packages, upload_package
from h3_studio.admin.verify_table import render_verify_table
from h3_studio.booking import VERIFY_SECONDS
from h3_studio.workers.executor import Executor

# A handler only follows its action's log, so any number may run.
_EVENT_OPTIONS: dict[str, Any] = {"concurrency_id": "admin", "concurrency_limit": None, "show_progress": "minimal"}
_PRIVATE_EVENT_OPTIONS = _EVENT_OPTIONS | {"api_visibility": "private"}


def add_admin_tabs(model: Model, executor: Executor) -> None:
    """Add the tabs to the current `gr.Blocks`, if H3_DEBUG=1."""
    settings = model.settings
    if not settings.debug:
        return

    with gr.Tab("Compile (AoTI)") as tab:
        gr.Markdown(
            "Compiles the blocks for this GPU and checks them against the uncompiled ones. The build goes on if you "
            f"leave the page. On ZeroGPU it books {h3_aoti.duration()} s on your quota."
        )
        if settings.space_id and os.environ.get("OAUTH_CLIENT_ID"):
            gr.LoginButton()
        should_upload = gr.Checkbox(False, label="Upload to H3_AOTI_REPO when it is built")
        replace = gr.Checkbox(False, label="Replace a package that was built from other code")
        with gr.Row():
            build_button = gr.Button("Build", variant="primary")
            upload_button = gr.Button("Upload the last build")
        log = _add_log("Build log")
        make_handler = partial(_make_handler, settings, BackgroundAction())
        handle_build = make_handler(partial(build_package, model, executor))
        build_button.click(handle_build, [should_upload, replace], log, api_name="compile", **_EVENT_OPTIONS)
        handle_upload = make_handler(partial(upload_package, model))
        upload_button.click(handle_upload, replace, log, api_name="upload", **_EVENT_OPTIONS)
        tab.select(make_handler(None), None, log, api_name="follow_build", **_PRIVATE_EVENT_OPTIONS)

    with gr.Tab("Packages"):
        handle_list = _make_handler(settings, BackgroundAction(), partial(list_packages, model))
        gr.Button("List packages").click(handle_list, None, _add_log("Packages"), api_name="packages", **_EVENT_OPTIONS)

    with gr.Tab("Verify") as tab:
        gr.Markdown(
            "Compares each fast setting with dense bf16 on a forward of the loaded checkpoint, video and audio apart. "
            f"On ZeroGPU it books {VERIFY_SECONDS} s on your quota."
        )
        verify_button = gr.Button("Verify", variant="primary")
        table = gr.HTML(elem_id="verify-table", min_height=60)
        make_handler = partial(_make_handler, settings, BackgroundAction())
        handle_verify = make_handler(executor.verify_accuracy, render_verify_table)
        verify_button.click(handle_verify, None, table, api_name="verify_table", **_PRIVATE_EVENT_OPTIONS)
        follow_verify = make_handler(None, render_verify_table)
        tab.select(follow_verify, None, table, api_name="follow_verify", **_PRIVATE_EVENT_OPTIONS)
        # The endpoint returns the same lines as text.
        text = gr.Textbox(label="Comparison", visible=False)
        gr.Button(visible=False).click(
            make_handler(executor.verify_accuracy), None, text, api_name="verify", **_EVENT_OPTIONS
        )


def _make_handler(
    settings: Settings,
    background: BackgroundAction,
    action: Callable[..., Iterator[str]] | None,
    render_lines: Callable[[list[str]], str] = "\n".join,
) -> Callable[..., AsyncIterator[Any]]:
    """Return a handler that authorizes the caller, starts `action` and yields its log.

    Without `action`, it yields the latest action's log, as after a reload, and nothing to an unauthorized caller.
    """

    async def handle_event(
        request: gr.Request, token: gr.OAuthToken | None, profile: gr.OAuthProfile | None, *inputs: Any
    ) -> AsyncIterator[Any]:
        is_authorized = False
        try:
            await asyncio.to_thread(require_maintainer, settings, request, token, profile)
            is_authorized = True
            if action is not None:
                background.start_action(partial(action, *inputs))
            async for lines in background.iter_log():
                yield render_lines(lines)
        except H3Error as error:
            if is_authorized or action is not None:
                raise gr.Error(html.escape(str(error), quote=False), duration=None, print_exception=False) from None

    return handle_event


def _add_log(label: str) -> gr.Code:
    return gr.Code(label=label, language=None, lines=12, interactive=False, wrap_lines=True, show_line_numbers=False)
