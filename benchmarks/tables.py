"""The results of `h3 bench` as Markdown tables, and their targets on an H100."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from h3_engine.geometry import CHUNK_FRAMES

Results = Mapping[str, Any]
Row = list[object]

SPARSE_SPEEDUP_TARGETS = {19_302: 2.4, 37_726: 3.0, 104_000: 4.4}  # by sequence length
HEADLINE_SEQ_LEN = 37_726
MMA_SYNC_TARGETS = {"sm120": 1.2, "sm86": 1.1}  # speed-ups over comfy-kitchen
PRESET_SECONDS_TARGETS = {"instant": 5.17, "fast": 9.2}  # from a prompt, at 1344x768


def format_results(results: Results) -> str:
    software = ", ".join(f"{name} {version}" for name, version in sorted(results["software"].items()))
    mode = ", uncompiled" if results["quick"] else ""
    sections = [f"{results['hardware']}, {software}; {results['model']} weights at {results['quant']}{mode}."]
    formatters = {
        "blocks": _format_blocks,
        "requests": _format_requests,
        "presets": _format_presets,
        "api": _format_api_requests,
        "memory": _format_memory,
        "baseline": _format_forwards,
        "decoders": _format_decoders,
        "streams": _format_streams,
        "cold": _format_cold_start,
    }
    sections += [format_section(results) for key, format_section in formatters.items() if key in results]
    rows = [*_iter_preset_rows(results), *_iter_decoder_rows(results)]
    if not results["quick"]:  # these need compiled blocks, a baseline or calibration
        rows = [*_iter_target_rows(results), *rows, *_iter_overestimate_rows(results)]
    if rows:
        sections.append(_format_table(("Figure", "Measured", "Target", "Met"), rows))
    return "\n\n".join(sections)


def get_best_comfy_ms(ms: Mapping[str, float], prefix: str = "comfy") -> float | None:
    """Return the time of the faster comfy-kitchen variant: sparse, or with the prefix "dense_comfy", dense."""
    return min((value for name, value in ms.items() if name.startswith(prefix)), default=None)


def _format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join("" if cell is None else str(cell) for cell in line) + " |" for line in lines)


def _format_time(value: float | None, digits: int, baseline: float | None = None) -> str | None:
    """Format a time that may be missing, with its speed-up if there is a `baseline`."""
    if not value:
        return None
    return f"{value:.{digits}f}" + (f" ({baseline / value:.2f}x)" if baseline else "")


def _format_blocks(results: Results) -> str:
    def make_row(block: Results) -> Row:
        ms, baseline = block["ms"], block["ms"].get("baseline")
        cells = [_format_time(value, 1, baseline) for value in (get_best_comfy_ms(ms), ms["dense"], ms["sparse"])]
        return [block["case"], f"{block['rows']:,}", f"{block['protected']:,}", _format_time(baseline, 1), *cells]

    header = ("One block, ms", "Tokens", "Dense tokens", "Baseline", "comfy-kitchen, sparse")
    return _format_table((*header, "Ours, dense", "Ours, sparse"), map(make_row, results["blocks"]))


def _describe_request(request: Results) -> Row:
    size = f"{request['canvas']}, {request['frames']} frames, {request['steps']} step{'s' * (request['steps'] > 1)}"
    return [f"{request['case']} ({request['task']})", size, f"{request['rows']:,}"]


def _format_requests(results: Results) -> str:
    stages = {"plan": "Plan", "prompt": "Prompt", "encode": "Encode", "sample": "Sample"}
    stages |= {"decode_audio": "Decode audio", "decode_video": "Decode video"}

    def make_row(request: Results) -> Row:
        seconds = [*(request["stages"][stage] for stage in stages), request["seconds"]]
        overestimate = f"{request['estimate'] / request['gpu_seconds'] - 1:+.0%}"
        return [*_describe_request(request), *(f"{value:.2f}" for value in seconds), overestimate]

    header = ("Request, s", "Size", "Tokens", *stages.values(), "To mp4", "Estimate")
    return _format_table(header, map(make_row, results["requests"]))


def _format_presets(results: Results) -> str:
    def make_row(request: Results) -> Row:
        baseline = _get_baseline_seconds(results, request)
        seconds = _format_time(baseline, 1), _format_time(request["seconds"], 2, baseline), f"{request['mp4_tail']:.2f}"
        return [*_describe_request(request), *seconds, f"{request['estimate'] / request['gpu_seconds'] - 1:+.0%}"]

    header = ("Preset, s", "Size", "Tokens", "Baseline, as many steps", "To mp4", "After the last frame", "Estimate")
    return _format_table(header, map(make_row, results["presets"]))


def _format_api_requests(results: Results) -> str:
    def make_row(request: Results) -> Row:
        baseline = _get_baseline_seconds(results, request)
        seconds = _format_time(baseline, 1), _format_time(request["seconds"], 2, baseline)
        return [f"{request['case']} ({request['task']})", *seconds]

    header = ("Through the API, s", "Baseline, as many steps", "To the downloaded mp4")
    return _format_table(header, map(make_row, results["api"]))


def _get_baseline_seconds(results: Results, request: Results) -> float | None:
    """Return the baseline's time for the task and steps of `request`. It encodes a first frame at no cost."""
    if (baseline := results.get("baseline")) is None:
        return None
    forward = next(forward for forward in baseline["forwards"] if forward["task"] == request["task"])
    return baseline["seconds"] - baseline["stages"]["sample"] + request["steps"] * forward["seconds"]


