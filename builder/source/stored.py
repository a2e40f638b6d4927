"""The tensors in a checkpoint's files, under the names that they have there."""

import pickle
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from aotpack.builder.errors import BuildError

Reader = Callable[[], Tensor]
Readers = dict[str, Reader]

_MOST_BYTES_MAPPED = 32 << 20


def readers_of(files: Iterable[Path]) -> Readers:
    """Files are opened anew, so that the pages of the tensors read so far leave the process."""
    readers: Readers = {}
    opened = _OpenFile()
    for file in files:
        is_pickle = file.suffix != ".safetensors"
        readers |= _of_pickle(file) if is_pickle else _of_safetensors(file, opened)
    return readers


class _OpenFile:
    """Serves a run of small tensors, since opening parses a header that may list thousands."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._tensors: Any = None
        self._bytes_read: dict[str, int] = {}  # by key

    def read(self, file: Path, key: str) -> Tensor:
        try:
            # Whoever read a tensor before may have changed it in place.
            if file != self._file or key in self._bytes_read:
                self._tensors = safe_open(file, framework="pt")
                self._file, self._bytes_read = file, {}
            tensor: Tensor = self._tensors.get_tensor(key)
        except SafetensorError as error:
            raise BuildError(f"cannot read the tensor {key} from {file}: {error}") from None
        self._bytes_read[key] = tensor.nbytes
        if sum(self._bytes_read.values()) > _MOST_BYTES_MAPPED:
            self._file = self._tensors = None
        return tensor


def _of_safetensors(file: Path, opened: _OpenFile) -> Readers:
    try:
        with safe_open(file, framework="pt") as tensors:
            keys = tensors.keys()
    except (SafetensorError, OSError) as error:
        raise BuildError(
            f"{file} is not a whole safetensors file ({error}). Download it again."
        ) from None
    return {key: partial(opened.read, file, key) for key in keys}


def _of_pickle(file: Path) -> Readers:
    if not zipfile.is_zipfile(file):  # the form before torch 1.6 cannot be mapped, and is held
        return {key: tensor.clone for key, tensor in _unpickled(file, mapped=False).items()}
    return {key: partial(_read_pickled, file, key) for key in _unpickled(file, mapped=True)}


def _read_pickled(file: Path, key: str) -> Tensor:
    return _unpickled(file, mapped=True)[key]


def _unpickled(file: Path, mapped: bool) -> dict[str, Tensor]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError:
        raise BuildError(
            f"{file} holds more than tensors, or is damaged. Such a pickle can run code, and is "
            "never loaded: save its tensors alone, as safetensors."
        ) from None
    except Exception as error:  # of many kinds, by where the file breaks off
        reason = str(error).partition(". ")[0] or type(error).__name__
        raise BuildError(
            f"{file} is not a whole torch file ({reason}). Download it again."
        ) from None
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise BuildError(f"{file} is not a model's state_dict: a tensor under each name")
    return {key: tensor.detach() for key, tensor in content.items()}
