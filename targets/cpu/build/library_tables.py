"""Adds the tables by which the C library turns text, messages and pictures into tokens."""

from aotpack.builder.package_writer import PackageWriter
from aotpack.runtime.inputs.prompts import TOKENIZER
from aotpack.runtime.package import Package
from aotpack.targets.cpu.build.library_chat import chat_tables
from aotpack.targets.cpu.build.library_tokenizer import tokenizer_tables
from aotpack.targets.cpu.build.library_vision import vision_tables
from aotpack.targets.cpu.run.description import PROMPT_TABLES, TOKENIZER_TABLES
from aotpack.targets.cpu.run.sections import pack_sections


def add_tables(package: Package, writer: PackageWriter) -> None:
    writer.add(TOKENIZER_TABLES, tokenizer_tables(package.text(TOKENIZER)))
    writer.add(PROMPT_TABLES, pack_sections(chat_tables(package) | vision_tables(package.manifest)))
