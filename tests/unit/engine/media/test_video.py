from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from h3_engine.errors import InputError
from h3_engine.media import containers
from h3_engine.media.probe import probe_media
from h3_engine.media.video import count_frames, estimate_frame_count, read_frames
from tests.support.media_files import (
    CORNER_COLORS,
    decode_frames_with_ffmpeg,
    make_quadrant_image,
    read_corners,
    read_frame_indices,
    run_ffmpeg,
    set_display_matrix,
    write_image,
    write_video,
)


def load_frames(path, start=0.0, max_frames=362):
    info = probe_media(path)
    return read_frames(info, start, max_frames, info.size)[0]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mp4", seconds=8, clicks_at=[1])


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
@pytest.mark.parametrize("quarter_turn", [False, True])
def test_display_matrix_matches_ffmpeg(tmp_path, quarter_turn, signs):
    path = write_video(tmp_path / "phone.mp4", seconds=0.25)
    set_display_matrix(path, *((0, *signs, 0) if quarter_turn else (signs[0], 0, 0, signs[1])))
    size = (64, 128) if quarter_turn else (128, 64)
    assert probe_media(path).size == size
    assert (
        np.abs(read_corners(load_frames(path)[0]) - read_corners(decode_frames_with_ffmpeg(path, *size)[0])).max() <= 2
    )


def test_portrait_video_is_rotated_clockwise(tmp_path):
    path = write_video(tmp_path / "phone.mp4", seconds=0.25)
    set_display_matrix(path, 0, 1, -1, 0)
    assert np.abs(read_corners(load_frames(path)[0]) - CORNER_COLORS[[2, 0, 3, 1]]).max() <= 4


@pytest.mark.parametrize("fps", [5, Fraction(24000, 1001), 24, 25, Fraction(30000, 1001), 48, 60, 120])
def test_frame_rate_conversion_matches_ffmpeg(tmp_path, fps):
    path = write_video(tmp_path / "rate.mp4", fps=fps)
    displayed, expected = (
        read_frame_indices(load_frames(path)),
        read_frame_indices(decode_frames_with_ffmpeg(path, 128, 64, "fps=24")),
    )
    assert len(displayed) == 48
    assert displayed[: len(expected)] == expected  # older versions of the program drop the last frame


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_frame_rate_uses_timestamps(tmp_path, suffix):
    times = [Fraction(i, 60) for i in range(120)] + [2 + Fraction(i, 15) for i in range(30)]
    path = write_video(tmp_path / f"screen.{suffix}", fps=15, times=times)
    displayed = read_frame_indices(load_frames(path))
    assert displayed[:94] == read_frame_indices(decode_frames_with_ffmpeg(path, 128, 64, "fps=24"))[:94]
    assert (displayed[24], displayed[72]) == (61, 135)


@pytest.mark.parametrize("start", [0, 0.125, 2.5, 5.75])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mov", "-c copy"),
        ("a.mkv", "-c copy"),
        ("a.ts", "-c copy"),
        ("a.flv", "-c copy"),
        ("offset.mkv", "-c copy -output_ts_offset 100"),
        ("fragments.mp4", "-c copy -movflags frag_keyframe+empty_moov"),
        ("live.mkv", "-c copy -live 1"),
        ("h264.avi", "-an -c:v libx264 -preset veryfast -g 24"),
        ("xvid.avi", "-an -c:v mpeg4 -bf 2 -q:v 3"),
        ("a.mpg", "-an -c:v mpeg2video -bf 2 -q:v 3"),
        ("a.wmv", "-an -q:v 3"),
    ],
)
def test_seek_is_frame_accurate_in_every_container(clip, name, options, start):
    path = clip.with_name(name)
    if not path.exists():
        run_ffmpeg("-i", clip, options, path)
    first_index = round(start * 24)
    assert read_frame_indices(load_frames(path, start)) == list(range(first_index, 192))