def _format_memory(results: Results) -> str:
    rows = (
        [*_describe_request(request), request["forward"]["dense"], request["seconds"], request["peak_gb"]]
        for request in results["memory"]
    )
    return _format_table(("From an empty GPU", "Size", "Tokens", "Dense forward, s", "To mp4, s", "Peak GB"), rows)


def _format_forwards(results: Results) -> str:
    def make_row(baseline: Results) -> Row:
        requests = (request for request in results.get("requests", ()) if request["rows"] == baseline["rows"])
        ours: Results = next(requests, {"forward": {}, "peak_gb": None})
        cells = [_format_time(ours["forward"].get(kind), 2, baseline["seconds"]) for kind in ("dense", "sparse")]
        return [f"{baseline['rows']:,}", f"{baseline['seconds']:.2f}", *cells, baseline["peak_gb"], ours["peak_gb"]]

    header = ("One forward, s: tokens", "Baseline", "Ours, dense", "Ours, sparse")
    memory_header = ("Baseline's peak GB, transformer alone", "Our peak GB, whole request")
    return _format_table((*header, *memory_header), map(make_row, results["baseline"]["forwards"]))


def _format_decoders(results: Results) -> str:
    seconds = results["decoders"]
    rows: list[Row] = [["diffusers' decoder in fp16", _format_time(seconds["stock"], 3)]]
    for name in ("light_decoder", "pixel_head", "tiny_decoder"):
        rows.append([name.replace("_", " ").capitalize(), _format_time(seconds[name], 3, seconds["stock"])])
    rows.append(["Latent upscaler, to that size", _format_time(seconds["upscaler"], 3)])
    return _format_table(("One clip", "Seconds"), rows)


def _format_cold_start(results: Results) -> str:
    cold, labels = results["cold"], {"with_package": "Startup with a package", "without_package": "Startup without one"}
    rows = [[label, cold[name]["extra_seconds"], cold[name]["kernels_compiled"]] for name, label in labels.items()]
    rows.append([f"Copying {cold['upload']['gigabytes']} GB to the GPU", cold["upload"]["extra_seconds"], None])
    return _format_table(("A cold worker", "Seconds more than a warm one", "Triton kernels compiled"), rows)


def _format_streams(results: Results) -> str:
    def make_row(stream: Results) -> Row:
        baseline, ours = sum(stream.get("baseline", {}).values()), stream["chunk"]
        speed = (_format_time(baseline, 3), _format_time(ours, 3, baseline), f"{CHUNK_FRAMES / ours:.1f}")
        label = f"{stream['canvas']}, {stream['decoder']} decoder"
        return [label, *speed, stream["drift"], stream["first_picture"], stream["peak_gb"]]

    header = ("Stream", "Baseline's chunk, s", "Ours", "Frames a second", "Second half over first", "First frame, s")
    return _format_table((*header, "Peak GB"), map(make_row, results["streams"]))


