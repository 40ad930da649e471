"""What distinguishes the forward pass of a clip, a stream, a sequence-parallel rank and a training step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from h3_engine.model.block import AttentionFn


class KVCacheView(NamedTuple):
    """A stream's KV cache, and the slots that one forward pass uses. See `kernels.reference.kv_cache`."""

    write_address: Tensor
    read_address: Tensor
    block_tensors: Sequence[tuple[Tensor, ...]]  # from `allocate_cache`, for each block


class TokenSharding(Protocol):
    """A partition of the sequence over ranks. Only attention mixes tokens, so it needs a matching `attention_fn`."""

    def get_local_shard(self, tokens: Tensor, /) -> Tensor:
        """Return this rank's slice of `tokens` along the first dimension."""

    def gather_shards(self, local: Tensor, output: Tensor, /) -> None:
        """Fill `output` on every rank with the `local` shards of all ranks."""


class BlockFn(Protocol):
    def __call__(self, block_index: int, /, *arguments: Any) -> Tensor:
        """Return the hidden states after block `block_index`. `arguments` are those of `Block.forward`."""


class StackWrapper(Protocol):
    def __call__(self, run_blocks: Callable[..., Tensor], /, *tensors: Tensor) -> Tensor:
        """Return `run_blocks(*tensors)`, the hidden states after the last block.

        With a KV cache, `tensors` has every input that differs between passes, so a CUDA graph can replay the call.
        """


@dataclass(frozen=True)
class ForwardContext:
    """Overrides for one forward pass. The default runs every block with dense attention on one device."""

    keep_ratio: float | None = None  # the fraction of key blocks that sparse attention keeps; None is dense
    attention_fn: AttentionFn | None = None  # replaces `Block.attend`, for sequence parallelism and training
    kv_cache: KVCacheView | None = None
    sharding: TokenSharding | None = None
    block_fn: BlockFn | None = None  # replaces `Transformer.run_block`, for the step cache and chunked blocks
    stack_wrapper: StackWrapper | None = None  # wraps the loop over all blocks, for a stream's CUDA graphs
    # Called with the generated video tokens' hidden states after the last block, which a pixel head decodes.
    on_video_states: Callable[[Tensor], None] | None = None

    def __post_init__(self) -> None:
        if self.kv_cache is not None and (self.keep_ratio is not None or self.attention_fn is not None):
            raise ValueError("kv_cache has its own attention; it cannot be combined with keep_ratio or attention_fn.")
