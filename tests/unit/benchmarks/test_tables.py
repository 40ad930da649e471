"""The tables and targets that only a GPU run fills."""

from benchmarks.tables import _iter_turbo_rows, format_results

ENVIRONMENT = {"hardware": "H100", "software": {"torch": "2.11"}, "model": "random", "quant": "int8", "quick": False}


def test_block_targets():
    ms = {"baseline": 60, "dense": 50, "sparse": 15, "sparse_lora": 15.6, "bf16": 58, "comfy": 33, "comfy_other": 30}
    kernels = {"sparse": {"_h3_gemm_kernel_0": 8, "_h3_attend_1": 6.25, "other": 0.75}}
    block = {"case": "t2va", "rows": 37_726, "protected": 430, "ms": ms, "kernels": kernels}
    block["mma_sync_ms"] = {"comfy": 60, "sm120": 48, "sm86": 60}
    output = format_results(ENVIRONMENT | {"blocks": [block]})
    assert "| t2va | 37,726 | 430 | 60.0 | 30.0 (2.00x) | 50.0 (1.20x) | 15.0 (4.00x) |" in output
    assert "| Sparse block, 37,726 tokens | 4x | 3x or more | yes |" in output
    assert "| Dense block | 1.2x | 1.65x or more | no |" in output
    assert "| The same against comfy-kitchen's, 37,726 tokens | 2x | 1.75x or more | yes |" in output
    assert "sm120's tiles, 48.0 ms for 60.0 | 1.25x | 1.2x or more | yes |" in output
    assert "sm86's tiles, 60.0 ms for 60.0 | 1x | 1.1x or more | no |" in output
    assert "| Time outside GEMMs and attention | 5% | 10% or less | yes |" in output


def test_turbo_targets():
    request = {"rows": 37_726, "seconds": 20, "stages": {"sample": 17}, "steps": 8, "sparse_steps": 7, "layers": 50}
    block = {"rows": 37_726, "ms": {"comfy": 70, "comfy_other": 60, "dense_comfy": 120}}
    rows = list(_iter_turbo_rows({"baseline": {"seconds": 50}, "blocks": [block]}, request))
    assert rows == [
        ["turbo to mp4, 20.0 s for 50.0", "2.5x", "2.7x or more", "no"],
        ["turbo against comfy-kitchen's blocks, 20.0 s for 30.0", "1.5x", "1.5x or more", "yes"],
    ]


def test_stream_targets():
    stream = {"chunk": 0.5, "drift": 1.0, "first_picture": 2.5, "peak_gb": 70, "baseline": {"passes": 1, "decode": 1}}
    cases = ("832x448", "full", 11), ("1344x768", "full", 12), ("896x512", "tiny", 14)
    keys = "canvas", "decoder", "estimate"
    streams = [stream | {"gpu_seconds": 10} | dict(zip(keys, case, strict=True)) for case in cases]
    output = format_results(ENVIRONMENT | {"streams": streams})
    assert "| 896x512, tiny decoder | 2.000 | 0.500 (4.00x) | 34.0 | 1.0 | 2.5 | 70 |" in output
    assert "| Stream with the tiny decoder at 896x512 | 34 frames a second |" in output
    assert "| Overestimate of a stream | 10% to 40% | 0% to 30% | no |" in output
    assert "| First frame at 832x448 | 2.5 s | 2 s or less | no |" in output
    assert "| Stream peak memory at 1344x768 | 70 GB | 80 GB or less | yes |" in output


def test_decoder_targets():
    seconds = {"stock": 6.0, "light_decoder": 0.8, "pixel_head": 0.3, "tiny_decoder": 0.15, "upscaler": 0.2}
    upscaled, direct = {"seconds": 20, "gpu_seconds": 20, "estimate": 23}, {"canvas": "1920x1088", "seconds": 38}
    results = {"decoders": seconds, "upscaling": {"upscaled": upscaled, "direct": direct}}
    output = format_results(ENVIRONMENT | results | {"quick": True})
    assert "| Pixel head | 0.300 (20.00x) |" in output
    assert "| Light decoder, 0.80 s for 6.00 | 7.5x | 7x or more | yes |" in output
    assert "| 1920x1088 by upscaling, 20.0 s for 38.0 | 1.9x | 2x or more | no |" in output


def test_memory_table():
    request = {"case": "15 s", "task": "t2va", "canvas": "1344x768", "frames": 362, "steps": 1, "rows": 109_000}
    request |= {"forward": {"dense": 9.5}, "seconds": 20.0, "peak_gb": 66.0}
    output = format_results(ENVIRONMENT | {"memory": [request]})
    assert "| 15 s (t2va) | 1344x768, 362 frames, 1 step | 109,000 | 9.5 | 20.0 | 66.0 |" in output


def test_cold_start_table():
    startup = {"extra_seconds": 1.5, "kernels_compiled": 0}
    cold = {"with_package": startup, "without_package": startup, "upload": {"gigabytes": 48.0, "extra_seconds": 2.0}}
    output = format_results(ENVIRONMENT | {"cold": cold})
    assert "| Startup with a package | 1.5 | 0 |" in output
    assert "| Copying 48.0 GB to the GPU | 2.0 |  |" in output


def test_preset_targets():
    request = {"case": "instant", "task": "t2va", "canvas": "1344x768", "frames": 124, "steps": 2, "rows": 37_726}
    request |= {"seconds": 5.0, "mp4_tail": 0.3, "estimate": 5.5, "gpu_seconds": 4.4}
    forward = {"task": "t2va", "rows": 37_726, "seconds": 6.0, "peak_gb": 70}
    results = {"presets": [request], "baseline": {"seconds": 58, "stages": {"sample": 48}, "forwards": [forward]}}
    results["api"] = [request | {"seconds": 5.3}]
    results["step_cache"] = {"seconds": 60, "plain_seconds": 120, "probe": request}
    output = format_results(ENVIRONMENT | results)
    assert "| 37,726 | 22.0 | 5.00 (4.40x) | 0.30 | +25% |" in output
    assert "| instant to mp4 | 5 s | 5.17 s or less | yes |" in output
    assert "| Last frame to finished mp4, instant | 0.3 s | 0.25 s or less | no |" in output
    assert "| instant (t2va) | 22.0 | 5.30 (4.15x) |" in output
    assert "| Overestimate of the step cache | 25% to 25% | 0% to 30% | yes |" in output
    assert "| instant through the API | 5.3 s | 5.17 s or less | no |" in output
    assert "| quality with the step cache, 60.0 s for 120.0 | 2x | 1.8x or more | yes |" in output
