"""Finding single files, and rejecting unusable ones before anything is converted."""

import pytest
import torch

from h3_engine.errors import CheckpointError, InputError
from h3_engine.settings import COMFY_RELEASE, RELEASED, read_settings
from h3_engine.weights.configs import get_test_configs
from h3_engine.weights.conversion.converter import convert_checkpoint
from h3_engine.weights.single_file import search_paths
from h3_engine.weights.single_file.discovery import find_single_files
from h3_engine.weights.single_file.file import RELEASE_FILES
from h3_engine.weights.source import open_checkpoint
from tests.support.checkpoints import make_settings
from tests.support.disk import zero_second_half
from tests.support.single_files import encode_format, get_native_tensors, write_single_file
from tests.support.stores import open_and_convert, truncate_file

FL2VA = "minimax_h3_fl2va_pruned_bf16"


def write_transformer(directory, stem, changes=None, metadata=None):
    tensors = get_native_tensors("transformer", is_pruned=True) | (changes or {})
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    return write_single_file(directory / "diffusion_models" / f"{stem}.safetensors", tensors, metadata)


def write_w6a8_transformer(directory, stem):
    return write_transformer(directory, stem, {"blocks.0.mlp.fc1.comfy_quant": encode_format(format="w6a8_int8")})


def find_files(**fields):
    return find_single_files(make_settings(**fields), get_test_configs()).files


def find_names(**fields):
    return {name: file.name for name, file in find_files(**fields).items()}


@pytest.mark.slow
def test_search_prefers_most_accurate_published_file(tmp_path):
    models = tmp_path / "models"
    for stem in ("a_fl2va_finetune", "minimax_h3_fl2va_pruned_int8_convrot", f"h3/{FL2VA}", "minimax_h3_image"):
        write_transformer(models, stem)
    write_w6a8_transformer(models, "minimax_h3_fl2va_pruned_w6a8")
    write_single_file(models / "diffusion_models/wan.safetensors", {"blocks.0.ffn.weight": torch.ones(1)})
    (models / "diffusion_models/flux.gguf").write_bytes(b"GGUF" + bytes(20))
    write_single_file(models / "vae/renamed.safetensors", get_native_tensors("vae"))
    (models / "vae/link.safetensors").symlink_to("renamed.safetensors")
    for name in ("cycle-a", "cycle-b"):
        (models / "vae" / name).symlink_to(".")
    expected = {"transformer": f"{FL2VA}.safetensors", "vae": "link.safetensors"}
    assert find_names(comfyui_dir=tmp_path) == find_names(comfyui_dir=models) == expected

    named = models / "diffusion_models/a_fl2va_finetune.safetensors"
    assert find_names(comfyui_dir=tmp_path, transformer_file=named)["transformer"] == named.name


@pytest.mark.parametrize(
    ("config", "encoding"),
    [
        ("a:\n  base_path: ../drives/d/my models\n  unet: diffusion_models/\nempty:\n", "utf-8"),
        ("a:\n  base_path: ~/d\n  diffusion_models: |\n    missing\n    my models/diffusion_models\n", "utf-8"),
        ("a:\n  base_path: $HOME/d\n  diffusion_models: my models\n  vae:\n", "utf-8"),
        ("a:\n  diffusion_models: ../drives/d\n", "utf-16"),
        ("a:\r\n  base_path: D:\\my models\\\r\n  unet: |\r\n    .\\diffusion_models \r\n", "utf-8-sig"),
    ],
)
def test_search_follows_extra_model_paths(tmp_path, monkeypatch, config, encoding):
    monkeypatch.setenv("HOME", str(tmp_path / "drives"))
    monkeypatch.setattr(search_paths, "_WSL_MOUNT_ROOT", tmp_path / "drives")
    path = write_transformer(tmp_path / "drives/d/my models", "finetune_fl2va")
    (tmp_path / "ComfyUI/models/vae").mkdir(parents=True)
    (tmp_path / "ComfyUI/extra_model_paths.yaml").write_bytes(config.encode(encoding))
    for location in ("", "ComfyUI", "ComfyUI/models", "ComfyUI/extra_model_paths.yaml"):
        comfyui_dir = read_settings({"H3_COMFYUI_DIR": str(tmp_path / location)}).comfyui_dir
        assert find_names(comfyui_dir=comfyui_dir) == {"transformer": path.name}
    # ComfyUI finds the file, so its QKV order is known.
    assert find_names(comfyui_dir=tmp_path / "ComfyUI", transformer_file=path) == {"transformer": path.name}


