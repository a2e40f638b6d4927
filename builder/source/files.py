"""Finds a model's files: its base's or its GGUF file, and its adapter's."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path, PurePosixPath

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.progress import Progress
from aotpack.builder.source.gguf.file import GgufFile
from aotpack.builder.source.gguf.settings import write_settings
from aotpack.builder.source.json_files import read_json
from aotpack.builder.source.lora.overlay import overlay_settings
from aotpack.builder.source.repository import Repository

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"

# In the order in which transformers prefers them.
_WHOLE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_WEIGHTS = tuple(name + end for name in _WHOLE_WEIGHTS for end in ("", ".index.json"))
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_DISTRIBUTED = "shard-?????-model-?????-of-?????.safetensors"

Location = str | os.PathLike[str]


class CheckpointFiles:
    def __init__(
        self,
        model: Location,
        revision: str | None = None,
        lora: Location | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._progress = progress or Progress()
        self.adapter = self._open_adapter(lora) if lora else None
        self.gguf: GgufFile | None = None
        if os.fspath(model).lower().endswith(".gguf") and not Path(model).is_dir():
            self._open_gguf(model, revision)
        else:
            self._open_base(model, revision)
        self.revision = self.base.revision
        # It has the settings as transformers reads them, and perhaps no weights.
        self.folder = self.base.folder
        if self.gguf:
            self.folder = write_settings(self.gguf, self._new_folder())
        if self.adapter and self.adapter is not self.base:
            self.folder = overlay_settings(self.folder, self.adapter.folder, self._new_folder())

    @property
    def repositories(self) -> list[Repository]:
        """The adapter's comes first."""
        return list(dict.fromkeys(filter(None, (self.adapter, self.base))))

    def weight_files(self, named: str | None = None) -> list[Path]:
        """The base's. `named` is the config's `transformers_weights`, in place of the usual."""
        base = self.base
        if shard := next(base.folder.glob(_DISTRIBUTED), None):
            raise UnsupportedModelError(
                f"{self.name} is a distributed checkpoint ({shard.name}). Load it in transformers, "
                "and save it whole with save_pretrained."
            )
        if named is not None and not base.has(_checked_name(named)) and not base.hub_failure:
            raise BuildError(f"{self.name} lacks {named}, which transformers_weights names")
        first = _first_in(base, _WEIGHTS if named is None else (_checked_name(named),))
        names = self._shard_names(first) if first.endswith(".json") else [first]
        if missing := [name for name in names if not base.has(name)]:
            raise BuildError(f"{self.name} lacks {missing[0]}, which {first} lists")
        return list(map(base.fetch, names))

    def adapter_weight_file(self) -> Path:
        assert self.adapter
        return self.adapter.fetch(_first_in(self.adapter, _ADAPTER_WEIGHTS))

    def module_weight_file(self, folder: str) -> Path:
        """That of one of sentence-transformers' modules."""
        owner = next((x for x in self.repositories if x.has(f"{folder}/{CONFIG}")), self.base)
        return owner.fetch(_first_in(owner, tuple(f"{folder}/{name}" for name in _WHOLE_WEIGHTS)))

    def _open_adapter(self, lora: Location) -> Repository:
        name, _, revision = (lora, "", "") if Path(lora).exists() else str(lora).partition("@")
        return Repository(name, revision or None, self._progress, (ADAPTER_CONFIG,))

    def _open_base(self, model: Location, revision: str | None) -> None:
        self.base = given = Repository(model, revision, self._progress, (CONFIG, ADAPTER_CONFIG))
        if given.has(ADAPTER_CONFIG):
            if self.adapter:
                raise BuildError(f"{given.name} holds an adapter already, so it takes no --lora")
            self.adapter = given
            # Some trainers save the base's config beside an adapter, and none of its weights.
            if not given.has(CONFIG) or not any(map(given.has, _WEIGHTS)):
                self.base = self._base_of(given, model)
        self.name = self.base.name

    def _base_of(self, adapter: Repository, as_given: Location) -> Repository:
        settings = read_json(adapter.folder / ADAPTER_CONFIG)
        advice = f"Name its base model: aotpack build BASE --lora {as_given}"
        if not (model := str(settings.get("base_model_name_or_path") or "")):
            raise BuildError(f"the adapter {adapter.name} does not say what it adapts. {advice}")
        revision = None if Path(model).is_dir() else settings.get("revision")
        try:
            base = Repository(model, revision, self._progress, (CONFIG,))
        except BuildError as error:
            reason = str(error).rstrip(".")
            message = f"cannot find the base of the adapter {adapter.name}: {reason}. {advice}"
            raise BuildError(message) from None
        if base.has(ADAPTER_CONFIG):
            raise UnsupportedModelError(
                f"the base of the adapter {adapter.name}, {base.name}, holds an adapter too. Merge "
                "that one first, with peft's merge_and_unload()."
            )
        return base

    def _open_gguf(self, model: Location, revision: str | None) -> None:
        """A local file, or OWNER/REPO/FILE on the hub."""
        path = Path(model)
        where: Location
        if path.is_file():
            where, file = path.parent, path.name
        elif len(path.parts) > 2 and not path.is_absolute() and not Path(path.parts[0]).is_dir():
            where, file = "/".join(path.parts[:2]), "/".join(path.parts[2:])
        else:
            raise BuildError(f"{model} is neither a file nor OWNER/REPO/FILE on the hub")
        self.base = Repository(where, revision, self._progress, (file,))
        self.name = f"{where}/{file}" if self.base.revision else file
        self.gguf = GgufFile(self.base.fetch(file), file)

    def _new_folder(self) -> Path:
        folder = tempfile.mkdtemp(prefix="aotpack-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    def _shard_names(self, index_name: str) -> list[str]:
        try:
            index = read_json(self.base.fetch(index_name))
            return sorted(set(map(os.fspath, index["weight_map"].values())))
        except (KeyError, TypeError, AttributeError) as error:
            message = f"{index_name} of {self.name} is not a valid index: {error!r}"
            raise BuildError(message) from None


def _first_in(repository: Repository, names: tuple[str, ...]) -> str:
    if first := next(filter(repository.has, names), None):
        return first
    if repository.hub_failure:
        raise BuildError(f"{repository.hub_failure}, and its weights are not in the local cache")
    raise BuildError(f"{repository.name} has no weights: none of {', '.join(names)}")


def _checked_name(weights: object) -> str:
    path = PurePosixPath(str(weights))
    is_inside = not path.is_absolute() and ".." not in path.parts
    if not is_inside or not path.name.endswith((".safetensors", ".safetensors.index.json")):
        raise BuildError(
            "transformers_weights in config.json must name a safetensors file or index inside the "
            f"checkpoint, not {weights!r}"
        )
    return str(path)
