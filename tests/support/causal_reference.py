"""A stream without a KV cache: diffusers' transformer on the whole sequence, under a block-causal mask."""

import torch

from h3_engine import geometry
from h3_engine.sampling.chunks import split_into_chunks
from packing import minimax_h3_packed_sequence
from tests.support.generation import make_generator

LATENT_SIZE, TOKENS_PER_FRAME = (4, 6), 6
NOISE_SEED = 1


def make_text_embedding(transformer, num_tokens=9):
    return torch.randn(num_tokens, transformer.config["text_dim"], generator=make_generator(num_tokens))


def get_clip_positions(num_text_tokens, num_frames):
    """Return an ordinary clip's positions: video (latents, tokens per frame, 3) and audio (2, latents, 3)."""
    packed = minimax_h3_packed_sequence(
        text_len=num_text_tokens,
        latent_t=geometry.count_video_latents(num_frames),
        latent_h=LATENT_SIZE[0],
        latent_w=LATENT_SIZE[1],
        audio_t=geometry.count_audio_latents(num_frames),
        include_keyframe_cond=False,
    )
    positions = packed["img_position_ids"]
    return positions[packed["img_pos"]].view(-1, TOKENS_PER_FRAME, 3), positions[packed["audio_pos"]].view(2, -1, 3)


@torch.no_grad()
def run_masked_forward(reference, text, num_frames, window, entries, position_gap=0.0):
    """Return the last entry's velocities. `entries` lists (chunk, video tokens, audio tokens, sigmas)."""
    video_positions, audio_positions = get_clip_positions(len(text), num_frames)
    positions = [torch.arange(len(text))[:, None] * torch.tensor([1.0, 0, 0])]
    tags, chunk_indices, timesteps = [1] * len(text), [-1] * len(text), [0.999] * len(text)
    for index, (chunk, video, audio, sigmas) in enumerate(entries):
        chunk_positions = video_positions[chunk.video].flatten(0, 1), audio_positions[:, chunk.audio].flatten(0, 1)
        for tag, tokens, token_positions, sigma in zip((0, 2), (video, audio), chunk_positions, sigmas, strict=True):
            positions.append(token_positions + torch.tensor([position_gap * (index > 0), 0, 0]))
            tags += [tag] * len(tokens)
            chunk_indices += [index] * len(tokens)
            timesteps += [1 - sigma] * len(tokens)
    tags, key = torch.tensor(tags), torch.tensor(chunk_indices)
    mask = (key <= key[:, None]) & ((key <= 0) | (key >= key[:, None] - window))
    hooks = [
        block.attn.register_forward_pre_hook(lambda _, arguments: (*arguments[:2], mask[None, None]))
        for block in reference.transformer_blocks
    ]
    video, audio = reference(
        *(torch.cat([entry[field] for entry in entries])[None] for field in (1, 2)),
        text[None],
        *torch.tensor(timesteps).unique(return_inverse=True),
        tags,
        torch.cat(positions),
        *((tags == tag).nonzero()[:, 0] for tag in (0, 2, 1)),
        return_dict=False,
    )
    for hook in hooks:
        hook.remove()
    return video[0, -len(entries[-1][1]) :], audio[0, -len(entries[-1][2]) :]


def sample_uncached_stream(reference, text, config, num_frames, prefix=None, position_gap=0.0):
    """Return each chunk's clean video and audio tokens. `prefix` is those of chunk 0, if it is given."""
    generator, history, results = make_generator(NOISE_SEED), [], []
    shifts, grid = (
        (config.video_shift, config.audio_shift),
        [1 - step / config.steps for step in range(config.steps + 1)],
    )
    sigmas = [[shift * time / (1 + (shift - 1) * time) for shift in shifts] for time in grid]

    def sample_noise(chunk):
        shapes = (len(chunk.video) * TOKENS_PER_FRAME, 96), (2 * len(chunk.audio), 32)
        return [torch.randn(shape, generator=generator) for shape in shapes]

    def add_noise(clean, noise, sigmas):
        return [(1 - sigma) * x + sigma * n for x, n, sigma in zip(clean, noise, sigmas, strict=True)]

    num_prefix_latents = 0 if prefix is None else len(prefix[0]) // TOKENS_PER_FRAME
    for chunk in split_into_chunks(num_frames, config.chunk, num_prefix_latents):
        clean, is_prefix = prefix, prefix is not None and not results
        tokens = None if is_prefix else sample_noise(chunk)
        for step in range(0 if is_prefix else config.steps):
            entry = (chunk, *tokens, sigmas[step])
            velocities = run_masked_forward(reference, text, num_frames, config.window, [*history, entry], position_gap)
            clean = [x + sigma * v for x, v, sigma in zip(tokens, velocities, sigmas[step], strict=True)]
            if config.sampler == "euler":
                terms = zip(tokens, velocities, *sigmas[step : step + 2], strict=True)
                tokens = [x + (sigma - next_sigma) * v for x, v, sigma, next_sigma in terms]
            elif step + 1 < config.steps:
                tokens = add_noise(clean, sample_noise(chunk), sigmas[step + 1])
        results.append(clean)
        if config.noisy_context and not is_prefix:
            history.append(entry)
        else:
            history.append((chunk, *add_noise(clean, sample_noise(chunk), (0.001, 0.001)), (0.001, 0.001)))
    return results
