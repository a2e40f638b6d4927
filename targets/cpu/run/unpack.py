"""What `aotpack unpack` writes: one platform's code, and the C library with its description."""

import struct
from collections.abc import Mapping
from pathlib import PurePosixPath

import xxhash

from aotpack.runtime.errors import OptionError
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import Manifest, PoolingSpec, ProgramSpec
from aotpack.targets.cpu.run.executor import WEIGHTS
from aotpack.targets.cpu.run.libraries import Library, host_platform, platforms_of
from aotpack.targets.cpu.run.sections import c_string, pack_sections

HEADER = "cpu/aotpack.h"
TOKENIZER_TABLES = "cpu/tokenizer.bin"
DESCRIPTION = "model.bin"

Files = Mapping[str, bytes | memoryview]


def c_library_name(platform: str) -> str:
    return "libaotpack.dylib" if platform.startswith("macos") else "libaotpack.so"


def c_library_member(platform: str) -> str:
    return f"cpu/{platform}/{c_library_name(platform)}"


def unpacked_files(package: Package, platform: str | None) -> Files:
    libraries: list[Library] = package.manifest["target_settings"]["libraries"]
    platform = _choose(platform, platforms_of(package), package.name)
    files: dict[str, bytes | memoryview] = {
        name: package.view(name)
        for name in package.manifest["members"]
        if _platform_of(name) in (None, platform)
    }
    if HEADER in files:
        files["aotpack.h"] = files.pop(HEADER)
        files[c_library_name(platform)] = files.pop(c_library_member(platform))
        variants = [
            _named_by_content(library, files)
            for library in libraries
            if library["platform"] == platform
        ]
        files[DESCRIPTION] = _description(package.manifest, variants, files)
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


def _description(manifest: Manifest, variants: list[Library], files: Files) -> bytes:
    """library/description.h has these records. A package's own library reads them however old
    it is, so a later release may add sections, and may change none."""
    model, settings = manifest["model"], manifest["target_settings"]

    def file(name: str) -> bytes:
        checksum = xxhash.xxh64_intdigest(files[name])
        return struct.pack("<96sQQ", c_string(name, 96), len(files[name]), checksum)

    sections = {
        "model": struct.pack(
            "<32s4I2Q",
            c_string(variants[0]["platform"], 32),
            model["vocab_size"],
            min(model["max_model_len"], 2**31 - 1),
            model["long_context_after"] or 0,
            settings["block_size"],
            settings["block_bytes"],
            settings["state_bytes"],
        ),
        "end_tokens": struct.pack(f"<{len(model['end_token_ids'])}i", *model["end_token_ids"]),
        "weights": file(WEIGHTS),
        "tokenizer": file(TOKENIZER_TABLES),
        "variants": b"".join(
            c_string(variant["variant"], 32)
            + c_string(" ".join(variant["features"]), 256)
            + file(variant["member"])
            for variant in variants
        ),
    }
    if pooling := model.get("pooling"):
        sections |= _pooling(pooling)
    for number, name in enumerate(settings["programs"]):
        if name in ("decoder", "encoder", "head"):
            sections |= _program(name, number, manifest["programs"][name])
    return pack_sections(sections)


def _pooling(pooling: PoolingSpec) -> dict[str, bytes]:
    task: str = pooling["task"]
    if "chat" in pooling and pooling["chat"]["wraps_texts"] and task == "embed":
        task = "embed by chat template"  # which the library lacks, and so refuses by name
    names = (task, pooling["method"], pooling["activation"])
    sections = {"pooling": b"".join(c_string(name, 24) for name in names)}
    if "truncate_dim" in pooling:
        sections["truncate_dim"] = struct.pack("<I", pooling["truncate_dim"])
    if "default_prompt_name" in pooling:
        prompt = pooling["prompts"][pooling["default_prompt_name"]]
        sections["default_prompt"] = prompt["text"].encode() + b"\0"
        sections["pooled_from"] = struct.pack("<I", prompt["pooled_from"])
    return sections


def _program(name: str, number: int, program: ProgramSpec) -> dict[str, bytes]:
    return {
        name: struct.pack("<II", number, program["outputs"][0]["width"]),
        f"{name}.inputs": b"".join(
            struct.pack("<28sI", c_string(tensor["name"], 28), tensor["width"] or 0)
            for tensor in program["inputs"]
        ),
    }
