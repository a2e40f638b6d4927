"""Packages that ONNX Runtime would load on a GPU, and then fail on or answer wrongly."""

from collections.abc import Iterator
from typing import Any

from aotpack.runtime.errors import PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.replay import has_experts
from aotpack.targets.cuda.run.gpu import Gpu

AMPERE = (8, 0)
_GROUP = 64  # inputs that share a zero point
_EXPERT_MATRICES = {"fused_moe": ("gate_up", "down"), "routed_experts": ("up", "down")}
_PADDED = 3  # the first layout that pads int4 experts


def require_runnable(package: Package, gpu: Gpu) -> None:
    _require_capability(package, gpu)
    layout = package.manifest["target_settings"]["layout_version"]
    if layout < _PADDED and has_experts(package) and any(map(_has_odd_groups, _experts(package))):
        raise PackageError(
            f"{package.name} has int4 experts with an odd number of groups, which ONNX Runtime "
            "misreads on a GPU. Build it again, or pass --device cpu."
        )


def _require_capability(package: Package, gpu: Gpu) -> None:
    needs = {
        "its experts": has_experts(package),
        "its attention sinks": "biased_paged_attention" in package.manifest["ops"],
        "its bfloat16": package.manifest["target_settings"]["activations"] == "bfloat16",
    }
    capability = gpu.driver.capability
    if capability < AMPERE and (reasons := [reason for reason, holds in needs.items() if holds]):
        raise PackageError(
            f"{package.name} needs compute capability 8.0 for {' and '.join(reasons)}, and "
            f"{gpu.name} has {capability[0]}.{capability[1]}"
        )


def _experts(package: Package) -> Iterator[list[dict[str, Any]]]:
    """The two matrices of each layer that has them."""
    for program in package.manifest["programs"]:
        for node in package.json(f"graphs/{program}.json")["nodes"]:
            if names := _EXPERT_MATRICES.get(node["op"]):
                yield [node["arguments"][name] for name in names]


def _has_odd_groups(matrices: list[dict[str, Any]]) -> bool:
    is_int4 = all(matrix["format"] == "int4" for matrix in matrices)
    return is_int4 and any(-(-matrix["shape"][1] // _GROUP) % 2 for matrix in matrices)