@pytest.mark.parametrize(("is_default", "expected_directory"), [(True, "shared"), (False, "models")])
def test_file_in_two_directories_is_the_one_that_comfyui_loads(tmp_path, is_default, expected_directory):
    for directory in ("models", "shared"):
        write_transformer(tmp_path / directory, FL2VA)
    config_path = tmp_path / "shared_model_paths.yaml"
    config_path.write_text(f"a:\n  base_path: shared\n  is_default: {is_default}\n  unet: diffusion_models")
    file = find_files(comfyui_dir=config_path)["transformer"]
    assert file.file.location == tmp_path / expected_directory / "diffusion_models"


def test_config_is_read_once_in_a_directory_named_models(tmp_path, caplog):
    path = write_transformer(tmp_path / "shared", FL2VA)
    (config_path := tmp_path / "models/extra_model_paths.yaml").parent.mkdir()
    config_path.write_text("a:\n  unet: ../shared\nusb:\n  vae: unplugged")
    for location in (config_path.parent, config_path):
        caplog.clear()
        assert find_names(comfyui_dir=location) == {"transformer": path.name}
        assert caplog.text.count("No directory of 'usb'") == 1


def test_link_does_not_hide_published_name_and_missing_directories_are_reported(tmp_path, caplog):
    path = write_transformer(tmp_path, FL2VA)
    path.rename(path := path.with_suffix(".SFT"))
    path.with_name("a.safetensors").symlink_to(path)
    for name in ("vae", "diffusion_models/h3"):
        (tmp_path / name).symlink_to("unmounted")
    (tmp_path / "extra_model_paths.yaml").write_text("usb:\n  base_path: unplugged\n  clip: clip")
    assert find_names(comfyui_dir=tmp_path) == {"transformer": path.name}
    assert f"{tmp_path}/vae is not searched" in caplog.text
    assert f"{tmp_path}/diffusion_models/h3 is not searched" in caplog.text
    assert f"such as {tmp_path}/unplugged/clip" in caplog.text


def test_unusable_second_transformer_is_left_out_with_a_warning(tmp_path, caplog):
    write_transformer(tmp_path, FL2VA)
    write_w6a8_transformer(tmp_path, "minimax_h3_ref2va_pruned_w6a8")
    checkpoint = open_checkpoint(make_settings(comfyui_dir=tmp_path))
    assert list(checkpoint.files) == ["transformer"]
    assert "transformer_ref" not in checkpoint.configs
    assert "w6a8_int8" in caplog.text
    assert f"H3_TRANSFORMER_REF_FILE={COMFY_RELEASE}/{RELEASE_FILES['transformer_ref']}" in caplog.text


def test_fine_tune_named_as_ref2va_is_in_the_model_name_and_is_no_fl2va_candidate(tmp_path, caplog):
    settings = make_settings(comfyui_dir=tmp_path, transformer_ref_file=write_transformer(tmp_path, "finetune"))
    assert "transformer" in open_checkpoint(settings).configs
    assert not caplog.text
    write_transformer(tmp_path, FL2VA)
    assert open_checkpoint(settings).name == f"miniature with {FL2VA} and finetune"


def test_published_name_is_case_insensitive_and_preferred_to_unfinished_download(tmp_path):
    write_transformer(tmp_path, "a_fl2va_finetune")
    write_unfinished_download(tmp_path, ".aria2")
    path = write_transformer(tmp_path, "MiniMax_H3_FL2VA_pruned_int8_convrot")
    assert find_names(comfyui_dir=tmp_path) == find_names(transformer_file=path) == {"transformer": path.name}


