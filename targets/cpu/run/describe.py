"""What `aotpack inspect` says of a cpu package."""

from aotpack.runtime.package import Package
from aotpack.runtime.targets import Description
from aotpack.targets.cpu.run.executor import WEIGHTS
from aotpack.targets.cpu.run.libraries import platforms_of


def describe(package: Package) -> Description:
    settings = package.manifest["target_settings"]
    return Description(
        weight_bytes=len(package.view(WEIGHTS)),
        cache_bytes_per_token=settings["block_bytes"] / settings["block_size"],
        state_bytes=settings["state_bytes"],
        can_copy_state=True,
        is_batch_invariant=True,
        options={"platform": " and ".join(platforms_of(package))},
    )
