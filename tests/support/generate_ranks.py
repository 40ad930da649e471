"""Scenarios for `h3 generate` on two gloo ranks. As a torchrun script, it runs them all and records the results.

Starting a rank is most of the cost, so one job runs every scenario, and ends with the one in which a rank is killed.
"""

import io
import json
import os
import signal
import sys
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch

import h3_aoti
import h3_core
from h3_engine.distributed.env import get_rank
from h3_engine.distributed.group import open_process_group
from h3_engine.kernels.reference.attention import make_attention_metadata
from h3_engine.model.block import Block
from h3_engine.pipeline import stages
from h3_engine.sampling import denoise
from h3_engine.sampling.sequence_parallel import make_parallel_context
from h3_engine.settings import Precision
from h3_engine.vae.decoder import FullDecoder
from h3_engine.vae.parallel_decoder import iter_decoded_frames_parallel
from h3_engine.weights.configs import apply_defaults, get_test_configs
from h3_studio.cli import main

SMALL_FLAGS = "--canvas 64x32 --duration 2 --steps 2"
CASES = {
    "unseeded": f"{SMALL_FLAGS} --upsample --variations 2",
    "keyframes": f"{SMALL_FLAGS} --seed 1 --first-frame ../a.png --keyframe 1=../a.png --lora ../a.safetensors:0.5",
    "references": f"{SMALL_FLAGS} --seed 2 --ref ../a.png --ref ../a.mp4",
    "windows": "--canvas 32x32 --duration 4 --steps 1 --seed 3 --window-prompt Dusk. --extend ../a.mp4",
    "retake": "--steps 2 --seed 4 --source ../a.mp4 --retake 0.8-1.5",
    "new-sound": "--steps 1 --seed 5 --source ../a.mp4 --new-sound",
    "sparse-int8": "--canvas 256x128 --duration 2 --seed 6 --preset sparse",
}

_load_cached_model = cache(h3_core.load)


def run_generate(arguments, directory, precision="fp32"):
    """Run `h3 generate --json` in this process, on a model that is loaded once per precision."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        chdir(directory),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        patch.dict(os.environ, H3_QUANT=precision),
        patch.object(h3_core, "load", lambda settings, **_: _load_cached_model(settings)),
        patch.object(denoise, "SPARSE_MIN_SEQ_LEN", 0),
    ):
        exit_code = main(["generate", *arguments.split(), "--json"])
    reports = list(map(json.loads, stdout.getvalue().splitlines()))
    return {"exit_code": exit_code, "reports": reports, "stderr": stderr.getvalue()}


def run_case(name, directory, extra_arguments=""):
    arguments = f"{name} {CASES[name]} -o {name}.mp4 --save-latents {name}.latents {extra_arguments}"
    return run_generate(arguments, directory, "int8" if "int8" in name else "fp32")


def compare_uneven_attention():
    """Return whether attention with 3 heads and 7 tokens on two ranks equals that of one process."""
    config = apply_defaults("transformer", get_test_configs()["transformer"]) | {"num_attention_heads": 3}
    block, generator = Block(config, Precision.BF16), torch.Generator().manual_seed(0)
    block.norm_q = block.norm_k = torch.nn.Parameter(torch.ones(32), requires_grad=False)
    qkv, cos, sin = (torch.randn(7, size, generator=generator).bfloat16() for size in (3 * 3 * 32, 12, 12))
    metadata, local_tokens = make_attention_metadata(7, 7, 1.0, "cpu"), [slice(0, 4), slice(4, 7)][get_rank()]
    actual = make_parallel_context().attention_fn(block, qkv[local_tokens], cos, sin, metadata)
    return torch.equal(actual, block.attend(qkv, cos, sin, metadata)[local_tokens])


@torch.no_grad()
def measure_parallel_decoding_errors(model):
    decoder = FullDecoder(model.engine.weights.components["vae"])
    latents = torch.randn(1, 24, 17, 2, 4, generator=torch.Generator().manual_seed(0))
    chunks = list(iter_decoded_frames_parallel(decoder, latents))
    pairs = zip(chunks, decoder.iter_frames(latents), strict=False)
    return [float((actual - expected).abs().max()) for actual, expected in pairs]


def run_with_patched_blocks(model, directory):
    """Generate through h3_aoti's real dispatch, which falls back before it needs a compiled archive."""
    stack, state = model.stacks[0], h3_aoti.State(key="key")
    with ExitStack() as patches:
        patches.enter_context(patch.dict(h3_aoti._states, {stack.blocks[0]: state}))
        for block in stack.blocks:
            forward = h3_aoti._CompiledForward(block, block.forward, None, stack.name, False, True, state)
            patches.enter_context(patch.object(block, "forward", forward))
        return run_generate("Snow. --canvas 32x32 --duration 2 --steps 1 -o package.mp4", directory)


def run_with_killed_rank(directory):
    """Generate two windows, kill rank 1 as the second starts, and return the exit code."""
    original_denoise = stages.denoise

    def kill_or_denoise(engine, task, *args):
        if task.window.start and get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return original_denoise(engine, task, *args)

    arguments = "generate Dawn. --canvas 32x32 --duration 8 --steps 1 --window-prompt Dusk. -o killed.mp4 --json"
    with chdir(directory), patch.object(stages, "denoise", kill_or_denoise):
        return main(arguments.split())


def run_scenarios(directory):
    token_counts, results = [], {}
    model = _load_cached_model(h3_core.read_settings())
    block = model.engine.weights.components["transformer"].blocks[0]
    with block.register_forward_pre_hook(lambda _, inputs: token_counts.append(len(inputs[0]))):
        for name in CASES:
            token_counts.clear()
            results[name] = run_case(name, directory) | {"token_counts": token_counts[:1]}
        token_counts.clear()
        model.engine.sequence_parallel = False  # as on a newly loaded model
        results["batch"] = run_generate("--batch batch.jsonl", directory) | {"forward_count": len(token_counts)}
    results["dry_run"] = run_generate("Snow. --dry-run", directory)
    results["package"] = run_with_patched_blocks(model, directory)
    results["uneven_attention_matches"] = compare_uneven_attention()
    results["decoding_errors"] = measure_parallel_decoding_errors(model)
    (directory.parent / f"rank-{get_rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    with open_process_group():
        run_scenarios(Path(sys.argv[1]))
        sys.exit(run_with_killed_rank(Path(sys.argv[1])))
