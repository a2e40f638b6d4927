"""Loads a server's packages at its start, and again when their files have changed."""

import asyncio
import gc
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from aotpack.runtime.api.frontend import Frontend
from aotpack.runtime.errors import AotpackError, OptionError, PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import default_name
from aotpack.runtime.package.tasks import tasks_of
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.server.models import Models
from aotpack.runtime.server.service import Service, open_frontend

_MEDIA_SIZES = ("min_pixels", "max_pixels", "fps", "num_frames", "max_video_pixels")

logger = logging.getLogger("aotpack")


@dataclass
class Source:
    location: str  # a path or a URL
    open: Callable[[], Package]


class Loaded(NamedTuple):
    package: Package
    frontend: Frontend
    names: tuple[str, ...]


class Loader:
    def __init__(self, sources: Sequence[Source], options: EngineOptions) -> None:
        self._sources, self._options = sources, options
        self._stamps = [_stamp(source.location) for source in sources]
        self._is_asked = asyncio.Event()

    def load_all(self, given_names: tuple[str, ...]) -> list[Loaded]:
        packages = [source.open() for source in self._sources]
        with ExitStack() as on_failure:
            loaded = []
            for package, names in zip(packages, _names(packages, given_names), strict=True):
                frontend = open_frontend(package, self._options_for(package))
                on_failure.callback(frontend.close)
                loaded.append(Loaded(package, frontend, names))
            on_failure.pop_all()
        return loaded

    def ask_to_reload(self) -> None:
        self._is_asked.set()

    async def reload_when_asked(self, models: Models) -> None:
        async with asyncio.TaskGroup() as retiring:
            while await self._is_asked.wait():
                self._is_asked.clear()
                for index, name in enumerate([service.names[0] for service in models.services]):
                    try:
                        has_changed = await self._reload(models, index)
                    except Exception as error:
                        is_fault = not isinstance(error, AotpackError)
                        logger.error("Still serving the old %s: %s", name, error, exc_info=is_fault)
                        continue
                    logger.info("Reloaded %s." if has_changed else "%s has not changed.", name)
                    if has_changed:
                        retiring.create_task(_retire(models, models.draining[-1]))

    async def _reload(self, models: Models, index: int) -> bool:
        source = self._sources[index]
        if (stamp := _stamp(source.location)) and stamp == self._stamps[index]:
            return False
        old = models.services[index]
        loaded = await asyncio.to_thread(self._load_if_other, source, old.package)
        if loaded:
            with ExitStack() as on_failure:
                on_failure.callback(loaded[1].close)
                _require_as_much_room(loaded[1], old.frontend)
                models.replace(index, *loaded)
                on_failure.pop_all()
        self._stamps[index] = stamp
        return bool(loaded)

    def _load_if_other(self, source: Source, old: Package) -> tuple[Package, Frontend] | None:
        package = source.open()
        if package.manifest == old.manifest:  # which has each member's checksum
            return None
        had, has = (", ".join(tasks_of(each.manifest["model"])) for each in (old, package))
        if has != had:
            raise PackageError(f"the tasks of {package.name} are now {has}, and were {had}")
        return package, open_frontend(package, self._options_for(package))

    def _options_for(self, package: Package) -> EngineOptions:
        """Among several packages, a flag holds for each as far as it can."""
        options, model = self._options, package.manifest["model"]
        if len(self._sources) == 1:
            return options
        changes: dict[str, Any] = {}
        if options.max_model_len:
            changes["max_model_len"] = min(options.max_model_len, model["max_model_len"])
        if "generate" not in tasks_of(model):
            changes |= dict.fromkeys(("speculative_config", "chat_template"))
        if "vision" not in model:
            changes |= dict.fromkeys(_MEDIA_SIZES)
        return replace(options, **changes)


def _require_as_much_room(new: Frontend, old: Frontend) -> None:
    """On a GPU, the new cache gets only what the old one leaves free, and never grows."""
    length, before = new.engine.max_model_len, old.engine.max_model_len
    if length < min(before, new.model["max_model_len"]):
        raise OptionError(
            f"the new cache would hold a sequence of {length} tokens, and the old holds {before}. "
            "Restart the server, with a --kv-cache-memory that is enough and fits twice."
        )


async def _retire(models: Models, old: Service) -> None:
    await models.retire(old)
    del old
    # What was loaded at the start is frozen, and its cycles hold the package's memory.
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def _names(packages: Sequence[Package], given: tuple[str, ...]) -> list[tuple[str, ...]]:
    if len(packages) == 1:
        return [given or (default_name(packages[0].manifest),)]
    names = given or tuple(default_name(package.manifest) for package in packages)
    if len(names) != len(packages):
        raise OptionError(
            f"--served-model-name needs one name for each of {len(packages)} packages"
        )
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise OptionError(
            f"{count} packages are named {name}; tell them apart with --served-model-name"
        )
    return [(name,) for name in names]


def _stamp(location: str) -> tuple[int, ...] | None:
    """None for a URL, and for a file that is missing."""
    with suppress(OSError, ValueError):
        status = os.stat(location)  # noqa: PTH116
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
