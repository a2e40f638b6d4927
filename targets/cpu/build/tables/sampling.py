"""The model's sampling defaults, for library/generation/sampler.c."""

import struct

from aotpack.runtime.package.manifest import Manifest
from aotpack.runtime.params.sampling import NEUTRAL


def sampling_tables(manifest: Manifest) -> dict[str, bytes]:
    defaults = manifest["model"]["sampling_defaults"]
    chosen = NEUTRAL | {name: value for name, value in defaults.items() if value is not None}
    top_k = min(max(int(chosen["top_k"]), 0), 2**31)
    names = ("temperature", "top_p", "min_p", "repetition_penalty")
    return {"chat.sampling": struct.pack("<I4f", top_k, *(chosen[name] for name in names))}