def _get_overhead_fraction(kernel_ms: Mapping[str, float]) -> float:
    """Return the fraction of a block's GPU time outside the GEMM and attention kernels."""
    overhead_ms = sum(ms for name, ms in kernel_ms.items() if not name.startswith(("_h3_gemm", "_h3_attend")))
    return overhead_ms / sum(kernel_ms.values())


def _check_minimum(name: str, value: float, target: float, unit: str = "x") -> Row:
    return [name, f"{value:.4g}{unit}", f"{target:g}{unit} or more", "yes" if value >= target else "no"]


def _check_maximum(name: str, value: float, target: float, unit: str = "%") -> Row:
    return [name, f"{value:.3g}{unit}", f"{target:g}{unit} or less", "yes" if value <= target else "no"]


def _iter_turbo_rows(results: Results, request: Results) -> Iterator[Row]:
    """The baseline and comfy-kitchen are taken to have the LoRA merged, which costs them nothing."""
    ours = request["seconds"]
    if baseline := results.get("baseline", {}).get("seconds"):
        yield _check_minimum(f"turbo to mp4, {ours:.1f} s for {baseline:.1f}", baseline / ours, 2.7)
    for block in results.get("blocks", ()):
        sparse_ms, dense_ms = (get_best_comfy_ms(block["ms"], prefix) for prefix in ("comfy", "dense_comfy"))
        if block["rows"] == request["rows"] and sparse_ms and dense_ms:
            num_sparse = request["sparse_steps"]
            step_ms = num_sparse * sparse_ms + (request["steps"] - num_sparse) * dense_ms
            peer = ours - request["stages"]["sample"] + request["layers"] * step_ms / 1000
            yield _check_minimum(f"turbo against comfy-kitchen's blocks, {ours:.1f} s for {peer:.1f}", peer / ours, 1.5)


def _iter_preset_rows(results: Results) -> Iterator[Row]:
    for request in (request for request in results.get("presets", ()) if request["task"] == "t2va"):
        if target := PRESET_SECONDS_TARGETS.get(name := request["case"]):
            yield _check_maximum(f"{name} to mp4", request["seconds"], target, " s")
        else:
            yield from _iter_turbo_rows(results, request)
        yield _check_maximum(f"Last frame to finished mp4, {name}", request["mp4_tail"], 0.25, " s")
    for request in (request for request in results.get("api", ()) if request["task"] == "t2va"):
        target = PRESET_SECONDS_TARGETS[name := request["case"]]
        yield _check_maximum(f"{name} through the API", request["seconds"], target, " s")
    if step_cache := results.get("step_cache"):
        cached, plain = step_cache["seconds"], step_cache["plain_seconds"]
        yield _check_minimum(f"quality with the step cache, {cached:.1f} s for {plain:.1f}", plain / cached, 1.8)


def _iter_decoder_rows(results: Results) -> Iterator[Row]:
    if seconds := results.get("decoders"):
        light, stock = seconds["light_decoder"], seconds["stock"]
        yield _check_minimum(f"Light decoder, {light:.2f} s for {stock:.2f}", stock / light, 7)
    if upscaling := results.get("upscaling"):
        upscaled, direct = upscaling["upscaled"], upscaling["direct"]
        label = f"{direct['canvas']} by upscaling, {upscaled['seconds']:.1f} s for {direct['seconds']:.1f}"
        yield _check_minimum(label, direct["seconds"] / upscaled["seconds"], 2)
    for stream in (stream for stream in results.get("streams", ()) if stream["decoder"] == "tiny"):
        label = f"Stream with the tiny decoder at {stream['canvas']}"
        yield _check_minimum(label, CHUNK_FRAMES / stream["chunk"], 24, " frames a second")