def test_video_without_duration_is_read(tmp_path, clip):
    path = tmp_path / "recorder.webm"
    path.write_bytes(run_ffmpeg("-i", clip, "-t 2 -c:v libvpx -deadline realtime -c:a libopus -f webm -live 1 -"))
    assert probe_media(path).duration is None
    assert estimate_frame_count(probe_media(path), 1000) == count_frames(probe_media(path), 1000)
    assert 10 < estimate_frame_count(probe_media(path), 10) < 15
    assert read_frame_indices(load_frames(path)) == list(range(48))


def test_edit_list_start_is_respected(tmp_path, clip):
    run_ffmpeg("-ss 1.5 -i", clip, "-c copy", tmp_path / "cut.mp4")
    assert read_frame_indices(load_frames(tmp_path / "cut.mp4")) == list(range(36, 192))


def test_concatenated_transport_streams_play_in_sequence(tmp_path, clip):
    (tmp_path / "joined.ts").write_bytes(2 * run_ffmpeg("-i", clip, "-an -c copy -f mpegts -"))
    assert read_frame_indices(load_frames(tmp_path / "joined.ts")) == (2 * list(range(192)))[:362]


def test_only_requested_range_is_decoded(clip, monkeypatch):
    info, decoded = probe_media(clip), []
    get_frame_duration = containers.get_frame_duration
    monkeypatch.setattr(
        containers, "get_frame_duration", lambda frame: decoded.append(frame.time) or get_frame_duration(frame)
    )
    frames, has_more = read_frames(info, 4.5, 24, (64, 32))
    assert (read_frame_indices(frames), has_more) == (list(range(108, 132)), True)
    assert 3.25 <= min(decoded) < max(decoded) < 5.6


def test_exact_length_reports_no_more_frames(clip):
    frames, has_more = read_frames(probe_media(clip), 0, 192, (64, 32))
    assert (len(frames), has_more) == (192, False)


def test_pixel_aspect_ratio_sets_display_size(tmp_path, clip):
    path = tmp_path / "anamorphic.mp4"
    run_ffmpeg("-i", clip, "-t 0.5 -vf scale=64:64,setsar=2", path)
    assert probe_media(path).size == (128, 64)
    assert read_frame_indices(load_frames(path)) == list(range(12))
    set_display_matrix(path, 0, 1, -1, 0)
    assert probe_media(path).size == (64, 128)


def test_other_aspect_ratio_is_center_cropped(clip):
    info = probe_media(clip)
    assert np.array_equal(read_frames(info, 0, 2, (64, 64))[0], load_frames(clip, max_frames=2)[:, :, 32:96])


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv422p10le"])
@pytest.mark.parametrize("levels", ["tv", "pc"])
@pytest.mark.parametrize("matrix", ["bt709", "smpte170m", "bt2020nc"])
def test_color_matrix_range_and_depth_convert_to_rgb(tmp_path, matrix, levels, pixel_format):
    path = tmp_path / "colour.mp4"
    convert = f"-vf scale=out_color_matrix={matrix.removesuffix('nc')}:out_range={levels},format={pixel_format}"
    run_ffmpeg(
        "-i", write_image(tmp_path / "a.png"), convert, f"-colorspace {matrix} -color_range {levels} -qp 0", path
    )
    assert np.abs(read_corners(load_frames(path)[0]) - CORNER_COLORS).max() <= 3


