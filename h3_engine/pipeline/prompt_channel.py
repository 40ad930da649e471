"""Passes a new prompt to a running stream through a file, since on ZeroGPU the stream runs in another process.

The channel is the path of that file, in a directory that exists for as long as the stream runs.
"""

import io
from pathlib import Path

import torch

from h3_engine.errors import InputError
from h3_engine.model.text_encoder import PromptInputs
from h3_engine.utils.atomic_files import make_write_error, write_atomically

STREAM_ENDED_MESSAGE = "The stream has ended; start another with the new prompt."


def write_prompt(channel: Path, prompt: str, prompt_inputs: PromptInputs) -> None:
    """Queue `prompt` for the next chunk, replacing any pending prompt."""
    torch.save((prompt, vars(prompt_inputs)), buffer := io.BytesIO())
    try:
        with write_atomically(channel, create_parents=False, fsync=False) as temp_path:
            temp_path.write_bytes(buffer.getbuffer())
    except FileNotFoundError:
        raise InputError(STREAM_ENDED_MESSAGE) from None
    except OSError as error:
        raise make_write_error(channel, error) from error


def take_prompt(channel: Path | None) -> tuple[str, PromptInputs] | None:
    """Remove and return the pending prompt, if there is one."""
    if channel is None or not channel.exists():
        return None
    taken_path = channel.replace(channel.with_name(f"{channel.name}.taken"))  # so that a newer one is not lost
    prompt, fields = torch.load(taken_path, weights_only=True)
    return prompt, PromptInputs(**fields)
