"""What `aotpack inspect` says of a tpu package, or of any other that holds StableHLO."""

from aotpack.runtime.package import Package
from aotpack.runtime.sizes import format_size
from aotpack.runtime.targets import Description
from aotpack.targets.program_inputs import block_tables
from aotpack.targets.tpu.run.index import INDEX, WEIGHTS, Index


def describe(package: Package) -> Description:
    index: Index = package.json(INDEX)
    settings, facts = package.manifest["target_settings"], {}
    if "libtpu" in settings:  # it has executables
        facts["libtpu"] = " ".join(settings["libtpu"].split())
        if blocks := settings["blocks"]:
            groups = len(block_tables(package.manifest["programs"]["decoder"]))
            size, tokens = format_size(blocks * index["block_bytes"]), blocks * index["block_size"]
            shared = f", which {groups} cache groups share" if groups > 1 else ""
            facts["Compiled-in cache"] = f"{size}, for {tokens:,} tokens{shared}"
        parts = settings["bytes_per_chip"]
        each = ", ".join(f"{name} {format_size(size)}" for name, size in parts.items() if size)
        facts["On each chip"] = f"{format_size(sum(parts.values()))} ({each})"
    return Description(
        weight_bytes=len(package.view(WEIGHTS)),
        cache_bytes_per_token=index["block_bytes"] / index["block_size"],
        state_bytes=index["state_bytes"],
        can_copy_state=True,
        facts=facts,
    )