def _iter_overestimate_rows(results: Results) -> Iterator[Row]:
    runs_by_label = {
        "a request": results.get("requests"),
        "a preset": results.get("presets"),
        "a stream": results.get("streams"),
        "the step cache": "step_cache" in results and [results["step_cache"]["probe"]],
        "upscaling": "upscaling" in results and [results["upscaling"]["upscaled"]],
    }
    for label, runs in runs_by_label.items():
        if runs:
            percentages = [100 * (run["estimate"] / run["gpu_seconds"] - 1) for run in runs]
            low, high = min(percentages), max(percentages)
            is_met = low >= 0 and high <= 30
            yield [f"Overestimate of {label}", f"{low:.0f}% to {high:.0f}%", "0% to 30%", "yes" if is_met else "no"]


def _iter_target_rows(results: Results) -> Iterator[Row]:
    for block in results.get("blocks", ()):
        ms, seq_len = block["ms"], block["rows"]
        if target := SPARSE_SPEEDUP_TARGETS.get(seq_len):
            yield _check_minimum(f"Sparse block, {seq_len:,} tokens", ms["baseline"] / ms["sparse"], target)
            if comfy_ms := get_best_comfy_ms(ms):
                yield _check_minimum(
                    f"The same against comfy-kitchen's, {seq_len:,} tokens", comfy_ms / ms["sparse"], 1.75
                )
        if mma_ms := block.get("mma_sync_ms"):
            for name, target in MMA_SYNC_TARGETS.items():
                label = f"The same on mma.sync with {name}'s tiles, {mma_ms[name]:.1f} ms for {mma_ms['comfy']:.1f}"
                yield _check_minimum(label, mma_ms["comfy"] / mma_ms[name], target)
        if seq_len == HEADLINE_SEQ_LEN:
            yield _check_minimum("Dense block", ms["baseline"] / ms["dense"], 1.65)
            if "bf16" in ms:
                yield _check_minimum("bf16 block", ms["baseline"] / ms["bf16"], 1)
            yield _check_maximum("Overhead of a rank-128 LoRA", 100 * (ms["sparse_lora"] / ms["sparse"] - 1), 8)
            if "kernels" in block:
                overhead = _get_overhead_fraction(block["kernels"]["sparse"])
                yield _check_maximum("Time outside GEMMs and attention", 100 * overhead, 10)
    if vae := results.get("autoencoder"):
        decode, encode = vae["decode"], vae["encode_video"]
        for name, times, target in (("decode", decode, 2), ("encode", encode, 1)):
            label = f"Video {name}, {times['ours']:.2f} s for {times['stock']:.2f}"
            yield _check_minimum(label, times["stock"] / times["ours"], target)
        yield _check_minimum("Decoder PSNR against diffusers in fp16", decode["psnr"], 45, " dB")
        yield _check_maximum("Encoder error", 100 * max(encode["error"], vae["encode_picture"]["error"]), 1)
    for stream in results.get("streams", ()):
        if stream["canvas"] == "832x448":
            yield _check_minimum("Stream at 832x448", CHUNK_FRAMES / stream["chunk"], 24, " frames a second")
            yield _check_maximum("First frame at 832x448", stream["first_picture"], 2, " s")
        elif stream["canvas"] == "1344x768":
            yield _check_maximum("Stream chunk at 1344x768", stream["chunk"], 2.5, " s")
            yield _check_maximum("Stream peak memory at 1344x768", stream["peak_gb"] or 0, 80, " GB")
    if requests := results.get("requests"):
        yield _check_maximum("Switching LoRAs", results["lora_switch_seconds"], 1, " s")
        preview_fraction = results["preview"]["step"] / min(requests[1]["forward"].values())
        yield _check_maximum("A preview, of a step at the default size", 100 * preview_fraction, 2)
        if "baseline" in results:
            ours, baseline = requests[0]["seconds"], results["baseline"]["seconds"]
            yield _check_minimum(f"Prompt to mp4, {ours:.1f} s for {baseline:.1f}", baseline / ours, 2.3)
