"""Lowers graphs to StableHLO that any PJRT plugin can compile."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

from aotpack.builder.compiler import Arithmetic, Lowering
from aotpack.builder.graph import Graph
from aotpack.builder.package_writer import PackageWriter
from aotpack.builder.passes.cache_groups import can_share_tensors
from aotpack.builder.passes.dump import dump_text
from aotpack.builder.progress import Progress
from aotpack.runtime.errors import OptionError
from aotpack.targets.program_inputs import given_inputs
from aotpack.targets.tpu.build.buckets import (
    Buckets,
    block_size_for,
    context_length,
    longest_text,
    output_pieces,
)
from aotpack.targets.tpu.build.context import Context, Kernels
from aotpack.targets.tpu.build.packing import ShardedWeights
from aotpack.targets.tpu.build.program import ShardedProgram
from aotpack.targets.tpu.run import index, padding
from aotpack.targets.tpu.run.arrays import WHOLE, ArraySpec, cache_spec, state_specs, weight_spec
from aotpack.targets.tpu.run.index import AXIS, PLAIN_BLOCKS, Bucket
from aotpack.targets.tpu.run.pjrt import plain_cache_dtype


class StableHloCompiler:
    """A `Compiler`, but for `variants`, which a target adds. Its options are `SHAPE_OPTIONS`."""

    def __init__(
        self, weights: str, options: Mapping[str, Any], lowerings: Mapping[str, Lowering]
    ) -> None:
        self.arithmetic: Arithmetic = "float32" if weights == "f32" else "bfloat16"
        self.lowerings = lowerings
        self.buckets = Buckets(options)
        self.shards = options["tensor_parallel_size"]
        if not isinstance(self.shards, int) or self.shards < 1:
            raise OptionError(
                f"--tensor-parallel-size must be a positive integer, not {self.shards!r}"
            )

    def check(self, graphs: Mapping[str, Graph]) -> None:
        """Every size can be lowered."""

    def takes_cache_groups(self, decoder: Graph) -> bool:
        return can_share_tensors(decoder)

    def cache_bytes_per_token(self, graphs: Mapping[str, Graph]) -> int:
        described = LoweredModel(graphs, self).index
        return described["block_bytes"] // described["block_size"]

    def stores_by_head(self, head_dim: int) -> bool:
        """Whether a block of the cache keeps heads of this width apart."""
        return False

    def compile(
        self, graphs: Mapping[str, Graph], package: PackageWriter, progress: Progress
    ) -> dict[str, Any]:
        model = LoweredModel(graphs, self)
        model.write(package, progress)
        package.add_json(index.INDEX, model.index)
        return {}


class LoweredModel:
    """Making one reads no weight and traces nothing."""

    def __init__(self, graphs: Mapping[str, Graph], compiler: StableHloCompiler) -> None:
        self._compiler = compiler
        self._signatures = {name: graph.signature() for name, graph in graphs.items()}
        self.weights = ShardedWeights()
        self._programs = {
            name: ShardedProgram(
                graph, compiler.shards, self.weights, compiler.arithmetic, compiler.stores_by_head
            )
            for name, graph in graphs.items()
        }
        context = context_length(graphs)
        block_size = block_size_for(context)
        self.table_width = -(-context // block_size)
        layers = (layer for program in self._programs.values() for layer in program.cache.values())
        token_bytes = sum(x["slots"] * x["width"] * jnp.dtype(x["dtype"]).itemsize for x in layers)
        slots = (shape for program in self._programs.values() for shape in program.state.values())
        self._longest_text = longest_text(graphs)
        self.index = index.Index(
            version=index.INDEX_VERSION,
            shards=compiler.shards,
            block_size=block_size,
            block_bytes=block_size * token_bytes,
            slots=compiler.buckets.requests,
            state_bytes=sum(map(math.prod, slots)) * jnp.dtype("float32").itemsize,
            weights=self.weights.arrays,
            programs={name: self._describe(name) for name in graphs},
        )
        self.index["version"] = index.version_for(self.index)

    def buckets(self) -> list[tuple[str, Bucket]]:
        programs = self.index["programs"]
        return [(name, bucket) for name in programs for bucket in programs[name]["buckets"]]

    def state_bytes_per_shard(self) -> int:
        specs = (
            spec for program in self.index["programs"].values() for spec in state_specs(program)
        )
        return sum(spec.bytes_per_shard(self.index["shards"]) for spec in specs)

    def write(self, package: PackageWriter, progress: Progress) -> None:
        """Adds the plain-attention modules and the weights."""
        progress.stage("Lowering to StableHLO", total=len(self.buckets()))
        for name, bucket in self.buckets():
            package.add(bucket["plain"], self.export(name, bucket))
            progress.advance()
        progress.stage("Packing weights", total=self.weights.size)
        package.add(index.WEIGHTS, self.weights.chunks(progress))

    def export(
        self,
        name: str,
        bucket: Bucket,
        blocks: int = PLAIN_BLOCKS,
        chip: str | None = None,
        kernels: Kernels = Kernels.NONE,
    ) -> bytes:
        """For the kind of a `chip`, or else for any PJRT client."""
        device = AbstractDevice(chip, 1, "tpu") if chip else None
        mesh = AbstractMesh(
            (self.index["shards"],), (AXIS,), (AxisType.Auto,), abstract_device=device
        )
        function, arguments = self.function(name, bucket, mesh, blocks, bool(chip), kernels)
        with _without_source_paths(), jax.sharding.use_abstract_mesh(mesh):
            exported = jax.export.export(function, platforms=["tpu"])(*arguments)
        dump_text(index.name_of(bucket) + ("-tpu.mlir" if chip else ".mlir"), exported.mlir_module)
        return bytes(exported.mlir_module_serialized)

    def function(
        self, name: str, bucket: Bucket, mesh: Any, blocks: int, on_tpu: bool, kernels: Kernels
    ) -> tuple[Any, list[jax.ShapeDtypeStruct]]:
        """The bucket as a jitted function of flat arguments, and their shapes."""
        program, compiler = self._programs[name], self._compiler
        context = Context(jnp.dtype(compiler.arithmetic), kernels)
        weights = [weight_spec(self.weights.arrays[number]) for number in program.weights]
        inputs = [
            ArraySpec(padding.padded_shape(spec, bucket["sizes"], self.table_width), spec["dtype"])
            for spec in given_inputs(self._signatures[name])
        ]
        cache = [
            cache_spec(layer, blocks, self.index["block_size"], dtype)
            for layer in program.cache.values()
            for dtype in [layer["dtype"] if on_tpu else plain_cache_dtype(layer)]
        ]
        state = state_specs(self.index["programs"][name])
        arguments = [*weights, *inputs, *cache, *state]
        starts = [0, *accumulate([len(weights), len(inputs), len(cache), len(state)])]

        def step(*flat: jax.Array) -> tuple[jax.Array, ...]:
            groups = (flat[start:end] for start, end in pairwise(starts))
            outputs, kept = program.evaluate(compiler.lowerings, context, *groups)
            pieces = (
                piece
                for output, rows in zip(outputs, bucket["pieces"], strict=True)
                for piece in jnp.split(output, list(accumulate(rows[:-1])))
            )
            return (*pieces, *kept)

        body: Any = step
        placement: dict[str, Any] = {}
        if compiler.shards > 1:
            in_specs = tuple(argument.partition for argument in arguments)
            out_specs = (WHOLE,) * sum(map(len, bucket["pieces"])) + in_specs[starts[2] :]
            body = jax.shard_map(
                step, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
            )
            placement = {
                "in_shardings": tuple(NamedSharding(mesh, spec) for spec in in_specs),
                "out_shardings": tuple(NamedSharding(mesh, spec) for spec in out_specs),
            }
        donated = range(starts[2], len(arguments))
        function = jax.jit(body, donate_argnums=donated, keep_unused=True, **placement)
        return function, [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype, _ in arguments]

    def _describe(self, name: str) -> index.Program:
        program, signature = self._programs[name], self._signatures[name]
        return index.Program(
            weights=program.weights,
            cache=list(program.cache.values()),
            state=[[self._compiler.buckets.requests, *shape] for shape in program.state.values()],
            split_state=program.split_state,
            table_width=self.table_width,
            buckets=[
                Bucket(
                    sizes=sizes,
                    pieces=output_pieces(signature, sizes),
                    plain=f"stablehlo/{name}-{next(iter(sizes.values()))}.mlirbc",
                )
                for sizes in self._compiler.buckets.sizes(name, signature, self._longest_text)
            ],
        )


@contextmanager
def _without_source_paths() -> Iterator[None]:
    option = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, option)
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)
