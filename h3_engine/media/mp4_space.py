"""Claims disk space ahead of the mp4 muxer, which cannot finish a file once one of its writes has failed."""

import os
from pathlib import Path

# Upper bounds. They count the index twice, since moving it to the front can overrun the end by its size.
_INDEX_BYTES_PER_FRAME = 160
_FIXED_BYTES = 24_000  # the headers, and the audio packets after the last video packet


class SpaceReservation:
    """Appends zeros to the muxer's open file, so that the muxer only overwrites and always has room for its index."""

    def __init__(self, path: Path, metadata_bytes: int) -> None:
        self._path = path
        self._reserved_bytes, self._required_bytes = 0, _FIXED_BYTES + 2 * metadata_bytes

    def reserve_packets(self, num_bytes: int, num_frames: int) -> None:
        """Raise OSError if there is no room for these packets."""
        self._required_bytes += num_bytes + _INDEX_BYTES_PER_FRAME * num_frames
        with self._path.open("ab") as file:
            file.write(bytes(self._required_bytes - self._reserved_bytes))
        self._reserved_bytes = self._required_bytes

    def release_unused(self) -> None:
        """Cut the finished file after its mdat box, which is the last one in a faststart mp4."""
        end, box_type = 0, b""
        with self._path.open("rb") as file:
            while box_type != b"mdat":
                file.seek(end)
                header = file.read(16)
                size, box_type = int.from_bytes(header[:4]), header[4:8]
                if size == 0:  # no mdat box follows
                    break
                end += int.from_bytes(header[8:]) if size == 1 else size
        os.truncate(self._path, end)
