"""Adds the tables by which the C library turns text, messages and pictures into tokens."""

import json

from aotpack.builder.package_writer import PackageWriter
from aotpack.runtime.inputs.prompts import TOKENIZER
from aotpack.runtime.package import Package
from aotpack.targets.cpu.build.tables.chat import chat_tables
from aotpack.targets.cpu.build.tables.sampling import sampling_tables
from aotpack.targets.cpu.build.tables.tokenizer import tokenizer_tables
from aotpack.targets.cpu.build.tables.vision import vision_tables
from aotpack.targets.cpu.run.description import PROMPT_TABLES, TOKENIZER_TABLES
from aotpack.targets.cpu.run.sections import pack_sections


def add_tables(package: Package, writer: PackageWriter) -> None:
    tokenizer = package.text(TOKENIZER)
    writer.add(TOKENIZER_TABLES, tokenizer_tables(tokenizer, _placeholders(package, tokenizer)))
    manifest = package.manifest
    tables = chat_tables(package) | sampling_tables(manifest) | vision_tables(manifest)
    writer.add(PROMPT_TABLES, pack_sections(tables))


def _placeholders(package: Package, tokenizer_json: str) -> set[int]:
    """The tokens that stand for a picture or a clip, which a tokenizer may not call special."""
    if not (vision := package.manifest["model"].get("vision")):
        return set()
    specs = [vision, vision["video"]] if "video" in vision else [vision]
    texts = {spec["placeholder"] for spec in specs}
    added = json.loads(tokenizer_json)["added_tokens"]
    ids = {token["id"] for token in added if token["content"] in texts}
    return ids | {spec["token_id"] for spec in specs}
