"""What `aotpack unpack` writes: one platform's code, and the C library with its description."""

from pathlib import PurePosixPath

import xxhash

from aotpack.runtime.errors import OptionError
from aotpack.runtime.package import Package
from aotpack.targets.cpu.run.description import PROMPT_TABLES, Files, description
from aotpack.targets.cpu.run.libraries import Library, host_platform, platforms_of
from aotpack.targets.cpu.run.sources import SOURCE_ARCHIVE

HEADER = "cpu/aotpack.h"
DESCRIPTION = "model.bin"
_C_LIBRARY = {
    "linux": ("libaotpack.so",),
    "macos": ("libaotpack.dylib",),
    "windows": ("aotpack.dll", "aotpack.lib"),
}


def c_library_members(platform: str) -> dict[str, str]:
    """By their names in the folder: the library, and then any import library."""
    return {name: f"cpu/{platform}/{name}" for name in _C_LIBRARY[platform.partition("-")[0]]}


def unpacked_files(package: Package, platform: str | None) -> Files:
    libraries: list[Library] = package.manifest["target_settings"]["libraries"]
    platform = _choose(platform, platforms_of(package), package.name)
    files: dict[str, bytes | memoryview] = {
        name: package.view(name)
        for name in package.manifest["members"]
        if _platform_of(name) in (None, platform) and name != SOURCE_ARCHIVE
    }
    if HEADER in files:
        files["aotpack.h"] = files.pop(HEADER)
        for name, member in c_library_members(platform).items():
            files[name] = files.pop(member)
        variants = [
            _named_by_content(library, files)
            for library in libraries
            if library["platform"] == platform
        ]
        files[DESCRIPTION] = description(package.manifest, variants, files)
        files.pop(PROMPT_TABLES, None)  # the description has taken them in
    return files


def _named_by_content(library: Library, files: dict[str, bytes | memoryview]) -> Library:
    """Renames its file. dlopen knows a library by its path, so if a new model took the place of
    one that is still open, it would be given the old one's code."""
    code, path = files.pop(library["member"]), PurePosixPath(library["member"])
    name = str(path.with_stem(f"{path.stem}-{xxhash.xxh64_hexdigest(code)}"))
    files[name] = code
    return {**library, "member": name}


def _platform_of(member: str) -> str | None:
    parts = member.split("/")
    return parts[1] if len(parts) == 3 and parts[0] == "cpu" else None


def _choose(platform: str | None, platforms: list[str], package: str) -> str:
    chosen = platform or (platforms[0] if len(platforms) == 1 else host_platform())
    if chosen not in platforms:
        raise OptionError(
            f"{package} was not built for {chosen}. Give --platform one of: {', '.join(platforms)}"
        )
    return chosen
