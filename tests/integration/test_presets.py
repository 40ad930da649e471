"""Presets on the miniature, with their LoRAs on the mock Hub."""

from dataclasses import replace

import pytest
from safetensors.torch import save

import h3_core
from benchmarks.synthetic_media import write_noise_image, write_noise_video
from h3_core import CheckpointError, InputError, Lora, Request
from h3_engine.output.report import describe_loras
from h3_engine.planning import make_plan, presets
from h3_engine.sampling import denoise
from h3_engine.sampling.params import SamplingParams
from h3_engine.schema.stream_config import FEW_STEP_KEY, STREAM_KEY, StreamConfig, serialize_stream_config
from tests.support.checkpoints import make_settings
from tests.support.generation import compute_latents_error, generate_latents, get_first_latents, have_equal_latents
from tests.support.lora_files import sample_pairs, to_state_dict, write_plain_lora
from tests.support.media_files import write_image

TURBO, FUSION = "lightx2v/Minimax-h3-Turbo", "lightx2v/Minimax-H3-Turbo-Fusion"
HUB_FILES = {  # by preset name and whether the request has references
    ("turbo", False): (TURBO, "minimax_h3_fl2v_turbo_8step_v1.2_768p_bf16.safetensors"),
    ("draft", False): (TURBO, "minimax_h3_fl2v_turbo_4step_v1.2_768p_bf16.safetensors"),
    ("turbo", True): (FUSION, "minimax_h3_ref2v_turbo_fusion_8step_v1.0.safetensors"),
    ("draft", True): (FUSION, "minimax_h3_ref2v_turbo_fusion_4step_v1.0.safetensors"),
}
DEFAULT_REQUEST = Request("A red ball.")
SMALL_REQUEST = Request("A red ball.", canvas="64x32", duration=2, steps=2, seed=7)


@pytest.fixture(scope="module")
def released(checkpoint):
    return replace(checkpoint, kind="released")


@pytest.fixture
def settings(tmp_path):
    return make_settings(tmp_path / "cache")


@pytest.fixture
def preset_hub(hub):
    repos = {TURBO: {}, FUSION: {}}
    for seed, (repo, name) in enumerate(HUB_FILES.values()):
        repos[repo][name] = save(to_state_dict(sample_pairs(seed), infix=".default"))
    for repo, files in repos.items():
        hub.add_repo(repo, files)
    return hub


def with_presets_file(settings, path, text):
    path.write_text(f"version = 1\n{text}")
    return replace(settings, presets=path)


def resolve_summary(checkpoint, settings, **fields):
    """Return the preset, its steps, whether it is sparse at int8, and whether it has a LoRA."""
    settings = replace(settings, quant="int8")
    sampling = presets.resolve_sampling(replace(DEFAULT_REQUEST, **fields), checkpoint, settings)
    return sampling.preset, sampling.steps, sampling.sparse, sampling.loras is not None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "has_references", "steps", "shift", "scale"),
    [("turbo", False, 8, 12, 1), ("draft", False, 4, 6, 8 / 4), ("turbo", True, 8, 12, 1), ("draft", True, 4, 12, 1)],
)
def test_built_in_preset_equals_explicit_lora(
    preset_hub, model, settings, tmp_path, name, has_references, steps, shift, scale
):
    request = replace(SMALL_REQUEST, references=(write_image(tmp_path / "reference.png", 64, 64),) * has_references)
    plan = h3_core.plan(replace(request, preset=name, steps=None), model.checkpoint, settings)
    repo, file = HUB_FILES[name, has_references]
    decoder = "light" if name == "draft" else "full"
    assert replace(plan.sampling, loras=None) == SamplingParams(name, steps, shift, 3, False, "euler", decoder=decoder)
    assert presets.resolve_sampling(plan.request, model.checkpoint, replace(settings, quant="int8")).sparse
    assert preset_hub.get_downloaded_paths() == [file]
    (entry,) = describe_loras(plan.sampling.loras)
    assert (entry["name"], entry["preset"]) == (f"{repo}/{file}", name)

    request = replace(request, steps=steps, loras=(Lora(plan.sampling.loras.loras[0].adapter.path, scale),))
    explicit_plan = make_plan(request, model.checkpoint, replace(model.plan(request).sampling, video_shift=shift))
    assert have_equal_latents(get_first_latents(model.run(plan)), get_first_latents(model.run(explicit_plan)))


def test_quality_downloads_nothing(preset_hub, checkpoint, released, settings):
    custom, quality = replace(released, kind="custom"), ("quality", 30, False, False)
    assert resolve_summary(checkpoint, settings) == quality
    assert resolve_summary(custom, settings) == quality
    assert resolve_summary(released, settings, preset="quality") == quality
    assert resolve_summary(released, settings, steps=13) == ("quality", 13, False, False)
    assert not presets.get_required_folds(checkpoint, settings)
    assert not presets.get_required_folds(custom, settings)
    assert not preset_hub.requests


