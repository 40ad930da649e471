"""A checkpoint's metadata: everything except its weights, which is enough to plan a request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from h3_engine.utils.hub import Pin
from h3_engine.weights.manifest import CheckpointKind, MergedLora

if TYPE_CHECKING:  # it imports torch, and the command line's first checks do not
    from h3_engine.weights.single_file.file import SingleFile


@dataclass(frozen=True)
class Checkpoint:
    name: str  # for pages and reports; never a local path
    kind: CheckpointKind
    directory: Path  # holds the configs and the processor, in diffusers' layout
    configs: Mapping[str, dict[str, Any]]  # by component: transformer, transformer_ref, text_encoder, vae, audio_vae
    processor: Any  # a Qwen3VLProcessor with the checkpoint's tokenizer
    video_shift: float
    audio_shift: float
    pin: Pin | None = None  # the Hub commit that holds the weights, if they are not in `directory`
    merged: tuple[MergedLora, ...] = ()  # also listed in `name`
    files: Mapping[str, "SingleFile"] = field(default_factory=dict)  # by the component that each replaces

    def get_pin(self, component: str) -> Pin | None:
        """Return the Hub commit that holds the weights of `component`, or None if they are local."""
        location = self.files[component].file.location if component in self.files else self.pin
        return location if isinstance(location, Pin) else None

    def causal_lora(self, transformer: str = "transformer") -> MergedLora | None:
        """Return the merged LoRA that enables streaming with `transformer`, if there is one."""
        return next((lora for lora in self.merged if lora.causal and transformer in lora.transformers), None)

    @property
    def transformer_config(self) -> dict[str, Any]:
        """The config of either transformer, for values that do not depend on the task."""
        return self.configs.get("transformer") or self.configs["transformer_ref"]
