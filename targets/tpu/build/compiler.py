"""The tpu target's `Compiler`."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from torch.fx import Node

from aotpack.builder.compiler import Lowering, Variant, accelerator_variant
from aotpack.builder.graph import Graph, arguments_of, op_name, value_of, weight_of
from aotpack.builder.ops import PAGED_ATTENTIONS
from aotpack.builder.package_writer import PackageWriter
from aotpack.builder.progress import Progress
from aotpack.builder.quantization.formats import FORMAT_BITS
from aotpack.builder.weights import Matrix
from aotpack.runtime.errors import OptionError
from aotpack.runtime.package import Package
from aotpack.runtime.sizes import format_size, parse_size
from aotpack.targets.tpu.build.context import Kernels
from aotpack.targets.tpu.build.fit import Footprint
from aotpack.targets.tpu.build.kernels import takes_paged
from aotpack.targets.tpu.build.libtpu import Compiled, RefusedError, compile_module
from aotpack.targets.tpu.build.lowerings import LOWERINGS
from aotpack.targets.tpu.build.matrices import LANES
from aotpack.targets.tpu.build.stablehlo import LoweredModel, StableHloCompiler
from aotpack.targets.tpu.build.topology import parse_topology
from aotpack.targets.tpu.run import chips
from aotpack.targets.tpu.run.index import INDEX, Bucket, name_of

# The cache is sized before libtpu says what the programs need. They are left this much, and
# room for a few of their largest values.
_RESERVE_BYTES = 1 << 30
_LIVE_VALUES = 2


class TpuCompiler(StableHloCompiler):
    def __init__(
        self, weights: str, options: Mapping[str, Any], lowerings: Mapping[str, Lowering]
    ) -> None:
        super().__init__(weights, options, lowerings)
        self._weights = weights
        self._topology = parse_topology(options["topology"], self.shards)
        cache = options["kv_cache_memory"]
        self._cache_bytes = None if cache == "auto" else parse_size(cache, "--kv-cache-memory")

    def check(self, graphs: Mapping[str, Graph]) -> None:
        """Which weights are tied is not known yet, so this leaves out the embeddings."""
        matrices = {
            weight_of(node)
            for graph in graphs.values()
            for node in graph.weights()
            if isinstance(weight_of(node), Matrix)
            and not any(op_name(user) == "embedding" for user in node.users)
        }
        bits = sum(m.shape[0] * m.shape[1] for m in matrices) * FORMAT_BITS[self._weights]
        footprint = Footprint(bits // 8 // self.shards, (self._cache_bytes or 0) // self.shards)
        footprint.require_fit(self._topology, self.shards)

    def plain_ops(self, graphs: Mapping[str, Graph]) -> Collection[str]:
        layers = (node for graph in graphs.values() for node in graph.calls(*PAGED_ATTENTIONS))
        return {str(op_name(node)) for node in layers if not self._has_kernel(node)}

    def stores_by_head(self, head_dim: int) -> bool:
        """The kernel needs that for wide heads. A plugin's attention expects the usual layout."""
        is_own = all(self.lowerings.get(op) is LOWERINGS.get(op) for op in PAGED_ATTENTIONS)
        return is_own and head_dim > LANES and self.arithmetic == "bfloat16"

    def compile(
        self, graphs: Mapping[str, Graph], package: PackageWriter, progress: Progress
    ) -> dict[str, Any]:
        topology, model = self._topology, LoweredModel(graphs, self)
        self._warn_of_waste(graphs, progress)
        state = model.state_bytes_per_shard()
        footprint = Footprint(model.weights.bytes_per_shard(self.shards), state=state)
        blocks = self._cache_blocks(model, graphs, footprint, progress)
        footprint = footprint._replace(cache=blocks * model.index["block_bytes"] // self.shards)
        footprint.require_fit(topology, self.shards)
        model.write(package, progress)

        code = working = 0
        for number, (name, bucket) in enumerate(model.buckets(), 1):
            count = f"{number} of {len(model.buckets())}"
            progress.stage(f"Compiling {name_of(bucket)} for {topology.name} ({count})")
            module, compiled = self._compile_bucket(model, name, bucket, blocks, progress)
            bucket["pallas"] = f"tpu/{name_of(bucket)}.mlirbc"
            bucket["executable"] = f"tpu/{name_of(bucket)}.pjrt"
            package.add(bucket["pallas"], module)
            package.add(bucket["executable"], compiled.executable)
            if compiled.cost:
                bucket["cost"] = compiled.cost
            code, working = code + compiled.code_bytes, max(working, compiled.working_bytes)
        footprint = footprint._replace(programs=code + working)
        footprint.require_fit(topology, self.shards)

        package.add_json(INDEX, model.index)
        return {
            "topology": topology.name,
            "device_kind": topology.chip.kind,
            "chips": topology.chips,
            "libtpu": compiled.libtpu,
            "blocks": blocks,
            "bytes_per_chip": footprint._asdict(),
        }

    def variants(self, package: Package) -> list[Variant]:
        here = chips.attached_chips().count(self._topology.generation) >= self.shards
        name, hardware = self._topology.name, f"a {self._topology.chip.kind}"
        return [accelerator_variant(name, self.arithmetic, "tpu" if here else None, hardware)]

    def _compile_bucket(
        self, model: LoweredModel, name: str, bucket: Bucket, blocks: int, progress: Progress
    ) -> tuple[bytes, Compiled]:
        """JAX cannot tell which shapes of a kernel Mosaic takes, so a refused bucket gets fewer."""
        export = partial(model.export, name, bucket, blocks, self._topology.chip.kind)
        modules = map(export, sorted(Kernels, reverse=True))
        module = next(modules)
        while True:
            try:
                return module, compile_module(name_of(bucket), module, self._topology, self.shards)
            except RefusedError as error:
                plainer = next((other for other in modules if other != module), None)
                if plainer is None:
                    raise
                progress.warn(
                    f"{name_of(bucket)} gets plain ops in place of a Pallas kernel, and is likely "
                    f"to be slower: {error}"
                )
                bucket["kernels_refused"], module = True, plainer

    def _has_kernel(self, attention: Node) -> bool:
        op = arguments_of(attention)
        forms = op.get("chunk", 0), op.get("slopes"), op.get("sinks")
        return takes_paged(op["head_dim"], self.stores_by_head(op["head_dim"]), *forms)

    def _warn_of_waste(self, graphs: Mapping[str, Graph], progress: Progress) -> None:
        if idle := self._topology.chips - self.shards:
            progress.warn(
                f"--tensor-parallel-size {self.shards} leaves {idle} of the "
                f"{self._topology.chips} chips of {self._topology.name} idle."
            )
        if self.plain_ops(graphs):
            progress.warn(
                "The Pallas kernel takes no sinks, ALiBi or chunks, nor heads wider than 128 in "
                "f32 or beside a plugin's attention. This model's executables use plain attention "
                "in the layers that have them."
            )

    def _cache_blocks(
        self, model: LoweredModel, graphs: Mapping[str, Graph], used: Footprint, progress: Progress
    ) -> int:
        block_bytes = model.index["block_bytes"]
        if not block_bytes:
            return 0
        if self._cache_bytes is not None:
            if self._cache_bytes < block_bytes:
                raise OptionError(
                    f"--kv-cache-memory is less than one block of {format_size(block_bytes)}"
                )
            return self._cache_bytes // block_bytes
        largest = max(
            _largest_value_bytes(graphs[name], bucket["sizes"]) for name, bucket in model.buckets()
        )
        spare = used.spare(self._topology) - _RESERVE_BYTES - _LIVE_VALUES * largest
        blocks = max(1, spare * self.shards // block_bytes)
        layers = [arguments_of(n) for g in graphs.values() for n in g.calls(*PAGED_ATTENTIONS)]
        groups = {op["block_table"] for op in layers}
        # Those whose blocks grow with the context. A window's are few beside them.
        growing = {op["block_table"] for op in layers if not (op["window"] or op.get("chunk"))}
        each = blocks // max(1, len(growing))
        if each < model.table_width and used.spare(self._topology) > 0:
            progress.warn(
                f"The chips have room for a cache of {each * model.index['block_size']} tokens, "
                "which is less than the model's context."
            )
        return int(min(blocks, len(groups) * model.table_width * self.buckets.requests))


def _largest_value_bytes(graph: Graph, sizes: Mapping[str, int]) -> int:
    values = map(value_of, graph.calls())
    return max(sizes[v.rows.size] * v.rows.multiple * (v.width or 0) * 4 for v in values)
