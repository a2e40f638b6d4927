"""The cuda target's `Compiler`."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import onnx
import torch

from aotpack.builder.compiler import Arithmetic, Lowering, Variant, accelerator_variant
from aotpack.builder.graph import Graph
from aotpack.builder.package_writer import PackageWriter
from aotpack.builder.passes.cache_groups import can_share_tensors
from aotpack.builder.passes.dump import dump_text
from aotpack.builder.progress import Progress
from aotpack.runtime.package import Package
from aotpack.targets.cuda.build.decode_plan import plan_decode
from aotpack.targets.cuda.build.emitter import Emitter
from aotpack.targets.cuda.build.lowerings import RULES
from aotpack.targets.cuda.build.matrices import linear
from aotpack.targets.cuda.run.decode.plan import member_of
from aotpack.targets.cuda.run.decode.policy import WITH_KERNELS, will_verify_kernels
from aotpack.targets.cuda.run.executor import LAYOUT_VERSION, CudaExecutor


class CudaCompiler:
    def __init__(
        self, weights: str, options: Mapping[str, Any], lowerings: Mapping[str, Lowering]
    ) -> None:
        self._weights = weights
        self._lowerings = lowerings
        self._arithmetic: Arithmetic = "bfloat16" if weights == "bf16" else "float16"
        self.float16_activations = self._arithmetic == "float16"
        # A plugin's products get the int4 that every other target does.
        self.centered_int4 = lowerings["linear"] is linear

    def check(self, graphs: Mapping[str, Graph]) -> None:
        self._lower(graphs)

    def takes_cache_groups(self, decoder: Graph) -> bool:
        return can_share_tensors(decoder)

    def compile(
        self, graphs: Mapping[str, Graph], package: PackageWriter, progress: Progress
    ) -> dict[str, Any]:
        emitters = self._lower(graphs)
        total = sum(emitter.weights.size for emitter in emitters.values())
        progress.stage(f"Packing {self._weights} weights", total=total)
        for name, emitter in emitters.items():
            dump_text(f"{name}.onnx.txt", partial(onnx.printer.to_text, emitter.model))
            package.add(f"cuda/{name}.onnx", emitter.model.SerializeToString())
            if plan := plan_decode(graphs[name], emitter, RULES.overridden(self._lowerings)):
                dump_text(f"{name}.decode.json", partial(json.dumps, plan, indent=1))
                package.add(member_of(name), json.dumps(plan).encode())
            package.add(f"cuda/{name}.data", emitter.weights.chunks(progress))
        head_dims = [layer["head_dim"] for e in emitters.values() for layer in e.layers]
        return {
            "layout_version": LAYOUT_VERSION,
            "activations": self._arithmetic,
            # FlashAttention is chosen only where a block holds whole tiles of keys.
            "block_size": 256 if min(head_dims, default=0) <= 64 else 128,
            "layers": {name: emitter.layers for name, emitter in emitters.items()},
            "states": {name: emitter.states for name, emitter in emitters.items()},
        }

    def variants(self, package: Package) -> list[Variant]:
        device = CudaExecutor.find_device()
        has_kernels = device and will_verify_kernels(package)
        hardware = WITH_KERNELS if has_kernels else "an NVIDIA GPU"
        return [accelerator_variant("cuda", self._arithmetic, device, hardware)]

    def _lower(self, graphs: Mapping[str, Graph]) -> dict[str, Emitter]:
        dtype = getattr(torch, self._arithmetic)
        return {
            name: Emitter(name, *RULES.apply(name, graph, self._lowerings), dtype)
            for name, graph in graphs.items()
        }
