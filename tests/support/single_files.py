"""Writes the test checkpoint as ComfyUI's single files. The layouts are implemented independently of the loader.

Quantized layers are written, and read back as the expected values, by comfy-kitchen.
"""

import json
import math
import re
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save, save_file

from h3_engine.settings import COMFY_RELEASE
from h3_engine.weights.configs import get_test_configs
from h3_engine.weights.single_file.file import RELEASE_FILES
from tests.support.checkpoints import get_miniature_directory
from tests.support.lora_files import get_native_name, get_reference_transformer
from tests.support.stores import load_released_tensors

TABLE_NAME = "adaln_t_table"
GRID = torch.linspace(0, 1, 1025)
# The layers that Comfy-Org's files quantize.
QUANTIZED_LAYERS = r"(blocks|model\.layers|decoder\.transformer_blocks)\.\d+\.(attn|self_attn|mlp|ff)\.\w+"
_VAE_RENAMES = {
    "down_blocks": "down",
    "resnets": "block",
    "downsamplers.0": "downsample",
    "conv_shortcut": "nin_shortcut",
    "decoder.proj_in": "decoder.x_embedder",
    "to_out.0": "to_out",
    "ff.net.0.proj": "ff.w1",
    "ff.net.2": "ff.w2",
}


def load_test_tensors(component):
    return load_released_tensors(get_miniature_directory(), component)


def is_adaln_layer(name):
    return name.endswith(("adaln_proj.linear", "norm_out.linear"))


def fit_table(embeddings, signs=1):
    """Return (table, basis, mean) for which `table @ basis + mean` is the best rank-8 fit of `embeddings`."""
    embeddings = embeddings.double()
    mean = embeddings.mean(0)
    basis = torch.linalg.svd(embeddings - mean, full_matrices=False).Vh[:8] * torch.tensor(signs).reshape(-1, 1)
    return ((embeddings - mean) @ basis.T).float(), basis.float(), mean.float()


def prune_tensors(tensors):
    """Return a transformer's released `tensors` with a table in place of the time embedder."""
    pruned = {name: tensor for name, tensor in tensors.items() if not name.startswith("time_embedder.")}
    hidden = get_reference_transformer().time_proj(GRID)
    for layer in ("time_embedder.linear_1", "time_embedder.linear_2"):
        hidden = F.silu(F.linear(hidden, tensors[f"{layer}.weight"], tensors[f"{layer}.bias"]))
    pruned[TABLE_NAME], basis, mean = fit_table(hidden)
    for layer in filter(is_adaln_layer, {name.rpartition(".")[0] for name in tensors}):
        weight = tensors[f"{layer}.weight"]
        pruned[f"{layer}.weight"], pruned[f"{layer}.bias"] = weight @ basis.T, tensors[f"{layer}.bias"] + weight @ mean
    return pruned


@cache
def get_published_table(transformer):
    return prune_tensors(load_test_tensors(transformer))[TABLE_NAME]


def publish_tables(hub):
    """Serve the test checkpoint's tables where the published ones are."""
    tables = {name: {TABLE_NAME: get_published_table(name)} for name in ("transformer", "transformer_ref")}
    return hub.add_repo(COMFY_RELEASE, {RELEASE_FILES[name]: save(content) for name, content in tables.items()})


def read_table(table, timesteps):
    return torch.tensor(np.stack([np.interp(timesteps, GRID, column) for column in table.T], 1), dtype=torch.float32)


@contextmanager
def hook_linears(transformer, compute_output):
    """Replace the output of each linear of diffusers' `transformer`.

    `compute_output(name, input, output, arguments)` also receives the keyword arguments of the forward pass.
    """
    arguments = {}
    with ExitStack() as stack:
        stack.enter_context(
            transformer.register_forward_pre_hook(lambda _, __, values: arguments.update(values), with_kwargs=True)
        )
        for name, module in transformer.named_modules():
            if isinstance(module, torch.nn.Linear):
                hook = lambda _, inputs, output, name=name: compute_output(name, inputs[0], output, arguments)  # noqa: E731
                stack.enter_context(module.register_forward_hook(hook))
        yield


def load_pruned_reference(transformer, pruned):
    """Return a context in which diffusers' `transformer` has the AdaLN layers and the table of `pruned`."""

    def compute_output(name, _, output, arguments):
        if not is_adaln_layer(name):
            return output
        coordinates = read_table(pruned[TABLE_NAME], arguments["timestep"])
        return F.linear(coordinates, pruned[f"{name}.weight"], pruned[f"{name}.bias"])

    return hook_linears(transformer, compute_output)


def _fuse_qkv(tensors, fused_name, group_count):
    for name in [name for name in tensors if ".to_q." in name]:
        parts = [tensors.pop(name.replace("to_q", f"to_{letter}")).chunk(group_count) for letter in "qkv"]
        tensors[name.replace("to_q", fused_name)] = torch.cat([x for group in zip(*parts, strict=True) for x in group])


