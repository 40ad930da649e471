"""Decodes one clip on several ranks, which take its chunks round-robin."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from h3_engine.distributed.env import get_rank, get_world_size
from h3_engine.distributed.group import translate_collective_errors
from h3_engine.geometry import CHUNK_FRAMES, OVERLAP_FRAMES, PIXELS_PER_LATENT
from h3_engine.vae.decoder import DecodedChunk, FullDecoder, blend_chunks, split_latent_chunks


def iter_decoded_frames_parallel(decoder: FullDecoder, latents: Tensor) -> Iterator[Tensor]:
    """Yield what `decoder.iter_frames` does on rank 0. The other ranks send their chunks to it and yield nothing."""
    latent_chunks, world_size = split_latent_chunks(latents), get_world_size()
    if get_rank() == 0:
        chunks = (_decode_or_receive(decoder, chunk, index % world_size) for index, chunk in enumerate(latent_chunks))
        yield from blend_chunks(chunks, len(latent_chunks))
        return
    for chunk in latent_chunks[get_rank() :: world_size]:
        frames = torch.cat(decoder.decode_chunk(chunk), dim=2).contiguous()
        with translate_collective_errors():
            dist.send(frames, 0)


def _decode_or_receive(decoder: FullDecoder, latents: Tensor, source_rank: int) -> DecodedChunk:
    if source_rank == 0:
        return decoder.decode_chunk(latents)
    height, width = (side * PIXELS_PER_LATENT for side in latents.shape[-2:])
    frames = latents.new_empty(1, 3, OVERLAP_FRAMES, height, width, dtype=decoder.vae.dtype)
    with translate_collective_errors():
        dist.recv(frames, source_rank)
    return DecodedChunk(*frames.split(CHUNK_FRAMES, dim=2))
