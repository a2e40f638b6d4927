"""A checkpoint's files, in a folder or on the hub. Weights are fetched only when asked for."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from aotpack.builder.errors import BuildError

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SETTINGS = (".json", ".jinja", ".txt", ".model")
# sentence-transformers numbers its modules' folders.
_SETTINGS_FOLDERS = re.compile(r"|additional_chat_templates|\d+_\w+")
_NO_PICKLES = (
    "Pickled weights (.bin, .pt) can run code, and are never loaded: convert them to safetensors."
)


class CheckpointFiles:
    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.revision: str | None = None
        self._repository: str | None = None
        self._remote: set[str] = set()
        self.hub_failure: str | None = None  # why the local cache stands in for the hub
        if Path(model).is_dir():
            if revision:
                raise BuildError(f"--revision is for a hub id, and {model} is a folder")
            self.folder = Path(model)
            self.name = Path(os.path.abspath(model)).name  # noqa: PTH100 - a link keeps its name
        elif Path(model).exists():
            raise BuildError(f"{model} is a file; give the folder that holds config.json")
        else:
            self.name = self._repository = _hub_id(model)
            self.folder = self._fetch_settings(self._repository, revision)
        if not (self.folder / "config.json").is_file():
            raise BuildError(f"{model} has no config.json")

    def weight_files(self) -> list[Path]:
        if self._has(_SINGLE):
            names = [_SINGLE]
        elif self._has(_INDEX):
            names = self._shard_names()
        elif self.hub_failure:
            raise BuildError(f"{self.hub_failure}, and its weights are not in the local cache")
        else:
            raise BuildError(f"{self.name} has no {_SINGLE} and no {_INDEX}. {_NO_PICKLES}")
        if missing := [name for name in names if not self._has(name)]:
            raise BuildError(f"{self.name} lacks {missing[0]}, which {_INDEX} lists")
        self._download(self._remote.intersection(names))
        return [self.folder / name for name in names]

    def module_weight_file(self, folder: str) -> Path:
        """That of one of sentence-transformers' modules."""
        if not self._has(name := f"{folder}/{_SINGLE}"):
            raise BuildError(f"{self.name} has no {name}. {_NO_PICKLES}")
        self._download(self._remote & {name})
        return self.folder / name

    def _has(self, name: str) -> bool:
        return name in self._remote or (self.folder / name).is_file()

    def _shard_names(self) -> list[str]:
        try:
            index = json.loads((self.folder / _INDEX).read_bytes())
            return sorted(set(map(os.fspath, index["weight_map"].values())))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BuildError(f"{_INDEX} of {self.name} is not a valid index: {error!r}") from None

    def _fetch_settings(self, repository: str, revision: str | None) -> Path:
        try:
            with _explained(repository, revision):
                info = hub.model_info(repository, revision=revision)
        except _UnreachableError as error:
            config = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
            if not isinstance(config, str):
                raise
            self.hub_failure = str(error)
            self.revision = Path(config).parent.name
            return Path(config).parent
        self.revision = info.sha
        self._remote = {file.rfilename for file in info.siblings or []}
        if "config.json" not in self._remote:
            raise BuildError(f"{repository} has no config.json")
        settings = (
            name
            for name in self._remote
            if name.endswith(_SETTINGS) and _SETTINGS_FOLDERS.fullmatch(name.rpartition("/")[0])
        )
        self._download(settings)
        # By name too, so that the cache can resolve the name when the hub is out of reach.
        with _explained(repository, revision):
            hub.hf_hub_download(repository, "config.json", revision=revision)
        return self._download(["config.json"])[0].parent

    def _download(self, names: Iterable[str]) -> list[Path]:
        repository = self._repository or ""
        with _explained(repository, self.revision):
            return [
                Path(hub.hf_hub_download(repository, name, revision=self.revision))
                for name in sorted(names)
            ]


def read_json(file: Path, kind: type = dict) -> Any:
    """A file that is not there counts as empty."""
    try:
        content = json.loads(file.read_bytes()) if file.is_file() else kind()
    except ValueError as error:
        raise BuildError(f"{file.name} is not valid JSON: {error}") from None
    if not isinstance(content, kind):
        raise BuildError(f"{file.name} is not a JSON {'object' if kind is dict else 'array'}")
    return content


class _UnreachableError(BuildError):
    pass


def _hub_id(model: str | os.PathLike[str]) -> str:
    try:
        hub.utils.validate_repo_id(model)  # type: ignore[attr-defined,arg-type]
    except hub_errors.HFValidationError:
        raise BuildError(f"{model} is neither a folder nor a hub id") from None
    return str(model)


@contextmanager
def _explained(repository: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise BuildError(
            f"{repository} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise BuildError(f"{repository} has no revision {revision!r}") from None
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise BuildError(
                f"{repository} is not a folder, and the hub has no such model or refuses access "
                f"(HTTP {status}). Check the name; for a private model, run `hf auth login`."
            ) from None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise _UnreachableError(f"cannot fetch {repository} from the hub: {reason}") from None