def write_unfinished_download(directory, suffix):
    path = write_transformer(directory, FL2VA)
    if suffix == ".aria2":
        zero_second_half(path)
        path.with_name(path.name + suffix).touch()
    else:
        path.rename(path.with_name(path.name + suffix))
    return path


def make_content_writer(content):
    return lambda directory: write_transformer(directory, FL2VA).write_bytes(content)


def make_config_writer(text):
    return lambda directory: (directory / "extra_model_paths.yaml").write_text(text)


def write_gguf(directory):
    write_transformer(directory, FL2VA).rename(path := directory / "diffusion_models/MiniMax-H3-FL2VA-Q4_K_M.gguf")
    path.write_bytes(b"GGUF" + bytes(20))


def write_vae_with_other_names(directory):
    write_transformer(directory, FL2VA)
    write_single_file(directory / "vae/h3_video_vae.safetensors", {"decoder.proj_in.weight": torch.ones(1)})


def write_vae_with_other_statistics(directory):
    write_single_file(directory / "vae/a.safetensors", get_native_tensors("vae") | {"latents_std": torch.ones(24)})


@pytest.mark.parametrize(
    ("write_files", "message"),
    [
        (lambda directory: None, "has no diffusion_models"),
        (lambda directory: (directory / "vae").mkdir(), "holds no MiniMax-H3 file"),
        (lambda directory: write_w6a8_transformer(directory, "h3_fl2va"), "h3_fl2va.safetensors stores .* 'w6a8_int8'"),
        (lambda directory: truncate_file(write_transformer(directory, FL2VA)), f"{FL2VA}.safetensors is truncated"),
        (make_content_writer(b""), f"{FL2VA}.safetensors is truncated"),
        (make_content_writer((9000).to_bytes(8, "little") + b'{"a'), f"{FL2VA}.safetensors is truncated"),
        (make_content_writer(b"version https://git-lfs.github.com/spec/v1\n"), "is a Git LFS pointer"),
        (lambda directory: write_unfinished_download(directory, ".crdownload"), "crdownload is an unfinished download"),
        (lambda directory: write_unfinished_download(directory, ".aria2"), "safetensors is an unfinished download"),
        (lambda directory: write_transformer(directory, "finetune"), "finetune.safetensors says neither fl2va nor"),
        (lambda directory: [write_transformer(directory, f"{x}_fl2va") for x in "ab"], "set H3_TRANSFORMER_FILE to"),
        (make_config_writer("# only a comment"), "has no diffusion_models"),
        (make_config_writer('a:\n  base_path: "D:\\models"'), "paths.yaml is not valid YAML .* line 2"),
        (make_config_writer("base_path: a\nvae: b"), "indent base_path"),
        (make_config_writer("a:\n  vae: [b]"), r"vae in .* is \['b'\]; give a path"),
        (write_vae_with_other_names, "h3_video_vae.safetensors does not have the tensors of H3's vae"),
        (write_gguf, "Q4_K_M.gguf is a GGUF file"),
        (write_vae_with_other_statistics, "latents_std in a.safetensors differs"),
    ],
)
def test_unusable_comfyui_directory_is_rejected(tmp_path, write_files, message):
    write_files(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        find_names(comfyui_dir=tmp_path)


@pytest.mark.parametrize(
    ("stem", "changes", "metadata", "message"),
    [
        ("merged", {}, None, "merged.safetensors does not show whether its fused QKV is interleaved"),
        (FL2VA, {}, {"qkv_layout": "other"}, "does not show whether"),
        ("minimax_h3_ref2va_bf16", {}, None, "the other transformer; set H3_TRANSFORMER_REF_FILE"),
        (FL2VA, {"condition_proj.bias": None}, None, "lacks the tensor context_embedder.bias"),
        (FL2VA, {"audio_patch_proj.weight": None, "latents_std": torch.ones(1)}, None, "lacks the tensor audio_proj"),
        (FL2VA, {"blocks.0.extra": torch.ones(1)}, None, "blocks.0.extra, which would be ignored"),
        (FL2VA, {"blocks.1.norm1.weight": torch.ones(7)}, None, r"blocks.1.norm1.weight in .* the shape \[7\]"),
        (FL2VA, {"proj_in.bias": torch.ones(96)}, None, "proj_in.bias under two names"),
        (FL2VA, {"adaln_t_table": torch.ones(1, 8)}, None, r"adaln_t_table in .* has the shape \[1, 8\]"),
    ],
)
def test_unusable_named_file_is_rejected(tmp_path, stem, changes, metadata, message):
    settings = make_settings(transformer_file=write_transformer(tmp_path, stem, changes, metadata))
    with pytest.raises(CheckpointError, match=message):
        open_and_convert(settings)


def test_file_replaced_before_its_conversion_is_not_read_with_old_header(tmp_path):
    settings = make_settings(tmp_path / "cache", transformer_file=write_transformer(tmp_path, FL2VA))
    checkpoint = open_checkpoint(settings)
    write_transformer(tmp_path, FL2VA, metadata={"notes": "a longer header moves every tensor"})
    with pytest.raises(CheckpointError, match=f"{FL2VA}.safetensors was replaced"):
        convert_checkpoint(checkpoint, settings, omitted=checkpoint.configs.keys() - {"transformer"})
    assert not list(settings.cache.glob("stores/*/transformer/*.safetensors"))


def test_checkpoint_saved_by_comfyui_needs_no_qkv_layout(tmp_path):
    tensors = {f"model.diffusion_model.{name}": x for name, x in get_native_tensors("transformer").items()}
    settings = make_settings(transformer_file=write_single_file(tmp_path / "merged.safetensors", tensors))
    weight = open_checkpoint(settings).files["transformer"].read_weight("transformer_blocks.0.attn.to_k.weight")
    assert weight.values.equal(tensors["model.diffusion_model.blocks.0.attn.qkv_proj.weight"][64:128])


@pytest.mark.slow
def test_settings_that_do_not_fit_are_rejected(hub, tmp_path):
    path = write_transformer(tmp_path, FL2VA)
    vae_path = write_single_file(tmp_path / "vae.safetensors", get_native_tensors("vae"))
    for fields, message in (
        ({"model_repo": tmp_path}, "unset H3_MODEL_REPO, and set H3_COMFYUI_DIR"),
        ({"transformer_ref_file": vae_path}, "which is H3's vae; set H3_VAE_FILE to it"),
        ({"audio_vae_file": vae_path}, "which is H3's vae; set H3_VAE_FILE to it"),
        ({"vae_file": path}, "set H3_TRANSFORMER_FILE or H3_TRANSFORMER_REF_FILE to it"),
        ({"vae_file": "models/vae/a.safetensors"}, "H3_VAE_FILE is 'models/vae/a.safetensors', which is no local file"),
        ({"transformer_file": write_unfinished_download(tmp_path / "aria2", ".aria2")}, "is an unfinished download"),
        ({"model_repo": path}, "name the file with H3_TRANSFORMER_FILE"),
        ({"model_repo": open_and_convert(make_settings()), "transformer_file": path}, "is a store"),
        ({"vae_file": tmp_path / "missing.safetensors"}, "H3_VAE_FILE is .* neither a file nor"),
    ):
        with pytest.raises(CheckpointError, match=message):
            open_checkpoint(make_settings(**fields))
    with pytest.raises(InputError, match=r"H3_COMFYUI_DIR is .* not a directory"):
        read_settings({"H3_COMFYUI_DIR": str(path)})


def test_single_files_default_to_released_configs(tmp_path):
    assert read_settings({"H3_COMFYUI_DIR": str(tmp_path)}).model_repo == RELEASED


def test_zero_row_of_audio_vae_stays_zero_under_weight_norm(tmp_path):
    tensors = get_native_tensors("audio_vae")
    weight = tensors["decoder.conv_pre.weight"].index_fill(0, torch.tensor(1), 0)
    path = write_single_file(tmp_path / "audio.safetensors", tensors | {"decoder.conv_pre.weight": weight})
    file = find_files(audio_vae_file=path)["audio_vae"]
    magnitude, direction = (file.read_weight(f"decoder.conv_pre.weight_{part}").values for part in "gv")
    torch.testing.assert_close(magnitude * direction / direction.norm(dim=(1, 2), keepdim=True), weight)
