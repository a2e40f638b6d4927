"""The xpu target's `Compiler`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import openvino as ov

from aotpack.builder.compiler import Lowering, Variant, accelerator_variant
from aotpack.builder.graph import Graph, op_name
from aotpack.builder.ops import EXPERTS, PAGED_ATTENTIONS
from aotpack.builder.package_writer import PackageWriter
from aotpack.builder.passes.cache_groups import can_share_tensors
from aotpack.builder.passes.dump import dump_text
from aotpack.builder.progress import Progress
from aotpack.runtime.package import Package
from aotpack.targets.xpu.build.attention import kernel_takes
from aotpack.targets.xpu.build.emitter import Emitter
from aotpack.targets.xpu.build.lowerings import RULES
from aotpack.targets.xpu.build.serialize import serialize
from aotpack.targets.xpu.run.executor import (
    LAYOUT_VERSION,
    NO_F32_EXPERTS,
    XpuExecutor,
    gpu_refusal,
)

_LARGEST_FLOAT16 = 65504.0  # the check route computes in float32
_LAYOUT_WITHOUT_SINKS = 1  # whose runtimes would drop PagedAttention's sinks, and run the rest


class XpuCompiler:
    def __init__(
        self, weights: str, options: Mapping[str, Any], lowerings: Mapping[str, Lowering]
    ) -> None:
        self._weights = weights
        self._lowerings = lowerings
        self._precision = "f32" if weights == "f32" else "f16"
        self.float16_activations = self._precision == "f16"

    def check(self, graphs: Mapping[str, Graph]) -> None:
        """Every size is padded to what OpenVINO takes, so there is nothing to refuse."""

    def takes_cache_groups(self, decoder: Graph) -> bool:
        """Plain ops lay out their cache otherwise, and a soft cap's heads are not padded."""
        return can_share_tensors(decoder, lambda op: (kernel_takes(op), bool(op["softcap"])))

    def plain_ops(self, graphs: Mapping[str, Graph]) -> Collection[str]:
        layers = (node for graph in graphs.values() for node in graph.calls(*PAGED_ATTENTIONS))
        return {str(op_name(node)) for node in layers if not kernel_takes(node.kwargs)}

    def compile(
        self, graphs: Mapping[str, Graph], package: PackageWriter, progress: Progress
    ) -> dict[str, Any]:
        if self._precision == "f32" and any(graph.calls(*EXPERTS) for graph in graphs.values()):
            progress.warn(f"{NO_F32_EXPERTS}, so only --device cpu will run this package.")
        progress.stage("Lowering to OpenVINO")
        emitters = {
            name: Emitter(*RULES.apply(name, graph, self._lowerings), self._precision)
            for name, graph in graphs.items()
        }
        total = sum(emitter.weights.size for emitter in emitters.values())
        progress.stage(f"Packing {self._weights} weights", total=total)
        for name, emitter in emitters.items():
            xml, constants = serialize(emitter)
            dump_text(f"{name}.xml", xml.decode)
            package.add(f"xpu/{name}.xml", xml)
            package.add(f"xpu/{name}.bin", chain(emitter.weights.chunks(progress), [constants]))
            package.add_json(f"xpu/{name}.weights.json", emitter.weights.index())
        has_sinks = any("sinks" in layer for each in emitters.values() for layer in each.layers)
        return {
            "layout_version": LAYOUT_VERSION if has_sinks else _LAYOUT_WITHOUT_SINKS,
            "openvino": ov.get_version(),
            "precision": self._precision,
            "layers": {name: emitter.layers for name, emitter in emitters.items()},
        }

    def variants(self, package: Package) -> list[Variant]:
        device = XpuExecutor.find_device()
        if device and gpu_refusal(ov.Core(), device, package):
            device = None
        if not self.float16_activations:
            return [accelerator_variant("gpu", "float32", device, "an Intel GPU")]
        variant = accelerator_variant("gpu", "float16", device, "an Intel GPU")
        return [variant if device else replace(variant, largest_activation=_LARGEST_FLOAT16)]
