import pytest

from h3_engine.cost.work import count_work
from h3_engine.schema.request import Keyframe


@pytest.fixture
def count(plan_clip):
    return lambda **fields: count_work(plan_clip(duration=2, **fields).workloads[0])


def test_dense_clip_counts(plan_clip):
    plan = plan_clip(duration=2, canvas="512x256", first_frame="image.png")
    prompt_inputs = plan.tasks[0].prompt_inputs
    seq_len = len(prompt_inputs.token_ids) + (1 + 17) * 16 * 8 + 2 * 93  # the keyframe, 17 latent frames, the audio
    assert count_work(plan.workloads[0]) == {
        "request": 1,
        "tokens": len(prompt_inputs.token_ids),
        "vision_tokens": int(prompt_inputs.token_types.count_nonzero()),
        "clips": 1,
        "encoded_tiles": 2 * 3,
        "steps": 2,
        "row_steps": 2 * seq_len,
        "attended_pairs": 2 * seq_len**2,
        "sound": 1,
        "frames": 56,
        "video": 1,
        "decoded_tiles": 3 * 3,
    }


def test_edit_encodes_more_than_extension(count):
    assert count(source="clip.mp4", strength=1)["encoded_tiles"] > count(extend="clip.mp4")["encoded_tiles"] > 0


def test_saved_latents_are_decoded_and_not_encoded(count):
    work = count(extend="valid.latents")
    assert (work["frames"], work["encoded_tiles"]) == (56 + 51, 0)


def test_soundtrack_and_keyframe_are_encoded(count):
    assert count(soundtrack="song.wav", keyframes=[Keyframe(1, "image.png")])["clips"] == 2
