"""Detects truncated video and audio files. FFmpeg decodes most of them up to the cut without an error."""

import re
from pathlib import Path
from typing import Literal

import av
from av.container import InputContainer

_SCAN_BYTES = 2**17  # read at either end of the file; more than the largest Ogg page or MPEG packet
_SIZE_TOLERANCE = 1024  # bytes; some muxers declare a slightly wrong size

# The header field that declares the file size: the pattern before it, its length in bytes, and its byte order.
_SIZE_FIELDS: dict[str, tuple[bytes, int, Literal["little", "big"]]] = {
    "wav": (rb"\ARIFF", 4, "little"),
    "webp_anim": (rb"\ARIFF", 4, "little"),
    "avi": (rb"\ARIFF", 4, "little"),
    "rf64": (rb"\ARF64.{16}", 8, "little"),
    "w64": (rb"\Ariff.{12}", 8, "little"),
    "aiff": (rb"\AFORM", 4, "big"),
    "caf": (rb"data(?=\0\0\0\0)", 8, "big"),
    "matroska": (rb"\x18\x53\x80\x67\x01", 7, "big"),  # the Segment; its duration may be a subtitle's
    "asf": (rb"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}", 8, "little"),  # the File Properties object
}
_TRAILERS = {"gif": rb"\0;.{0,64}\Z", "apng": rb"IEND"}
_FORMATS_WITH_DURATION = ("flac", "flv", "mxf", "wv", "au")


def is_truncated(container: InputContainer, path: Path) -> bool:
    """Return whether the header declares more data than the file contains, or the file ends inside a packet."""
    format_name = container.format.name.split(",")[0]
    size = path.stat().st_size
    if format_name == "mov":
        last_packets = [stream.index_entries[-1] for stream in container.streams if len(stream.index_entries)]
        return any(packet.pos + packet.size > size for packet in last_packets)
    if format_name in _FORMATS_WITH_DURATION:
        return _ends_before_duration(container)
    if format_name in _SIZE_FIELDS:
        return size + _SIZE_TOLERANCE < _read_declared_size(format_name, _read_bytes(path, 0))
    if format_name == "mp3":
        return _is_mp3_truncated(container, path, size)
    tail = _read_bytes(path, max(0, size - _SCAN_BYTES))
    if format_name == "mpegts":  # packets of 188 bytes start with "G", and may be followed by 16 for error correction
        return not any(tail[-length:].startswith(b"G") for length in (188, 204)) and not tail.endswith(bytes(188))
    if format_name in _TRAILERS:
        return not re.search(_TRAILERS[format_name], tail)
    if format_name == "mpeg":
        return _ends_inside_mpeg_packet(tail)
    return format_name == "ogg" and _ends_inside_ogg_page(tail)


def _read_bytes(path: Path, offset: int, num_bytes: int = _SCAN_BYTES) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(num_bytes)


def _read_declared_size(format_name: str, head: bytes) -> int:
    prefix_pattern, length, byte_order = _SIZE_FIELDS["rf64" if head.startswith(b"RF64") else format_name]
    match = re.search(prefix_pattern, head, re.DOTALL)
    declared_size = int.from_bytes(head[match.end() :][:length], byte_order) if match else 0
    return 0 if _is_placeholder_size(declared_size, length) else declared_size


def _is_placeholder_size(size: int, num_bytes: int) -> bool:
    """A muxer that cannot seek back to the header declares about the field's maximum, or a large round number."""
    is_round = size >= 10**9 and any(min(size % unit, -size % unit) < 2**12 for unit in (10**8, 2**28))
    return is_round or size >= 256**num_bytes // 2 - 2**16


def _ends_before_duration(container: InputContainer) -> bool:
    if not container.duration:
        return False
    min_end_time = container.duration / av.time_base - 0.5
    try:
        container.seek(max(0, round((min_end_time - 1) * av.time_base)))
    except av.FFmpegError:
        container.seek(0)
    packets = (packet for packet in container.demux() if packet.pts is not None)
    return not any(((p.pts or 0) + (p.duration or 0)) * p.time_base >= min_end_time for p in packets)


def _is_mp3_truncated(container: InputContainer, path: Path, size: int) -> bool:
    """Compare the file size with the byte count in the Xing header, a silent first frame that FFmpeg skips."""
    first_packet_offset = next(container.demux(audio=0)).pos or 0
    start = max(0, first_packet_offset - 1441)  # the longest frame
    match = re.search(
        rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})",
        _read_bytes(path, start, first_packet_offset - start),
        re.DOTALL,
    )
    # Some encoders include the tags in the count, so compare it with the size of the whole file.
    return match is not None and size + _SIZE_TOLERANCE < int.from_bytes(match[1], "big")


def _ends_inside_mpeg_packet(tail: bytes) -> bool:
    """Audio data can look like a start code, so any packet that ends with the program stream counts as complete."""
    content = tail.rstrip(b"\0").removesuffix(b"\0\0\1\xb9")  # padding, and the end code
    starts = re.finditer(rb"\0\0\x01[\xbb-\xef](?=(..))", tail, re.DOTALL)
    ends = [match.end() + 2 + int.from_bytes(match[1], "big") for match in starts]
    return bool(ends) and max(ends) > len(tail) and not any(len(content) <= end <= len(tail) for end in ends)


def _ends_inside_ogg_page(tail: bytes) -> bool:
    """An Ogg page has a 27-byte header, whose last byte is the number of segment lengths that follow it."""
    if (start := tail.rfind(b"OggS\0")) < 0:
        return False
    page = tail[start:]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
