"""Gives a cpu package another chat template or other sampling defaults, which saves a build."""

import copy

from aotpack.builder.package_writer import writing
from aotpack.runtime.inputs.prompts import CHAT
from aotpack.runtime.package import Package
from aotpack.targets.cpu.build.tables.chat import chat_tables
from aotpack.targets.cpu.build.tables.sampling import sampling_tables
from aotpack.targets.cpu.run.description import PROMPT_TABLES
from aotpack.targets.cpu.run.sections import pack_sections, read_sections


def remade(source, destination, templates=None, **model):
    """`templates` are chat.json's, and `model` has new values for the manifest's."""
    package = Package.open(source)
    manifest = copy.deepcopy(package.manifest)
    manifest["model"].update(model)
    chat = package.json(CHAT) | ({} if templates is None else {"templates": templates})
    with writing(destination) as writer:
        for member in package.manifest["members"]:
            if member not in (CHAT, PROMPT_TABLES):
                writer.add(member, [package.view(member)])
        writer.add_json(CHAT, chat)
        manifest["members"] = writer.members
        old = read_sections(package.view(PROMPT_TABLES))
        others = {name: each for name, each in old.items() if not name.startswith("chat.")}
        new = chat_tables(writer.preview(manifest)) | sampling_tables(manifest)
        writer.add(PROMPT_TABLES, pack_sections(others | new))
        writer.add_manifest(manifest)
    return destination
