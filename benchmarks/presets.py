"""The built-in presets from prompt to finished mp4, in process and through a server's job API."""

import json
import time
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

import h3_core
from benchmarks import adapters
from benchmarks.end_to_end import RequestCase, measure_request, plan_case, release_device_memory
from benchmarks.load import run_server
from h3_engine.planning.preset_file import BUILT_IN_FILE

_STEP_CACHE_PROBE = {"steps": 3, "computed_steps": [0, 1]}  # the first step also embeds the sequence
_WARM_UP_CANVAS = "256x256"
_POLL_SECONDS, _SERVER_TIMEOUT_SECONDS = 0.02, 1800


def use_benchmark_presets(model: h3_core.Model, directory: Path, lora_rank: int) -> h3_core.Model:
    """Return `model` with the built-in presets, and a short one that probes the step cache.

    Except on the released checkpoint, their LoRAs are random, with the published shapes. The miniature has no pixel
    head and no published AdaLN table.
    """
    if not (path := directory / "presets.toml").exists():
        config, kind = model.checkpoint.configs["transformer"], model.checkpoint.kind
        built_in = tomllib.loads(BUILT_IN_FILE.read_text())
        tables = {name: built_in[name]["fl2va"] for name in ("instant", "fast", "turbo")}
        if kind != "released":
            turbo_path = adapters.write_random_adapter(directory / "turbo.safetensors", config, lora_rank)
            pi_h3: dict[str, Any] = {"lora": str(turbo_path), "decoder": "full"}
            if kind == "random":
                pi_h3 = {"lora": str(adapters.write_random_pi_h3_adapter(directory / "pi-h3.safetensors", config))}
            for name in ("instant", "fast"):
                del tables[name]["latent_lora"]
                tables[name] |= pi_h3
            tables["turbo"]["lora"] = str(turbo_path)
        lines = ["version = 1"]
        for name, table in (tables | {"probe": _STEP_CACHE_PROBE}).items():
            lines += [f"[{name}.fl2va]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
        path.write_text("\n".join(lines))
    return replace(model, settings=replace(model.settings, presets=path))


def measure_preset(model: h3_core.Model, case: RequestCase, directory: Path) -> dict[str, Any]:
    """Time `case` with its LoRA on the device. A request of a few seconds also warms up at its own size."""
    is_short = case.preset == "instant" or model.checkpoint.kind == "miniature"
    measure_request(model, case if is_short else replace(case, canvas=_WARM_UP_CANVAS, duration=2), directory)
    return measure_request(model, case, directory)


def measure_step_cache(model: h3_core.Model, case: RequestCase, directory: Path) -> dict[str, Any]:
    """Calculate `quality` with and without its step cache from a request with one step of each kind."""
    probe = measure_preset(model, replace(case, preset="probe", step_cache=True), directory)
    _, computed_seconds, cached_seconds = probe["step_seconds"]
    plan = plan_case(model, replace(case, preset="quality", step_cache=True), directory)
    plain = probe["seconds"] - cached_seconds + (plan.sampling.steps - 2) * computed_seconds
    cached = plain - len(plan.sampling.cached_steps) * (computed_seconds - cached_seconds)
    return {"seconds": round(cached, 2), "plain_seconds": round(plain, 2), "probe": probe}


def measure_api_requests(
    model: h3_core.Model, cases: Iterable[RequestCase], directory: Path
) -> Iterator[dict[str, Any]]:
    """Time each case on one new `h3 serve`, after a warm-up request."""
    release_device_memory(model)
    settings = model.settings
    variables = {"H3_MODEL_REPO": settings.model_repo, "H3_QUANT": settings.quant, "H3_PRESETS": str(settings.presets)}
    headers = {"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {}
    with (
        run_server(variables, _SERVER_TIMEOUT_SECONDS, log_path=directory / "server.log") as (url, _pid),
        httpx.Client(base_url=url, headers=headers, timeout=_SERVER_TIMEOUT_SECONDS, trust_env=False) as client,
    ):
        for case in cases:
            _time_api_request(client, plan_case(model, case, directory).request)
            seconds = _time_api_request(client, (plan := plan_case(model, case, directory)).request)
            yield {"case": case.name, "task": plan.mode, "steps": plan.sampling.steps, "seconds": round(seconds, 2)}


def _time_api_request(client: httpx.Client, request: h3_core.Request) -> float:
    """Return the seconds from the POST until the mp4 is downloaded."""
    fields = {name: getattr(request, name) for name in ("prompt", "canvas", "duration", "preset")}
    files = {"input_reference": ("image.png", Path(request.first_frame).read_bytes())} if request.first_frame else None
    started = time.perf_counter()
    response = client.post("/v1/videos", data=fields, files=files) if files else client.post("/v1/videos", json=fields)
    video = response.raise_for_status().json()
    while video["status"] in ("queued", "in_progress"):
        time.sleep(_POLL_SECONDS)
        video = client.get(f"/v1/videos/{video['id']}").raise_for_status().json()
    if video["error"]:
        raise h3_core.H3Error(f"The request to the server failed: {video['error']['message']}")
    client.get(f"/v1/videos/{video['id']}/content").raise_for_status()
    seconds = time.perf_counter() - started
    client.delete(f"/v1/videos/{video['id']}").raise_for_status()
    return seconds
