"""Converts HDR and wide-gamut pixels to SDR BT.709. Transfer functions and primaries are ITU-T H.273 codes.

FFmpeg's scaler can do this too, but it takes seconds to set up for each file, and its result is darker.
"""

from functools import cache

import numpy as np

_SRGB, _PQ, _HLG = 13, 16, 18
_BT709, _UNSPECIFIED, _BT2020, _DISPLAY_P3 = 1, 2, 9, 12
_CHROMATICITIES = {  # (x, y) of red, green and blue
    _BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    _BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    _DISPLAY_P3: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
_D65 = (0.3127, 0.3290)
_WHITE_NITS = 203  # HDR reference white
_KNEE = 0.5  # fraction of reference white above which highlights are compressed
_TABLE_SIZE = 2**16


def needs_tone_mapping(transfer: int, primaries: int) -> bool:
    return transfer in (_PQ, _HLG) or primaries in (_BT2020, _DISPLAY_P3)


def convert_to_bt709(rgb: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert uint16 RGB (height, width, 3) to uint8."""
    linear = _get_gamut_matrix(primaries) @ _get_decoding_table(transfer).take(rgb.reshape(-1, 3).T)  # (3, pixels)
    if transfer in (_PQ, _HLG):
        # One gain for all three channels keeps the hue. The curve leaves the knee at slope 1 and never reaches 1.
        max_channel = np.maximum(linear.max(axis=0), _KNEE)
        excess = max_channel - _KNEE
        linear *= (_KNEE + (1 - _KNEE) * excess / (excess + 1 - _KNEE)) / max_channel
    table_indices = (linear.clip(0, 1, out=linear) * (_TABLE_SIZE - 1) + 0.5).astype(np.uint16)
    return _get_encoding_table(transfer == _SRGB).take(table_indices.T).reshape(rgb.shape)


@cache
def _get_decoding_table(transfer: int) -> np.ndarray:
    """Return the linear light of each 16-bit code value, with reference white at 1."""
    code = np.linspace(0, 1, _TABLE_SIZE)
    if transfer == _PQ:
        root = code ** (1 / 78.84375)
        linear = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610) * 10_000
        linear /= _WHITE_NITS
    elif transfer == _HLG:
        scene = np.where(code <= 0.5, code**2 / 3, (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        linear = scene**1.2 * 1000 / _WHITE_NITS  # as a 1000-nit screen shows it
    elif transfer == _SRGB:
        linear = np.where(code <= 0.04045, code / 12.92, ((code + 0.055) / 1.055) ** 2.4)
    else:
        linear = code**2.4
    return linear.astype(np.float32)


@cache
def _get_encoding_table(is_srgb: bool) -> np.ndarray:
    """Return the 8-bit code value of each 16-bit linear value."""
    linear_values = _get_decoding_table(_SRGB if is_srgb else _BT709)
    return (
        np.interp(np.linspace(0, 1, _TABLE_SIZE), linear_values, np.linspace(0, 255, _TABLE_SIZE))
        .round()
        .astype(np.uint8)
    )


@cache
def _get_gamut_matrix(primaries: int) -> np.ndarray:
    def get_xyz_matrix(code: int) -> np.ndarray:
        *colors, white = (np.array([x / y, 1, (1 - x - y) / y]) for x, y in (*_CHROMATICITIES[code], _D65))
        columns = np.stack(colors, axis=1)
        return columns * np.linalg.solve(columns, white)

    if primaries not in _CHROMATICITIES:
        primaries = _BT2020 if primaries == _UNSPECIFIED else _BT709  # only HDR gets here, which defaults to BT.2020
    return np.linalg.solve(get_xyz_matrix(_BT709), get_xyz_matrix(primaries)).astype(np.float32)
