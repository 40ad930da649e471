"""Reads single tensors from a safetensors file on disk or on the Hub.

It reads byte ranges. The safetensors library maps the whole file, which fails if that exceeds the host's memory.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from h3_engine.errors import CheckpointError
from h3_engine.lora.header import MAX_HEADER_BYTES, UNQUANTIZED_DTYPES, Header, quote_value
from h3_engine.lora.types import TensorInfo
from h3_engine.utils.hub import Pin, download_range

_QUANTIZED_DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "I8": torch.int8, "U8": torch.uint8}
_DTYPES = UNQUANTIZED_DTYPES | _QUANTIZED_DTYPES
_LENGTH_BYTES = 8
_GGUF_MAGIC = b"GGUF"
_LFS_POINTER_PREFIX = b"version "


@dataclass(frozen=True)
class TensorFile:
    """The file `path` in `location`, which is a directory or a commit of a Hub repo."""

    location: Path | Pin
    path: str

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def size(self) -> int:
        if not isinstance(self.location, Pin):
            return (self.location / self.path).stat().st_size
        return self.location.get_file_size(self.path)

    def read_header_json(self) -> bytes:
        file_size = self.size
        if file_size <= _LENGTH_BYTES:
            raise self._make_corrupt_error()
        prefix = self._read_bytes(0, _LENGTH_BYTES)
        if prefix == _LFS_POINTER_PREFIX:
            raise CheckpointError(f"{self.name} is a Git LFS pointer without its weights; run git lfs pull.")
        if prefix.startswith(_GGUF_MAGIC):
            raise CheckpointError(f"{self.name} is a GGUF file, which is not supported; use a safetensors file.")
        header_size = int.from_bytes(prefix, "little")
        if not 0 < header_size <= MAX_HEADER_BYTES:
            raise CheckpointError(f"{self.name} is not a safetensors file, the only supported format.")
        if header_size > file_size - _LENGTH_BYTES:
            raise self._make_corrupt_error()
        return bytes(self._read_bytes(_LENGTH_BYTES, _LENGTH_BYTES + header_size))

    def read_header(self) -> Header:
        return self.parse_header(self.read_header_json())

    def parse_header(self, header_json: bytes) -> Header:
        """Raise `CheckpointError` unless each tensor's byte range matches its shape and lies within the file."""
        tensors = {}
        data_start = _LENGTH_BYTES + len(header_json)
        file_size = self.size
        try:
            entries = dict(json.loads(header_json))
            metadata = dict(entries.pop("__metadata__", None) or {})
            for key, entry in entries.items():
                if entry["dtype"] not in _DTYPES:
                    raise CheckpointError(
                        f"{self.name} stores {quote_value(key)} as {quote_value(entry['dtype'])}, which is not "
                        "supported."
                    )
                dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
                start, stop = (data_start + offset for offset in entry["data_offsets"])
                if not data_start <= start <= stop <= file_size or stop - start != math.prod(shape) * dtype.itemsize:
                    raise ValueError(f"the byte range of {key} is invalid")
                tensors[key] = TensorInfo(dtype, shape, start, stop)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise self._make_corrupt_error() from error
        return Header(tensors, metadata, replacements={})

    def read_tensor(self, tensor_info: TensorInfo) -> Tensor:
        if tensor_info.start == tensor_info.stop:  # `frombuffer` rejects an empty buffer
            return torch.empty(tensor_info.shape, dtype=tensor_info.dtype)
        content = self._read_bytes(tensor_info.start, tensor_info.stop)
        return torch.frombuffer(content, dtype=tensor_info.dtype).view(tensor_info.shape)

    def _read_bytes(self, start: int, stop: int) -> bytearray:
        if isinstance(self.location, Pin):
            return bytearray(download_range(self.location, self.path, start, stop))
        content = bytearray(stop - start)
        with (self.location / self.path).open("rb") as file:
            file.seek(start)
            if file.readinto(content) != len(content):
                raise self._make_corrupt_error()
        return content

    def _make_corrupt_error(self) -> CheckpointError:
        return CheckpointError(f"{self.name} is truncated or corrupt; fetch it again.")
