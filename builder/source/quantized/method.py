"""What every method of quantization has in common."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Mapping
from functools import partial
from itertools import islice, takewhile
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.quantization.formats import INT4_TOP, Grid
from aotpack.builder.source.stored import Readers

Parts = dict[str, Tensor]  # of one layer, by what follows the layer's name


class Layer(NamedTuple):
    """A quantized weight, and the start of the names of the tensors that hold it."""

    weight: str
    stem: str


class Levels(NamedTuple):
    """A weight is (level - zero point) * scale."""

    levels: Tensor  # [outputs, inputs], from 0
    zero_points: Tensor  # [outputs, groups]
    scales: Tensor  # [outputs, groups]
    groups: Tensor  # of each input
    bits: int

    def values(self) -> Tensor:
        steps = self.levels.float().sub_(self.zero_points[:, self.groups])
        return steps.mul_(self.scales[:, self.groups])

    def grid(self) -> Grid | None:
        """None if int4 has too few levels."""
        if 2**self.bits - 1 > INT4_TOP:
            return None
        return Grid(self.scales[:, self.groups], self.zero_points[:, self.groups])


class Method(ABC):
    name: ClassVar[str]

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings

    @abstractmethod
    def layer_of(self, key: str) -> Layer | None:
        """For the one stored tensor that marks a layer as quantized."""

    def is_spare(self, key: str) -> bool:
        """Whether it serves only to quantize activations or the cache, which a target does its
        own way."""
        return False

    def levels(self, layer: Layer, parts: Parts) -> Levels | None:
        """If they are evenly spaced whole numbers."""
        return None

    def values(self, layer: Layer, parts: Parts) -> Tensor:
        levels = self.levels(layer, parts)
        assert levels
        return levels.values()

    def refuse(self, setting: str, value: object) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{self.name} checkpoints with {setting} {value!r:.60} are not supported. Build from "
            "the original model."
        )


class Dequantized:
    """The stored tensors, with each quantized layer's replaced by its weight."""

    def __init__(self, method: Method, stored: Readers) -> None:
        self._method = method
        self._layers: dict[str, tuple[Layer, Readers]] = {}
        self.readers = {key: read for key, read in stored.items() if not method.is_spare(key)}
        keys = sorted(self.readers)
        for layer in filter(None, map(method.layer_of, keys)):
            after = islice(keys, bisect_left(keys, layer.stem), None)
            own = takewhile(lambda key, stem=layer.stem: key.startswith(stem), after)  # type: ignore[misc]
            parts = {
                key.removeprefix(layer.stem): self.readers.pop(key)
                for key in own
                if not key.endswith("bias")
            }
            self._layers[layer.weight] = layer, parts
        self.readers |= {key: partial(self._unpack, method.values, key) for key in self._layers}

    def __contains__(self, key: str) -> bool:
        return key in self._layers

    def grid(self, key: str) -> Grid | None:
        levels = self._unpack(self._method.levels, key) if key in self else None
        return levels.grid() if levels else None

    def _unpack(self, unpack: Any, key: str) -> Any:
        layer, readers = self._layers[key]
        try:
            return unpack(layer, {name: read() for name, read in readers.items()})
        except KeyError as error:
            raise BuildError(
                f"the checkpoint lacks the tensor {layer.stem}{error.args[0]}"
            ) from None
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise BuildError(
                f"the tensors of {key} do not fit together as {self._method.name}'s do: {error}"
            ) from None
