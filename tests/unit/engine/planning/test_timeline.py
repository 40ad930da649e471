from h3_engine import geometry
from h3_engine.planning.timeline import split_into_windows


def test_windows_tile_any_length():
    for num_chunks in range(3, 430):
        num_frames = 17 * num_chunks + 5
        for num_prompts in {1, 2, 3, 21, 64} & set(range(1, (num_chunks - 1) // 2 + 1)):
            windows = split_into_windows(0, num_frames, num_prompts)
            assert len(windows) >= num_prompts
            assert all(56 <= window.num_frames <= 362 for window in windows)
            starts = [window.start + window.output_range.start for window in windows]
            stops = [window.start + window.output_range.stop for window in windows]
            assert [*starts, num_frames] == [0, *stops]
            assert windows[-1].audio_range.stop == geometry.count_audio_latents(num_frames)
