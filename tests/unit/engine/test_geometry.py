from h3_engine.geometry import get_replay_windows


def test_replay_windows_output_all_but_tail():
    for num_chunks in range(3, 430):
        windows = get_replay_windows(17 * num_chunks + 5)
        indices = [window.start + index for window in windows for index in window.output_range]
        assert indices == list(range(17 * num_chunks))
