"""Holds calibration's large tensors, in memory or in temporary files."""

import math
import tempfile

import torch
from torch import Tensor

from aotpack.builder.errors import BuildError

_ZEROS = bytes(1 << 20)


class Offloader:
    """With `spill`, each tensor maps a file that lasts as long as it does."""

    def __init__(self, spill: bool) -> None:
        self._spill = spill

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not self._spill:
            return torch.zeros(shape, dtype=dtype)
        count = math.prod(shape)
        try:
            with tempfile.NamedTemporaryFile() as file:
                # Written out, so that a full disk is an error here and no SIGBUS later.
                for _ in range(0, count * dtype.itemsize, len(_ZEROS)):
                    file.write(_ZEROS)
                file.flush()
                return torch.from_file(file.name, shared=True, size=count, dtype=dtype).view(shape)
        except OSError as error:
            raise BuildError(
                f"calibration cannot write to {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for five bytes a parameter."
            ) from None

    def keep(self, tensor: Tensor) -> Tensor:
        if not self._spill:
            return tensor
        return self.zeros(tuple(tensor.shape), tensor.dtype).copy_(tensor)
