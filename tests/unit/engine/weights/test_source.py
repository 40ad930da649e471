import shutil

import pytest
from transformers import Qwen3VLConfig

from h3_engine.errors import CheckpointError
from h3_engine.model.registry import COMPONENT_NAMES
from h3_engine.settings import RANDOM, RELEASED
from h3_engine.weights.source import open_checkpoint
from tests.support.checkpoints import get_miniature_directory, make_settings
from tests.support.hub import READ_TOKEN
from tests.support.stores import edit_json, get_weight_downloads


def test_miniature_has_h3_tokens_and_shifts(checkpoint):
    assert (checkpoint.kind, checkpoint.video_shift, checkpoint.audio_shift) == ("miniature", 12, 3)
    assert set(checkpoint.configs) == set(COMPONENT_NAMES)
    tokenizer, prompt = checkpoint.processor.tokenizer, "<d>é 猫</d><|cutoff|>"
    token_ids = tokenizer(prompt)["input_ids"]
    assert len(token_ids) == 9
    assert tokenizer.decode(token_ids) == prompt


def omit_keys(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


@pytest.mark.slow
def test_random_checkpoint_has_released_sizes(shared_data):
    random = open_checkpoint(make_settings(model_repo=RANDOM))
    released = open_checkpoint(make_settings(model_repo=shared_data / "checkpoint"))
    assert released.processor.tokenizer("<d>")["input_ids"] == [151669]
    assert (random.video_shift, random.audio_shift) == (released.video_shift, released.audio_shift)

    for name in set(COMPONENT_NAMES) - {"text_encoder"}:
        ignored = ("_diffusers_version", "latents_mean", "latents_std")
        assert omit_keys(random.configs[name], *ignored) == omit_keys(released.configs[name], *ignored)
    actual, expected = (Qwen3VLConfig.from_dict(x.configs["text_encoder"]).to_dict() for x in (random, released))
    for tower in ("text_config", "vision_config"):
        ignored = ("dtype", "bos_token_id", "eos_token_id", "model_type")
        assert omit_keys(actual[tower], *ignored) == omit_keys(expected[tower], *ignored)
    for name in ("image_processor", "video_processor"):
        assert getattr(random.processor, name).to_dict() == getattr(released.processor, name).to_dict()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: shutil.rmtree(root / "vae"), "has no vae/config.json"),
        (lambda root: [shutil.rmtree(path) for path in root.glob("transformer*")], "has no transformer/config"),
        (lambda root: (root / "audio_vae/config.json").write_text("{"), "audio_vae/config.json .* is corrupt"),
        (lambda root: (root / "scheduler/scheduler_config.json").write_text("{}"), "has no shift"),
        (lambda root: shutil.rmtree(root / "processor"), "processor/ .* is missing or corrupt"),
        (lambda root: (root / "tokenizer/tokenizer.json").write_text("{"), "missing or corrupt"),
        (lambda root: edit_json(root / "text_encoder/config.json", image_token_id=5), "special tokens"),
        (lambda root: edit_json(root / "vae/config.json", clip_length=9), "clip_length = 9"),
        (lambda root: edit_json(root / "transformer/config.json", text_dim=32), "text_dim = 32"),
        (lambda root: edit_json(root / "transformer/config.json", _class_name="Flux"), "Flux"),
        (lambda root: (root / "store.json").write_text('{"format": 0}'), "format 0"),
        (lambda root: (root / "store.json").write_text("["), "store.json .* is corrupt"),
    ],
)
def test_invalid_directory_gives_one_line_error(tmp_path, corrupt, message):
    ignore_weights = shutil.ignore_patterns("*.safetensors")
    directory = shutil.copytree(get_miniature_directory(), tmp_path / "source", ignore=ignore_weights)
    corrupt(directory)
    with pytest.raises(CheckpointError, match=message) as error:
        open_checkpoint(make_settings(model_repo=directory))
    assert "\n" not in str(error.value)
    assert str(tmp_path) not in str(error.value)


def test_missing_path_is_rejected(tmp_path):
    with pytest.raises(CheckpointError, match="neither a directory nor a Hub id"):
        open_checkpoint(make_settings(model_repo=tmp_path / "missing"))


@pytest.fixture
def open_repo(tmp_path):
    return lambda repo: open_checkpoint(make_settings(tmp_path / "cache", model_repo=repo))


def test_hub_repo_is_pinned_without_downloading_weights(hub, open_repo):
    repo = hub.add_repo(RELEASED, get_miniature_directory())
    checkpoint = open_repo(RELEASED)
    assert (checkpoint.name, checkpoint.kind, checkpoint.pin.revision) == (RELEASED, "released", repo.refs["main"])
    assert not get_weight_downloads(hub)

    new_commit = repo.commit(repo.files | {"scheduler/scheduler_config.json": b'{"shift": 7}'})
    hub.requests.clear()
    assert open_repo(RELEASED).pin == checkpoint.pin
    assert not hub.requests
    assert open_repo(f"{RELEASED}@{new_commit}").video_shift == 7


def test_private_repo_error_names_token(hub, open_repo):
    hub.add_repo("owner/private", {"README.md": b""}, private=True)
    with pytest.raises(CheckpointError, match="HF_TOKEN"):
        open_repo("owner/private")


def test_unknown_revision_is_rejected(hub, open_repo):
    hub.add_repo("owner/model", {"README.md": b""})
    with pytest.raises(CheckpointError, match="revision"):
        open_repo("owner/model@v9")


@pytest.mark.parametrize("hub_token", [READ_TOKEN])
def test_invalid_commit_is_not_pinned(hub, open_repo):
    repo = hub.add_repo("owner/private", {"README.md": b""}, private=True)
    with pytest.raises(CheckpointError, match="not MiniMax-H3"):
        open_repo("owner/private")
    repo.commit(hub.add_repo("owner/other", get_miniature_directory()).files)
    assert open_repo("owner/private").kind == "custom"
