"""A graph as a JAX function of one shard's weights, inputs and cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch.fx import Node

from aotpack.builder.compiler import Lowering
from aotpack.builder.graph import (
    Graph,
    arguments_of,
    matrix_of,
    op_name,
    state_shape_of,
    value_of,
    weight_of,
    width_of,
)
from aotpack.builder.ops import EXPERTS, LINEARS, PAGED_ATTENTIONS
from aotpack.builder.quantization.formats import GROUP
from aotpack.builder.weights import Matrix
from aotpack.targets.tpu.build.collectives import redistribute
from aotpack.targets.tpu.build.context import Context
from aotpack.targets.tpu.build.packing import PackedMatrix, ShardedWeights
from aotpack.targets.tpu.build.pages import padded_heads
from aotpack.targets.tpu.build.sharding import (
    Plan,
    on_first_shard,
    shifted,
    split_evenly,
    with_gates,
)
from aotpack.targets.tpu.run.index import AXIS, CacheLayer


class ShardedProgram:
    def __init__(
        self,
        graph: Graph,
        shards: int,
        weights: ShardedWeights,
        cache_dtype: str,
        stores_by_head: Callable[[int], bool],
    ) -> None:
        self.graph = graph
        self.plan = Plan(graph, shards)
        # For each op, by argument: the number of a weight's array, or those of a matrix's.
        self._stored = {
            node: {
                name: self._store(weights, node, name)
                for name, argument in arguments_of(node).items()
                if isinstance(argument, Node) and argument.op == "get_attr"
            }
            for node in graph.calls()
        }
        self.weights: list[int] = sorted(set(jax.tree.leaves(list(self._stored.values()))))
        self.cache = {
            arguments_of(node)["layer"]: self._cache_layer(node, cache_dtype, stores_by_head)
            for node in graph.calls(*PAGED_ATTENTIONS)
        }
        recurrent = graph.stateful_calls()
        self.state = {arguments_of(node)["layer"]: self._state_shape(node) for node in recurrent}
        self.split_state = [n for n, node in enumerate(recurrent) if node in self.plan.heads]

    def evaluate(
        self,
        lowerings: Mapping[str, Lowering],
        context: Context,
        weights: Sequence[Array],
        inputs: Sequence[Array],
        pages: Sequence[Array],
        tables: Sequence[Array],
    ) -> tuple[list[Array], list[Array]]:
        """Returns the outputs, whole, and the updated cache and state."""
        arrays = dict(zip(self.weights, weights, strict=True))
        cache = dict(zip(self.cache, pages, strict=True))
        state = dict(zip(self.state, tables, strict=True))
        kept, given = {"cache": cache, "state": state}, iter(inputs)
        values: dict[Node, Any] = {
            node: kept[value_of(node).dtype] if value_of(node).dtype in kept else next(given)
            for node in self.graph.inputs
        }

        def fetch(node: Node, user: Node, name: str) -> Any:
            have, need = self.plan.shares.get(node), self.plan.needs.get((user, name))
            if have is None and need is None:
                return values[node]
            return redistribute(values[node], width_of(node), have, need)

        for node in self.graph.calls():
            arguments = arguments_of(node)
            arguments |= jax.tree.map(arrays.__getitem__, self._stored[node])
            for name, argument in arguments.items():
                if isinstance(argument, Node):
                    arguments[name] = fetch(argument, node, name)
            values[node] = self._lower(lowerings[str(op_name(node))], context, node, arguments)
        end = self.graph.output_node()
        outputs = [fetch(node, end, "") for node in self.graph.outputs]
        return outputs, [*cache.values(), *state.values()]

    def _lower(
        self, lowering: Lowering, context: Context, node: Node, arguments: dict[str, Any]
    ) -> Array:
        result: Array
        op, is_partial = op_name(node), node in self.plan.partial
        if op == "columns" and node in self.plan.shares:
            arguments |= {"start": 0, "end": arguments["x"].shape[1]}
        if op == "embedding" and is_partial:
            # Each shard has a run of the table's rows.
            rows = -(-matrix_of(node).shape[0] // self.plan.shards)
            ids = arguments["ids"] - lax.axis_index(AXIS) * rows
            found = lowering(context, ids=ids.clip(0, rows - 1), weight=arguments["weight"])
            result = jnp.where((ids >= 0) & (ids < rows), found, 0)
        else:
            result = lowering(context, **arguments)
        if op == "embedding":
            result = result[:, : width_of(node)]
        return lax.psum(result, AXIS) if is_partial else result

    def _store(self, file: ShardedWeights, node: Node, name: str) -> int | PackedMatrix:
        plan, op, arguments = self.plan, op_name(node), arguments_of(node)
        weight, is_partial = weight_of(arguments[name]), node in plan.partial
        if op in EXPERTS:
            return self._store_experts(file, node, name)
        if node in plan.heads:  # its weights have a row for each head
            return file.floats(weight, plan.heads[node])
        if op == "embedding":
            return file.matrix(
                weight, split_evenly(weight.shape[0], plan.shards) if is_partial else None
            )
        if isinstance(weight, Matrix):
            return file.matrix(weight, plan.shares.get(node), plan.needs.get((node, "x")))
        if op not in LINEARS:
            return file.floats(weight)
        if is_partial:
            return file.floats(weight, on_first_shard(width_of(node), plan.shards))
        return file.floats(weight, plan.shares.get(node))

    def _store_experts(self, file: ShardedWeights, node: Node, name: str) -> int | PackedMatrix:
        """Each shard has some of every expert's inner columns."""
        arguments, shards = arguments_of(node), self.plan.shards
        weight, (down_rows, inner) = weight_of(arguments[name]), weight_of(arguments["down"]).shape
        experts = down_rows // width_of(node)
        if node not in self.plan.partial:
            is_matrix = isinstance(weight, Matrix)
            return file.matrix(weight, experts=experts) if is_matrix else file.floats(weight)
        share = split_evenly(inner, shards, GROUP)
        if name == "down":
            return file.matrix(weight, inputs=share, experts=experts)
        if name == "down_bias":
            return file.floats(weight, on_first_shard(down_rows, shards))
        height = weight.shape[0] // experts
        outputs = share if height == inner else with_gates(share, inner)
        if name == "up_bias":
            stacked = [shifted(outputs, expert * height) for expert in range(experts)]
            return file.floats(weight, np.hstack(stacked))
        return file.matrix(weight, outputs=outputs, experts=experts)

    def _state_shape(self, node: Node) -> tuple[int, ...]:
        """Of one slot, over all shards."""
        shape = state_shape_of(node)
        return (self.plan.heads[node].size, *shape[1:]) if node in self.plan.heads else shape

    def _cache_layer(
        self, node: Node, dtype: str, stores_by_head: Callable[[int], bool]
    ) -> CacheLayer:
        arguments, share = arguments_of(node), self.plan.needs.get((node, "k"))
        columns = width_of(arguments["k"]) if share is None else share.shape[1]
        head_dim = arguments["head_dim"]
        by_head = stores_by_head(head_dim)
        heads, width = padded_heads(columns // head_dim, head_dim, by_head)
        slots = 2 * heads * self.plan.shards
        return CacheLayer(dtype=dtype, slots=slots, width=width, by_head=by_head)
