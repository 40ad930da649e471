"""Where a component's released tensors come from: shards in diffusers' layout, or a single file."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from h3_engine.errors import CheckpointError
from h3_engine.lora.targets import get_layer_group
from h3_engine.model.adaln_table import TABLE_NAME, TABLE_SHAPE_KEY, get_adaln_width
from h3_engine.utils.hub import Pin
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.configs import create_empty_reference_model
from h3_engine.weights.conversion.lora_merge import LoraMerge
from h3_engine.weights.conversion.rules import is_unused_tensor
from h3_engine.weights.conversion.shards import open_shard, read_shard_map
from h3_engine.weights.single_file.file import SingleFile
from h3_engine.weights.single_file.quantization import StoredWeight


@dataclass(frozen=True)
class ComponentSource:
    """The released tensors of one component. Tasks read tensors only through this class."""

    checkpoint: Checkpoint
    name: str
    module: nn.Module  # on the meta device
    required_names: frozenset[str]
    shard_map: Mapping[str, str]  # by released tensor name
    merge: LoraMerge

    @property
    def description(self) -> str:
        return f"{self.name} of {self.checkpoint.name}"

    @property
    def layout(self) -> str:
        return "H3 in diffusers' layout"

    @property
    def pin(self) -> Pin | None:
        return self.checkpoint.get_pin(self.name)

    @property
    def directory(self) -> Path:
        """The directory of the shards, if they are local."""
        return self.checkpoint.directory

    def check_names(self, actual_names: Iterable[str], expected_names: Iterable[str]) -> None:
        """Raise `CheckpointError` for a missing tensor, or for one that conversion would silently drop."""
        actual = set(actual_names)
        if missing := set(expected_names) - actual:
            raise CheckpointError(f"{self.description} lacks the tensor {min(missing)}, so it is not {self.layout}.")
        if unknown := {name for name in actual - self.required_names if not is_unused_tensor(self.module, name)}:
            raise CheckpointError(
                f"{self.description} has a tensor that H3 does not, {min(unknown)}, which would be ignored."
            )

    def check_index(self) -> None:
        """Run the checks that need no shard."""
        self.check_names(self.shard_map, self.required_names)

    def check_shard(self, directory: Path, shard: str) -> None:
        with open_shard(directory, shard, self.checkpoint) as file:
            self.check_names(file.keys(), (name for name in self.required_names if self.shard_map[name] == shard))

    def read_weights(self, directory: Path, names: Sequence[str]) -> dict[str, StoredWeight]:
        """Memory-map the tensors `names` from the shards in `directory`. The pages are released with the tensors."""
        with ExitStack() as stack:
            shards = sorted({self.shard_map[name] for name in names})
            files = {shard: stack.enter_context(open_shard(directory, shard, self.checkpoint)) for shard in shards}
            tensors = {name: files[self.shard_map[name]].get_tensor(name) for name in names}
        if name := next((name for name, tensor in tensors.items() if is_quantized(tensor)), None):
            raise CheckpointError(f"{name} in {self.description} is already quantized; convert the original weights.")
        return {name: StoredWeight(tensor) for name, tensor in tensors.items()}


@dataclass(frozen=True)
class SingleFileSource(ComponentSource):
    """The file is the only shard."""

    file: SingleFile

    @property
    def description(self) -> str:
        return self.file.name

    @property
    def layout(self) -> str:
        return f"H3's {self.name}"

    @property
    def directory(self) -> Path:
        assert isinstance(self.file.file.location, Path)
        return self.file.file.location

    def check_index(self) -> None:
        super().check_index()
        expected_shapes = self._get_expected_shapes()
        for name in sorted(self.required_names):
            if (shape := self.file.get_shape(name)) != expected_shapes[name]:
                raise CheckpointError(
                    f"{self.file.views[name].key} in {self.description} gives {name} the shape {list(shape)}, and "
                    f"{self.name}/config.json of H3_MODEL_REPO needs {list(expected_shapes[name])}."
                )

    def check_shard(self, directory: Path, shard: str) -> None:
        if self.pin is None:
            self.file.check_unchanged()
        self.file.with_directory(directory).check_contents()

    def read_weights(self, directory: Path, names: Sequence[str]) -> dict[str, StoredWeight]:
        return self.file.with_directory(directory).read_weights(names)

    def _get_expected_shapes(self) -> dict[str, tuple[int, ...]]:
        state = create_empty_reference_model(self.name, self.file.config).state_dict()
        shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        config = self.checkpoint.configs[self.name]
        if TABLE_SHAPE_KEY in config:
            shapes[TABLE_NAME] = tuple(config[TABLE_SHAPE_KEY])
            for name in state:
                if name.endswith(".weight") and get_layer_group(name.removesuffix(".weight")) == "adaln":
                    shapes[name] = (shapes[name][0], get_adaln_width(config))
        return shapes


def open_source(
    checkpoint: Checkpoint, component: str, module: nn.Module, required_names: frozenset[str], merge: LoraMerge
) -> ComponentSource:
    source: ComponentSource
    if file := checkpoint.files.get(component):
        shard_map = dict.fromkeys(file.views, file.file.path)
        source = SingleFileSource(checkpoint, component, module, required_names, shard_map, merge, file)
    else:
        shard_map = read_shard_map(checkpoint, component, required_names)
        source = ComponentSource(checkpoint, component, module, required_names, shard_map, merge)
    source.check_index()
    return source


def is_quantized(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.element_size() == 1