def test_turbo_is_released_default_up_to_12_steps(preset_hub, released, settings):
    assert resolve_summary(released, settings) == ("turbo", 8, True, True)
    assert resolve_summary(released, settings, steps=12.0) == ("turbo", 12, True, True)
    assert resolve_summary(released, settings, preset="turbo", steps=20) == ("turbo", 20, True, True)


def test_preset_names_start_with_default(checkpoint, released, settings):
    assert presets.get_preset_names(released, settings) == ("turbo", "flex", "draft", "fast", "instant", "quality")
    assert all(presets.get_preset_summaries(released, settings).values())
    assert presets.get_preset_names(replace(released, kind="custom"), settings)[:2] == ("quality", "turbo")
    assert presets.get_preset_names(checkpoint, settings) == ("quality",)


def test_missing_lora_fails_only_its_preset(preset_hub, released, settings, caplog):
    turbo_repo = preset_hub.repos.pop(("model", TURBO))
    assert presets.get_required_folds(released, settings) == []
    assert "The turbo preset cannot be used" in caplog.text
    assert len(preset_hub.get_downloaded_paths()) == 2
    with pytest.raises(CheckpointError, match="The turbo preset cannot run without its LoRA"):
        presets.resolve_sampling(DEFAULT_REQUEST, released, settings)

    preset_hub.repos["model", TURBO] = turbo_repo
    sampling = presets.resolve_sampling(DEFAULT_REQUEST, released, settings)
    preset_hub.requests.clear()
    assert presets.resolve_sampling(DEFAULT_REQUEST, released, settings) == sampling
    assert not preset_hub.requests


def test_request_lora_follows_preset_lora(preset_hub, released, settings, tmp_path):
    style = Lora(write_plain_lora(tmp_path / "style.safetensors", sample_pairs(9)), 0.5)
    lora_set = presets.resolve_sampling(replace(DEFAULT_REQUEST, loras=(style,)), released, settings).loras
    assert [(lora.preset, lora.strength) for lora in lora_set.loras] == [("turbo", 1), (None, 0.5)]


def test_duplicate_of_preset_lora_is_rejected(preset_hub, released, settings):
    request = replace(DEFAULT_REQUEST, loras=(Lora("/".join(HUB_FILES["turbo", False])),))
    with pytest.raises(InputError, match="applies already"):
        presets.resolve_sampling(request, released, settings)


@pytest.mark.parametrize(
    "fields",
    [
        *[{"steps": steps} for steps in (0, 101, 8.5, float("nan"), float("inf"), True, "8", [8], 10**400)],
        *[{"preset": preset} for preset in ("fastest", "", 1, False, ["turbo"], float("nan"))],
    ],
)
def test_invalid_steps_or_preset_is_rejected(checkpoint, settings, fields):
    with pytest.raises(InputError, match=f"^{next(iter(fields))} is"):
        h3_core.plan(replace(DEFAULT_REQUEST, **fields), checkpoint, settings)


@pytest.mark.slow
def test_each_preset_key_changes_latents(tmp_path, monkeypatch):
    write_plain_lora(tmp_path / "a.safetensors", sample_pairs(1))
    write_plain_lora(tmp_path / "b.safetensors", sample_pairs(2))
    base = {"lora": '"a.safetensors"', "steps": 2}
    changes = {"lora": '"b.safetensors"', "scale": 0.5, "alpha": 8, "steps": 3, "video_shift": 2, "audio_shift": 9}
    changes |= {"attention": '"sparse"', "sampler": '"renoise"'}
    tables = {"base": base} | {key: base | {key: value} for key, value in changes.items()}
    text = "".join(
        f"[{name}.fl2va]\n" + "".join(f"{key} = {value}\n" for key, value in table.items())
        for name, table in tables.items()
    )
    settings = with_presets_file(make_settings(quant="int8"), tmp_path / "presets.toml", text)
    model = h3_core.load(settings, compiled=False)
    monkeypatch.setattr(denoise, "SPARSE_MIN_SEQ_LEN", 0)

    request = replace(SMALL_REQUEST, canvas="256x160", steps=None)
    latents = {name: generate_latents(model, replace(request, preset=name)) for name in tables}
    assert [key for key in changes if not compute_latents_error(latents[key], latents["base"]) > 1e-3] == []
    assert presets.get_preset_names(model.checkpoint, settings) == ("quality", *tables)


