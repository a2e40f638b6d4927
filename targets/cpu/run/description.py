"""model.bin, which tells the C library what the manifest tells the Python runtime."""

import struct
from collections.abc import Mapping

import xxhash

from aotpack.runtime.package.manifest import Manifest, PoolingSpec, ProgramSpec
from aotpack.targets.cpu.run.executor import WEIGHTS
from aotpack.targets.cpu.run.libraries import Library
from aotpack.targets.cpu.run.sections import c_string, pack_sections, read_sections

TOKENIZER_TABLES = "cpu/tokenizer.bin"
PROMPT_TABLES = "cpu/prompts.bin"  # the builder's own sections of model.bin

Files = Mapping[str, bytes | memoryview]


def description(manifest: Manifest, variants: list[Library], files: Files) -> bytes:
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
    if PROMPT_TABLES in files:
        sections |= read_sections(files[PROMPT_TABLES])
    return pack_sections(sections)


def _pooling(pooling: PoolingSpec) -> dict[str, bytes]:
    task: str = pooling["task"]
    if "chat" in pooling and pooling["chat"]["wraps_texts"]:
        # The library lacks these, and so refuses them by name.
        task = f"{'embed' if task == 'embed' else 'score'} by chat template"
    names = (task, pooling["method"], pooling["activation"])
    sections = {"pooling": b"".join(c_string(name, 24) for name in names)}
    if pooling["task"] == "classify":
        labels = (label.replace("\0", "?").encode(errors="replace") for label in pooling["labels"])
        sections["labels"] = b"".join(label + b"\0" for label in labels)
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