def to_native_tensors(component, tensors, is_interleaved=False):
    """Return the released `tensors` of `component` as its single file holds them."""
    config, native = get_test_configs()[component], {}
    for name, tensor in tensors.items():
        if ".ff.net.0.proj." in name:
            tensor = torch.cat(tensor.chunk(2)[::-1])
        if component == "text_encoder":
            if re.match(r"lm_head|model\.language_model\.(norm|layers\.50)\.", name):
                continue
            name = name.replace("model.visual", "visual").replace(".language_model", "")
        elif component == "vae":
            for released, renamed in _VAE_RENAMES.items():
                name = name.replace(released, renamed)
        elif name.endswith(".weight_v"):
            name, tensor = name[:-2], tensors[f"{name[:-1]}g"] * tensor / tensor.norm(dim=(1, 2), keepdim=True)
        elif component != "audio_vae" and name != TABLE_NAME:
            layer, _, kind = name.rpartition(".")
            layer = re.sub(r"norm_([qk])$", r"\1_norm", get_native_name(layer))
            name = f"{layer.replace('norm_out.norm', 'final_layer.norm')}.{kind}"
        if not name.endswith(".weight_g"):
            native[name] = tensor
    if component.endswith("vae"):
        native |= {key: torch.tensor(config[key]) for key in ("latents_mean", "latents_std")}
    if component == "vae":
        _fuse_qkv(native, "to_qkv", config["decoder_num_attention_heads"])
        native["decoder.mask_token"] = torch.zeros(1, 1, 64)
    if component.startswith("transformer"):
        _fuse_qkv(native, "qkv_proj", config["num_attention_heads"] if is_interleaved else 1)
        native["rope.inv_freq"] = 1e4 ** -(torch.arange(config["rope_freq_dim"]) / config["rope_freq_dim"])
    return native


def encode_format(**options):
    return torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8)


def quantize_weight(weight, number_format):
    """Return the layer's tensors by suffix, and the weight that comfy-kitchen reads back from them."""
    from comfy_kitchen.backends.eager import quantization as kitchen

    if number_format == "int8":
        group_size = 4 ** int(math.log2(math.gcd(weight.shape[1], 256)) // 2)
        codes, scale = kitchen.quantize_int8_convrot_weight(weight, group_size)
        options = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": group_size}
        tensors, restored = {"weight_scale": scale}, kitchen.dequantize_int8_convrot_weight(codes, scale, group_size)
    elif number_format == "unrotated int8":
        codes, scale = kitchen.quantize_int8_rowwise(weight)
        options = {"format": "int8_tensorwise"}
        tensors, restored = {"weight_scale": scale}, kitchen.dequantize_int8_simple(codes, scale)
    elif number_format == "fp8":
        codes = kitchen.quantize_per_tensor_fp8(weight, scale := weight.abs().max() / 448)
        options, tensors = {"format": "float8_e4m3fn"}, {"weight_scale": scale, "input_scale": torch.tensor(0.5)}
        restored = kitchen.dequantize_per_tensor_fp8(codes, scale, torch.float32)
    else:  # with AWQ's scale on the input
        input_scale = torch.linspace(0.5, 2, weight.shape[1])
        tensor_scale = (weight / input_scale).abs().max() / (448 * 6)
        codes, scale = kitchen.quantize_nvfp4(weight / input_scale, tensor_scale)
        options = {"format": "nvfp4", "full_precision_matrix_mult": True}
        tensors = {"weight_scale": scale, "weight_scale_2": tensor_scale, "pre_quant_scale": input_scale}
        restored = kitchen.dequantize_nvfp4(codes, tensor_scale, scale, torch.float32) * input_scale
    return {"weight": codes, "comfy_quant": encode_format(**options), **tensors}, restored


def quantize_layers(tensors, formats):
    """Quantize the layers that match each pattern of `formats`. Return the file's tensors, and them dequantized."""
    stored, restored = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        layer = name.removesuffix(".weight")
        number_format = next((value for pattern, value in formats.items() if re.fullmatch(pattern, layer)), None)
        if number_format and tensor.ndim == 2:
            layer_tensors, restored[name] = quantize_weight(tensor, number_format)
            stored |= {f"{layer}.{suffix}": value for suffix, value in layer_tensors.items()}
    return stored, restored


def write_single_file(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    return path


@cache
def get_native_tensors(component, is_pruned=False):
    """Return the test checkpoint's `component` in float32. The result is cached, so do not modify it."""
    tensors = load_test_tensors(component)
    return to_native_tensors(component, prune_tensors(tensors) if is_pruned else tensors)


@contextmanager
def run_diffsynth_transformer(transformer, tensors):
    """Make diffusers' `transformer` return the outputs of DiffSynth's pruned transformer with native `tensors`."""
    from diffsynth.models.minimax_h3_dit_comfy import MiniMaxH3DiTComfyPruned

    config = transformer.config
    model = MiniMaxH3DiTComfyPruned(
        **{key: config[key] for key in ("num_layers", "hidden_size", "num_attention_heads", "attention_head_dim")},
        token_refiner_num_layers=config.num_refiner_layers,
        ffn_hidden_size=config.ffn_dim,
        text_dim=config.text_dim,
        adaln_out_features=18 * config.hidden_size,
        final_adaln_out_features=2 * config.hidden_size,
        rope_inv_freq_len=config.rope_freq_dim,
    )
    model.load_state_dict(tensors)

    def replace_outputs(_module, _inputs, arguments, _outputs):
        seq_len, text = len(arguments["token_tags"]), arguments["encoder_hidden_states"][0]
        video, audio = (
            torch.zeros(1, seq_len, arguments[tokens].shape[-1]).index_copy(1, arguments[indices], arguments[tokens])
            for tokens, indices in (("hidden_states", "video_indices"), ("audio_hidden_states", "audio_indices"))
        )
        positions = [{"position_ids": arguments[f"{kind}_indices"]} for kind in ("video", "audio", "text", "video")]
        lengths = [{"cu_seqlens_q": torch.tensor([0, count]), "max_seqlen_q": count} for count in (seq_len, len(text))]
        conditioning = (arguments["position_ids"][None], arguments["timestep"], arguments["timestep_indices"], None)
        outputs = model(
            video,
            audio,
            *conditioning,
            arguments["token_tags"],
            text,
            *positions,
            *lengths,
            skip_mask_out_condition=True,
        )
        return tuple(output[None] for output in outputs)

    with transformer.register_forward_hook(replace_outputs, with_kwargs=True):
        yield
