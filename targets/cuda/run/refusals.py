"""Packages that ONNX Runtime would load on a GPU, and then fail on or answer wrongly."""

from aotpack.runtime.errors import PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.replay import has_experts
from aotpack.targets.cuda.run.gpu import Gpu

AMPERE = (8, 0)
_GROUP = 64  # inputs that share a zero point
_PADDED = 3  # the first layout that pads int4 experts


def require_runnable(package: Package, gpu: Gpu) -> None:
    _require_capability(package, gpu)
    if package.manifest["target_settings"]["layout_version"] < _PADDED and _has_odd_experts(
        package
    ):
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


def _has_odd_experts(package: Package) -> bool:
    graphs = (package.json(f"graphs/{name}.json") for name in package.manifest["programs"])
    layers = (
        [node["arguments"][part] for part in ("gate_up", "down")]
        for graph in (graphs if has_experts(package) else ())
        for node in graph["nodes"]
        if node["op"] == "fused_moe"
    )
    return any(
        all(matrix["format"] == "int4" for matrix in layer)
        and any(-(-matrix["shape"][1] // _GROUP) % 2 for matrix in layer)
        for layer in layers
    )
