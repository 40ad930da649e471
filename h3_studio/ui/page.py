"""The page: one Gradio component, in which the scripts in static/ render the studio."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from h3_core import Model
from h3_engine import limits
from h3_engine.errors import H3Error
from h3_engine.output.report import TEST_MODEL_NOTICES
from h3_engine.planning.addons import is_addon_available
from h3_engine.planning.presets import get_preset_summaries
from h3_engine.planning.stream import get_unavailable_reason
from h3_engine.schema.resolution import parse_canvas
from h3_studio.api.auth import is_cross_site
from h3_studio.api.gradio_compat import bind_http_request
from h3_studio.api.gradio_routes import read_json_object
from h3_studio.api.http_errors import make_error_response
from h3_studio.service.generation import GenerationService
from h3_studio.ui.controls import CONTROLS, serialize_controls
from h3_studio.ui.examples import get_example_names, get_example_prompt
from h3_studio.ui.handlers import PageHandlers

STATIC_DIRECTORY = Path(__file__).with_name("static")

# By aspect ratio: the small and the full size.
_CLIP_CANVASES = {
    "16:9": ("960x544", "1344x768"),
    "9:16": ("544x960", "768x1344"),
    "1:1": ("544x544", "768x768"),
    "4:3": ("768x576", "1024x768"),
    "3:4": ("576x768", "768x1024"),
    "21:9": ("1152x512", "1536x672"),
}
_STREAM_CANVASES = {"16:9": ("832x448", "1344x768"), "9:16": ("448x832", "768x1344"), "1:1": ("608x608", "768x768")}
_MINIATURE_CANVASES = {"3:2": ("96x64", "192x128"), "2:3": ("64x96", "128x192"), "1:1": ("64x64", "128x128")}
_MINIATURE_CAPABILITIES = (
    "It knows one thing: a red, green, blue, yellow, cyan or magenta ball or square that bounces to the left, "
    "to the right or on the spot. A stream keeps its first subject."
)
_PROMPT_EXAMPLE = 'A baker lifts a loaf and says "Still hot." Music: slow piano.'
_MINIATURE_PROMPT_EXAMPLE = "A green square bounces to the left."


def make_theme() -> gr.Theme:
    """System fonts avoid requests to other hosts."""
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    return gr.themes.Default(primary_hue="orange", neutral_hue="zinc", **fonts)


def make_page_routes(app: gr.Blocks, service: GenerationService) -> list[BaseRoute]:
    """Return the routes of the page's scripts, and of the handlers that they call."""
    handlers = PageHandlers(service)

    async def handle_request(request: Request) -> Response:
        try:
            if is_cross_site(request):
                raise H3Error("Only the page itself may call this route.", code="cross_site_request")
            data = await read_json_object(request)
        except H3Error as error:
            return make_error_response(error)
        handle_call = bind_http_request(handlers.handle_call, app, request)
        return JSONResponse(await handle_call(request.path_params["name"], data))

    return [
        Route("/studio/calls/{name}", handle_request, methods=["POST"]),
        Mount(get_static_url(), StaticFiles(directory=STATIC_DIRECTORY)),
    ]


def add_page(model: Model) -> None:
    """Add the page to the current `gr.Blocks`."""
    config = json.dumps(_make_config(model))
    script = f"""
        const base = window.gradio_config.root + {json.dumps(get_static_url())};
        const link = Object.assign(document.createElement("link"), {{ rel: "stylesheet", href: base + "/style.css" }});
        const styled = new Promise((resolve) => document.head.append(Object.assign(link, {{ onload: resolve }})));
        Promise.all([import(base + "/main.js"), styled])
            .then(([{{ startPage }}]) => startPage(element.querySelector("#studio"), {config}));
    """
    gr.HTML('<div id="studio"></div>', elem_id="page", apply_default_css=False, js_on_load=script)


@cache
def get_static_url() -> str:
    """The URL contains a hash of the files, so that a browser never mixes cached scripts with newer ones."""
    content = b"".join(path.read_bytes() for path in sorted(STATIC_DIRECTORY.iterdir()))
    return f"/studio/{hashlib.sha256(content).hexdigest()[:12]}"


def _make_config(model: Model) -> dict[str, Any]:
    checkpoint, settings = model.checkpoint, model.settings
    is_miniature = checkpoint.kind == "miniature"
    controls = {tab: serialize_controls(tab_controls) for tab, tab_controls in CONTROLS.items()}
    example = _MINIATURE_PROMPT_EXAMPLE if is_miniature else _PROMPT_EXAMPLE
    controls["clip"]["prompt"]["placeholder"] = f"What is seen and heard? For example: {example}"
    if not is_addon_available("upscaler", checkpoint, settings):
        del controls["clip"]["upscale"]
        controls["clip"]["action"]["choices"] = [
            each for each in CONTROLS["clip"]["action"].choices if each[0] != "upscale"
        ]
    notice = TEST_MODEL_NOTICES.get(checkpoint.kind)
    capabilities = _MINIATURE_CAPABILITIES if is_miniature else "Its clips do not show what you ask for."
    canvases = {"clip": _CLIP_CANVASES, "storyboard": _CLIP_CANVASES, "stream": _STREAM_CANVASES}
    preset_summaries = get_preset_summaries(checkpoint, settings)
    discussions_url = settings.space_id and f"https://huggingface.co/spaces/{settings.space_id}/discussions"
    return {
        "controls": controls,
        "canvases": {
            tab: _serialize_canvases(_MINIATURE_CANVASES if is_miniature else sizes) for tab, sizes in canvases.items()
        },
        "presets": list(preset_summaries.items()),  # the default first
        "examples": {name: get_example_prompt(name) for name in get_example_names(checkpoint.kind)},
        "minSeconds": limits.MIN_SECONDS,
        "maxSeconds": limits.MAX_SECONDS,
        "maxTakes": limits.MAX_TAKES,
        "maxUploadMb": settings.max_upload_mb,
        "keepTime": f"{max(1, round(settings.keep_seconds / 60))} min",
        "modelNotice": notice and f"{notice} {capabilities}",
        "streamUnavailableReason": get_unavailable_reason(checkpoint, settings),
        "termsUrl": settings.terms_url,
        "reportUrl": settings.report_url or discussions_url,
    }


def _serialize_canvases(canvases: dict[str, tuple[str, str]]) -> list[dict[str, Any]]:
    sizes = {label: parse_canvas(full_size)[0] for label, (_, full_size) in canvases.items()}
    return [
        {"label": label, "sizes": canvases[label], "ratio": width / height} for label, (width, height) in sizes.items()
    ]
