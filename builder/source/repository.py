"""A folder, or a repository on the hub, whose large files are fetched only when asked for."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from aotpack.builder.errors import BuildError
from aotpack.builder.progress import Progress
from aotpack.runtime.package.hub_client import counter_class, without_logs

_SETTINGS = (".json", ".jinja", ".txt", ".model")
# sentence-transformers numbers its modules' folders.
_SETTINGS_FOLDERS = re.compile(r"|additional_chat_templates|\d+_\w+")


class Repository:
    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None,
        progress: Progress,
        marks: tuple[str, ...],
    ) -> None:
        """It must have one of the files in `marks`."""
        self.revision: str | None = None
        self.hub_failure: str | None = None  # why the local cache stands in for the hub
        self._remote: set[str] = set()
        self._progress = progress
        if Path(model).is_dir():
            if revision:
                raise BuildError(f"--revision is for a hub id, and {model} is a folder")
            self.folder = Path(model)
            self.name = Path(os.path.abspath(model)).name  # noqa: PTH100 - a link keeps its name
            self._first_of(marks, {file.name for file in self.folder.iterdir()})
        elif Path(model).exists():
            raise BuildError(f"{model} is a file; give the folder that holds {marks[0]}")
        else:
            self.name = _hub_id(model)
            self._fetch_settings(revision, marks)

    def has(self, name: str) -> bool:
        return name in self._remote or (self.folder / name).is_file()

    def top_files(self) -> list[str]:
        names = self._remote | {file.name for file in self.folder.iterdir() if file.is_file()}
        return sorted(name for name in names if "/" not in name)

    def fetch(self, name: str) -> Path:
        return self._download(name, self.revision) if name in self._remote else self.folder / name

    def _first_of(self, marks: tuple[str, ...], names: set[str]) -> str:
        if mark := next((mark for mark in marks if mark in names), None):
            return mark
        inside = [name for name in names if re.fullmatch(r"checkpoint-\d+|.*\.gguf", name)]
        advice = f". Name one of these in it: {', '.join(sorted(inside))}" if inside else ""
        raise BuildError(f"{self.name} has no {marks[0]}{advice}")

    def _fetch_settings(self, revision: str | None, marks: tuple[str, ...]) -> None:
        try:
            with _explained(self.name, revision):
                info = hub.model_info(self.name, revision=revision)
        except _UnreachableError as error:
            found = (hub.try_to_load_from_cache(self.name, x, revision=revision) for x in marks)
            cached = [(x, file) for x, file in zip(marks, found, strict=True) if type(file) is str]
            if not cached:
                raise
            self.folder = _root_of(Path(cached[0][1]), cached[0][0])
            self.hub_failure, self.revision = str(error), self.folder.name
            return
        self.revision = info.sha
        self._remote = {file.rfilename for file in info.siblings or []}
        mark = self._first_of(marks, self._remote)
        for name in sorted(self._remote):
            if name.endswith(_SETTINGS) and _SETTINGS_FOLDERS.fullmatch(name.rpartition("/")[0]):
                self.fetch(name)
        self.folder = _root_of(self.fetch(mark), mark)
        # By name too, so that the cache can resolve the name when the hub is out of reach.
        self._download(mark, revision)

    def _download(self, name: str, revision: str | None) -> Path:
        bar = counter_class(partial(self._progress.download, name))
        with _explained(self.name, revision), without_logs():
            return Path(hub.hf_hub_download(self.name, name, revision=revision, tqdm_class=bar))


class _UnreachableError(BuildError):
    pass


def _root_of(file: Path, name: str) -> Path:
    return file.parents[name.count("/")]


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