def write_wide_gamut_video(directory, pixels, transfer, primaries="bt2020", nits=203):
    """The sRGB `pixels` as a phone would record them, with white at `nits`."""
    Image.fromarray(pixels).save(directory / "a.png")
    convert = f"zscale=tin=bt709:pin=bt709:t={transfer}:p={primaries}:m=bt2020nc:r=tv:npl={nits}"
    tags = f"-color_trc {transfer} -color_primaries {primaries} -colorspace bt2020nc"
    run_ffmpeg(
        "-i", directory / "a.png", f"-vf format=gbrp,{convert},format=yuv420p10le {tags} -qp 0", directory / "wide.mp4"
    )
    return directory / "wide.mp4"


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_hdr_tone_mapping_is_close_to_ffmpeg(tmp_path, transfer):
    path = write_wide_gamut_video(tmp_path, make_quadrant_image(), transfer)
    actual = read_corners(load_frames(path)[0])
    chain = "zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,tonemap=mobius:desat=0,zscale=t=bt709"
    assert np.abs(actual - read_corners(decode_frames_with_ffmpeg(path, 128, 64, chain)[0])).max() <= 14
    assert np.abs(actual - CORNER_COLORS).max() <= 10


def test_hdr_highlights_are_not_clipped(tmp_path):
    ramp = np.broadcast_to(np.linspace(0, 255, 128).astype(np.uint8)[None, :, None], (64, 128, 3))
    steps = load_frames(write_wide_gamut_video(tmp_path, ramp.copy(), "smpte2084", nits=1000))[0, 32, ::16, 1].astype(
        int
    )
    assert (np.diff(steps) > 0).all()
    assert steps[0] == 0
    assert 240 < steps[-1] < 255


@pytest.mark.parametrize("primaries", ["bt2020", "smpte432"])
def test_wide_primaries_convert_to_bt709(tmp_path, primaries):
    path = write_wide_gamut_video(tmp_path, make_quadrant_image(), "bt709", primaries)
    assert np.abs(read_corners(load_frames(path)[0]) - CORNER_COLORS).max() <= 7


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("logo.mov", "-c:v qtrle", 0),
        ("p3.mov", "-c:v prores_ks -profile:v 4444 -vf setparams=color_primaries=smpte432", 60),
        ("vp8.webm", "-c:v libvpx -auto-alt-ref 0", 6),
        ("vp9.webm", "-vf scale=out_color_matrix=bt709 -colorspace bt709", 6),
    ],
)
def test_alpha_is_composited_on_white(tmp_path, name, options, tolerance):
    pixels = np.dstack([make_quadrant_image(), np.full((64, 128), 255, np.uint8)])
    pixels[:32, :64, 3] = 0
    Image.fromarray(pixels).save(tmp_path / "a.png")
    run_ffmpeg("-loop 1 -r 24 -i", tmp_path / "a.png", "-frames:v 3", options, tmp_path / name)
    frames = load_frames(tmp_path / name)
    assert len(frames) == 3
    assert read_corners(frames[2])[0].min() >= 250
    assert np.abs(read_corners(frames[2])[1:] - CORNER_COLORS[1:]).max() <= tolerance


@pytest.mark.parametrize("field", ["top", "bottom"])
def test_deinterlacing_matches_ffmpeg(tmp_path, field):
    path = tmp_path / "camcorder.mp4"
    moving = f"testsrc2=128x96:50:d=1,scroll=h=0.05,tinterlace=interleave_{field},setfield={field[0]}ff"
    run_ffmpeg("-f lavfi -i", moving, "-pix_fmt yuv444p -flags +ildct -crf 8 -colorspace bt709", path)
    set_display_matrix(path, -1, 0, 0, 1)
    actual = load_frames(path).astype(int)
    assert np.abs(actual - decode_frames_with_ffmpeg(path, 128, 96, "bwdif=send_frame,fps=24")).mean() < 1
    assert np.abs(actual - decode_frames_with_ffmpeg(path, 128, 96, "fps=24")).mean() > 5
    assert np.array_equal(load_frames(path, 0.5), actual[12:])


def test_unsupported_color_matrix_is_rejected(tmp_path):
    run_ffmpeg("-f lavfi -i testsrc2=64x64:d=0.1 -colorspace ycgco", tmp_path / "a.mp4")
    with pytest.raises(InputError, match=r"a\.mp4 has colours that cannot be converted"):
        load_frames(tmp_path / "a.mp4")
