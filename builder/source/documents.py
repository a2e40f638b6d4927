"""Where a package came from, with the model cards and licences that it carries."""

import re
from contextlib import suppress

from huggingface_hub import ModelCard

from aotpack.builder.errors import BuildError
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.repository import Repository
from aotpack.runtime.package.manifest import Origin, Source

_CARD = "README.md"
_DOCUMENT = re.compile(
    r"README\.md|(\w+[-_])?(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)([-_]\w+)?(\.md|\.txt|\.pdf)?",
    re.IGNORECASE | re.ASCII,
)
_LARGEST_MIB = 16


def describe_source(checkpoint: Checkpoint) -> tuple[Source, dict[str, bytes]]:
    """And the members that it names."""
    files, members = checkpoint.files, dict[str, bytes]()
    source = Source(
        model=files.name, revision=files.revision, architecture=checkpoint.model_class.__name__
    )
    if checkpoint.quantization:
        source["quantization"] = checkpoint.quantization
    if files.gguf and (licence := files.gguf.metadata.get("general.license")):
        source["license"] = str(licence)
    # A local GGUF file often lies among others' files, such as in a folder of downloads.
    if files.revision or not files.gguf:
        members |= _add_documents(source, "source", files.base)
    if files.adapter:
        source["adapter"] = Origin(model=files.adapter.name, revision=files.adapter.revision)
        if files.adapter is not files.base:
            members |= _add_documents(source["adapter"], "adapter", files.adapter)
    return source, members


def _add_documents(origin: Origin, folder: str, repository: Repository) -> dict[str, bytes]:
    names = filter(_DOCUMENT.fullmatch, repository.top_files())
    if members := {f"{folder}/{name}": _read(repository, name) for name in names}:
        origin["documents"] = list(members)
    if licence := _licence_in(members.get(f"{folder}/{_CARD}", b"")):
        origin["license"] = licence
    return members


def _read(repository: Repository, name: str) -> bytes:
    file = repository.fetch(name)
    if file.stat().st_size > _LARGEST_MIB << 20:
        raise BuildError(f"{name} of {repository.name} is over the limit of {_LARGEST_MIB} MiB")
    return file.read_bytes()


def _licence_in(card: bytes) -> str | None:
    if card:
        with suppress(Exception):  # a card is prose, and a fault in its header stops no build
            header = ModelCard(card.decode("utf-8-sig"), ignore_metadata_errors=True).data
            named = header.get("license_name") or header.get("license")
            return ", ".join(named) if isinstance(named, list) else named and str(named)
    return None