def test_preset_without_ref2va_table_rejects_references(checkpoint, settings, tmp_path):
    settings = with_presets_file(settings, tmp_path / "presets.toml", "[mine.fl2va]\nsteps = 2")
    request = replace(SMALL_REQUEST, preset="mine", references=(tmp_path / "reference.png",))
    with pytest.raises(InputError, match="not defined for a request with references"):
        h3_core.plan(request, checkpoint, settings)


@pytest.mark.slow
def test_load_creates_fold_for_time_embedder_preset(hub, checkpoint, settings, tmp_path):
    hub.add_repo("someone/early", {"lora.safetensors": save(to_state_dict(sample_pairs(1, time=True)))})
    text = '[early.fl2va]\nlora = "someone/early"\nsteps = 2\n[late.fl2va]\nlora = "someone/late"\nsteps = 2'
    settings = with_presets_file(settings, tmp_path / "presets.toml", text)
    request = replace(SMALL_REQUEST, preset="early")
    plan_before_load = h3_core.plan(request, checkpoint, settings)
    model = h3_core.load(settings, compiled=False)

    assert list(model.engine.weights.get_extra_folds("transformer")) == [plan_before_load.sampling.loras.fold_digest]
    with_preset, without_preset = (generate_latents(model, each) for each in (request, SMALL_REQUEST))
    assert compute_latents_error(with_preset, without_preset) > 0.05
    hub.add_repo("someone/late", {"lora.safetensors": save(to_state_dict(sample_pairs(2, time=True)))})
    with pytest.raises(InputError, match="--fold-for someone/late"):
        model.plan(replace(SMALL_REQUEST, preset="late"))


@pytest.fixture
def plan_with_trained_lora(released, settings, tmp_path):
    def plan_with_trained_lora(header_key, **fields):
        header = serialize_stream_config(StreamConfig(steps=3, video_shift=5), header_key)
        content = to_state_dict(sample_pairs(only="ff.net.2"), "transformer.")
        (path := tmp_path / "trained.safetensors").write_bytes(save(content, header))
        return h3_core.plan(Request("A fox.", canvas="64x64", loras=(Lora(path),), **fields), released, settings)

    return plan_with_trained_lora


@pytest.mark.parametrize(("fields", "steps"), [({}, 3), ({"preset": "quality", "steps": 2}, 2)])
def test_few_step_lora_replaces_turbo(plan_with_trained_lora, fields, steps):
    sampling = plan_with_trained_lora(FEW_STEP_KEY, **fields).sampling
    assert (sampling.preset, sampling.steps, sampling.sampler, sampling.video_shift) == ("quality", steps, "renoise", 5)
    assert len(sampling.loras.loras) == 1


def test_causal_lora_on_clip_gets_warning(plan_with_trained_lora):
    plan = plan_with_trained_lora(STREAM_KEY)
    assert plan.sampling.steps == 30
    assert "was trained to stream" in plan.warnings[0]


@pytest.mark.parametrize(
    ("preset", "attention", "reference", "expected_steps", "expected_ratio"),
    [
        ("plain", None, None, [1, 2, 3], 0.2),
        ("plain", None, "image", [1, 2, 3], 0.2),
        ("plain", None, "video", [2, 3], 0.2),
        ("plain", "dense", None, [], 0.2),
        ("tuned", None, "video", [], 0.1),
        ("tuned", "sparse", "video", [0, 1, 2, 3], 0.1),
    ],
)
def test_sparse_recipe(checkpoint, tmp_path, preset, attention, reference, expected_steps, expected_ratio):
    tables = {"plain": 'attention = "sparse"', "tuned": "keep_ratio = 0.1\ndense_steps = 0"}
    text = "".join(f"[{name}.{mode}]\nsteps = 4\n{tables[name]}\n" for name in tables for mode in ("fl2va", "ref2va"))
    settings = with_presets_file(make_settings(quant="int8"), tmp_path / "presets.toml", text)
    references = {
        None: lambda: (),
        "image": lambda: (write_noise_image(tmp_path / "image.png", 64, 64),),
        "video": lambda: (write_noise_video(tmp_path / "video.mp4", 64, 64, num_frames=56, with_audio=False),),
    }[reference]()
    request = replace(SMALL_REQUEST, steps=None, preset=preset, attention=attention, references=references)
    sampling = h3_core.plan(request, checkpoint, settings).sampling
    assert list(denoise.get_sparse_steps(sampling, 12_288)) == expected_steps
    assert sampling.keep_ratio == expected_ratio


def test_sparse_attention_needs_a_quantized_precision(checkpoint, settings):
    with pytest.raises(InputError, match="H3_QUANT=fp32 has only dense attention"):
        h3_core.plan(replace(SMALL_REQUEST, attention="sparse"), checkpoint, settings)
