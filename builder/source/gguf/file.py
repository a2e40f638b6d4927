"""A GGUF file's metadata, and its tensors as floats."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.source.stored import Readers


class GgufFile:
    def __init__(self, path: Path, name: str) -> None:
        from gguf import GGUFReader

        self.path, self.name = path, name
        try:
            reader = GGUFReader(path)
            self.metadata: dict[str, Any] = {k: x.contents() for k, x in reader.fields.items()}
        except Exception as error:  # of many kinds, by where the file breaks off
            raise BuildError(
                f"{name} is not a whole GGUF file ({error}). Download it again."
            ) from None
        if self.metadata.get("split.count", 1) > 1:
            raise UnsupportedModelError(
                f"{name} is one part of a model. Join the parts with `llama-gguf-split --merge`."
            )
        self.architecture = str(self.metadata.get("general.architecture"))
        self.readers: Readers = {
            x.name: partial(self._read, x.data_offset, x.data.dtype, x.data.shape, x.tensor_type)
            for x in reader.tensors
        }

    def _read(self, offset: int, dtype: Any, shape: tuple[int, ...], kind: Any) -> Tensor:
        """Mapped anew each time, so that the pages of the tensors read so far leave the process."""
        from gguf import dequantize

        stored = np.memmap(self.path, dtype, "r", offset, shape)
        try:
            return torch.from_numpy(np.array(dequantize(stored, kind)))
        except NotImplementedError:
            raise UnsupportedModelError(f"{self.name} has tensors of type {kind.name}") from None
