"""How a model's pictures and clips are resized and cut, for library/vision.c."""

from aotpack.runtime.package.manifest import Manifest


def vision_tables(manifest: Manifest) -> dict[str, bytes]:
    return {}
