"""What `aotpack unpack --sources` writes: a static library's sources, and the model's data."""

import io
import struct
import zipfile
import zlib

import xxhash

from aotpack.runtime.errors import PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.sizes import format_size
from aotpack.targets.cpu.run.description import TOKENIZER_TABLES, description
from aotpack.targets.cpu.run.executor import WEIGHTS
from aotpack.targets.cpu.run.libraries import Library

SOURCE_ARCHIVE = "cpu/sources.zip"
DATA = "model.data"
MAX_SOURCE_BYTES = 256 << 20
_HEADER = struct.Struct("<8sQ")  # magic, and the description's size
_ALIGNMENT = 64

Parts = list[bytes | memoryview]


def source_files(package: Package) -> dict[str, Parts]:
    if SOURCE_ARCHIVE not in package:
        raise PackageError(
            f"{package.name} holds no sources, since an older aotpack built it. Build it again."
        )
    members = {name: package.view(name) for name in package.manifest["members"]}
    # Listed as the code, the sources have their checksum in the description.
    code = Library(platform="static", variant="sources", member=SOURCE_ARCHIVE, features=[])
    described = description(package.manifest, [code], members)
    fingerprint = f"#define MODEL_FINGERPRINT 0x{xxhash.xxh64_hexdigest(described)}\n"
    files: dict[str, Parts] = {
        name: [content] for name, content in members.items() if not name.startswith("cpu/")
    }
    files |= {name: [content] for name, content in _extracted(package).items()}
    files["generated/fingerprint.h"] = [fingerprint.encode()]
    files[DATA] = _data(described, members[TOKENIZER_TABLES], members[WEIGHTS])
    return files


def _data(described: bytes, tokenizer: memoryview, weights: memoryview) -> Parts:
    """A package carries its own library/static/data_file.c, so this layout may never change."""
    parts: Parts = []
    for part in (_HEADER.pack(b"aotdata", len(described)), described, tokenizer):
        parts += [part, bytes(-len(part) % _ALIGNMENT)]
    return [*parts, weights]


def _extracted(package: Package) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(package.view(SOURCE_ARCHIVE))) as archive:
            entries = archive.infolist()
            if sum(entry.file_size for entry in entries) > MAX_SOURCE_BYTES:
                raise ValueError(f"they are over {format_size(MAX_SOURCE_BYTES)}")
            if any(entry.compress_type != zipfile.ZIP_DEFLATED for entry in entries):
                raise ValueError("one is not deflated")
            # Given a size, zipfile inflates no more than that.
            return {x.filename: archive.open(x).read(x.file_size) for x in entries}
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise PackageError(f"cannot read the sources in {package.name}: {error}") from None
