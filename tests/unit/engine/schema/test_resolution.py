import pytest
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import resolve_canvas_size
from hypothesis import given, settings
from hypothesis import strategies as st

from h3_engine.schema.resolution import (
    get_default_canvas,
    get_full_reference_size,
    get_kept_fraction,
    parse_canvas,
    shrink_to_area,
)

seeded = settings(max_examples=300, deadline=None, derandomize=True, database=None)


@st.composite
def sizes(draw, min_short_side=32, max_short_side=8000):
    short_side = draw(st.integers(min_short_side, max_short_side))
    return tuple(draw(st.permutations([short_side, draw(st.integers(short_side, 4 * short_side))])))


@pytest.mark.parametrize("text", ["960x544", "960x544 · 16:9 fast", " 960 X 544", "960\u00d7544p", "960x544."])
def test_parse_canvas_ignores_suffix(text):
    assert parse_canvas(text) == ((960, 544), [])


@seeded
@given(sizes(), sizes(1, 32))
def test_shrink_stays_within_source_and_area(source_size, grid_size):
    max_area = grid_size[0] * grid_size[1] * 32 * 32
    width, height = shrink_to_area(source_size, max_area)
    assert width % 32 == height % 32 == 0
    assert 0 < width <= source_size[0]
    assert 0 < height <= source_size[1]
    assert width * height <= max_area


@seeded
@given(sizes(360))
def test_shrink_preserves_aspect_ratio_and_area(source_size):
    width, height = size = shrink_to_area(source_size, 960 * 544)
    assert get_kept_fraction(source_size, size) > 0.94
    assert width * height > 0.7 * min(960 * 544, source_size[0] * source_size[1])


@seeded
@given(sizes(1, 32))
def test_shrink_keeps_size_that_fits(grid_size):
    size = grid_size[0] * 32, grid_size[1] * 32
    assert shrink_to_area(size, size[0] * size[1]) == shrink_to_area(size, 4096**2) == size


@seeded
@given(sizes())
def test_full_video_size_matches_diffusers(size):
    assert get_full_reference_size(size, "video") == resolve_canvas_size(*size, 32, 768, 768 * 1344)[::-1]


@seeded
@given(st.integers(1, 10**5), st.integers(1, 10**5), st.sampled_from([("released", 960 * 544), ("miniature", 96 * 64)]))
def test_default_canvas_is_valid(width, height, kind_and_area):
    kind, expected_area = kind_and_area
    canvas = get_default_canvas((width, height), kind)
    assert parse_canvas("{}x{}".format(*canvas)) == (canvas, [])
    assert canvas[0] * canvas[1] == pytest.approx(expected_area, rel=0.25)
