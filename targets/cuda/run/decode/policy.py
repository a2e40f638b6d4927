"""Where our kernels run. The check route proves only their references, so a GPU must have."""

from aotpack.runtime.package import Package
from aotpack.targets.cuda.run.decode.plan import member_of
from aotpack.targets.cuda.run.driver import Driver
from aotpack.targets.cuda.run.refusals import AMPERE

WITH_KERNELS = "an NVIDIA GPU, with aotpack's decode kernels"  # a variant's `ran_on`
# Of the free memory, for the weights' second copy. A larger model gains less from the kernels.
_MOST_SHARE = 1 / 8


def may_use_kernels(package: Package, program: str, driver: Driver) -> bool:
    """Once ONNX Runtime has its weights. A build that is being verified has no variants yet."""
    variants = package.manifest["verification"]["variants"]
    is_proven = all(variant.get("ran_on") == WITH_KERNELS for variant in variants)
    return is_proven and _suits(package, program, driver, taken=0)


def will_verify_kernels(package: Package) -> bool:
    """Before anything is loaded, so it allows amply for what will be."""
    is_planned = member_of("decoder") in package
    return is_planned and _suits(package, "decoder", Driver(0), taken=3 * package.size)


def _suits(package: Package, program: str, driver: Driver, taken: int) -> bool:
    room = _MOST_SHARE * (driver.free_memory() - taken)
    return driver.capability >= AMPERE and len(package.view(f"cuda/{program}.data")) <= room
