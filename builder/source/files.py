"""A checkpoint's files, in a folder or on the hub. Weights are fetched only when asked for."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from aotpack.builder.errors import BuildError, UnsupportedModelError

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"
_DISTRIBUTED = "shard-?????-model-?????-of-?????.safetensors"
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
        self._require_a_whole_model(self.has)

    def weight_files(self, named: str | None = None) -> list[Path]:
        """`named` is the config's `transformers_weights`, which replaces the usual names."""
        if shard := next(self.folder.glob(_DISTRIBUTED), None):
            raise UnsupportedModelError(
                f"{self.name} is a distributed checkpoint ({shard.name}). Load it in transformers, "
                "and save it whole with save_pretrained."
            )
        candidates = [_SINGLE, _INDEX] if named is None else [_checked_name(named)]
        first = next(filter(self.has, candidates), None)
        if not first and self.hub_failure:
            raise BuildError(f"{self.hub_failure}, and its weights are not in the local cache")
        if not first and named:
            raise BuildError(f"{self.name} lacks {named}, which transformers_weights names")
        if not first:
            raise BuildError(f"{self.name} has no {_SINGLE} and no {_INDEX}. {_NO_PICKLES}")
        names = self._shard_names(first) if first.endswith(".json") else [first]
        if missing := [name for name in names if not self.has(name)]:
            raise BuildError(f"{self.name} lacks {missing[0]}, which {first} lists")
        self._download(self._remote.intersection(names))
        return [self.folder / name for name in names]

    def refuse_pickles(self) -> None:
        """Goes by the files' names, and takes a checkpoint that has no weights at all."""
        names = self._remote | {file.name for file in self.folder.iterdir()}
        is_pickled = any(name.startswith("pytorch_model") for name in names)
        if is_pickled and not any(".safetensors" in name for name in names):
            raise BuildError(f"{self.name} has no {_SINGLE} and no {_INDEX}. {_NO_PICKLES}")

    def module_weight_file(self, folder: str) -> Path:
        """That of one of sentence-transformers' modules."""
        if not self.has(name := f"{folder}/{_SINGLE}"):
            raise BuildError(f"{self.name} has no {name}. {_NO_PICKLES}")
        self._download(self._remote & {name})
        return self.folder / name

    def has(self, name: str) -> bool:
        return name in self._remote or (self.folder / name).is_file()

    def _require_a_whole_model(self, has: Callable[[str], bool]) -> None:
        if has(_ADAPTER):
            raise UnsupportedModelError(
                f"{self.name} holds an adapter ({_ADAPTER}), which a build cannot apply. Merge it "
                "into its base model with peft's merge_and_unload(), save that and the tokenizer "
                f"to a new folder, and build from there. If it is merged already, remove that file."
            )
        if not has("config.json"):
            raise BuildError(f"{self.name} has no config.json")

    def _shard_names(self, index_name: str) -> list[str]:
        if not (file := self.folder / index_name).is_file():
            self._download([index_name])
        try:
            return sorted(set(map(os.fspath, read_json(file)["weight_map"].values())))
        except (KeyError, TypeError, AttributeError) as error:
            message = f"{index_name} of {self.name} is not a valid index: {error!r}"
            raise BuildError(message) from None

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
        self._require_a_whole_model(self._remote.__contains__)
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


def _checked_name(weights: object) -> str:
    path = PurePosixPath(str(weights))
    is_inside = not path.is_absolute() and ".." not in path.parts
    if not is_inside or not path.name.endswith((".safetensors", ".safetensors.index.json")):
        raise BuildError(
            "transformers_weights in config.json must name a safetensors file or index inside the "
            f"checkpoint, not {weights!r}"
        )
    return str(path)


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
