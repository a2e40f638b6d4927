"""Plans tensor parallelism: which columns of each value a shard computes.

Attention is divided by heads, and an MLP by its inner columns, so that each ends in one sum over
the shards. A scan and its state are divided by heads too. The plan affects only speed: where a
value is not divided as an op needs it, tracing gathers or slices it.
"""

import numpy as np
from numpy.typing import NDArray
from torch.fx import Node

from aotpack.builder.graph import Graph, arguments_of, op_name, span_of, state_shape_of, width_of
from aotpack.builder.ops import ATTENTIONS, EXPERTS, LINEARS
from aotpack.builder.passes.simplify import is_router
from aotpack.builder.quantization.formats import GROUP

# [shards, columns of one shard]: the column of the whole that each one is, or PADDING for zeros.
Share = NDArray[np.int64]
PADDING = -1

# Of each scan: its values, what has a column for each head, and what runs of heads share.
SCANS = {
    "ssd_recurrence": ("x", ("steps",), ("keys", "queries")),
    "gated_delta": ("v", ("log_decay", "beta"), ("k", "q")),
}


def split_evenly(width: int, shards: int, unit: int = 1) -> Share:
    """Equal runs of whole units, in order."""
    each = -(-width // (shards * unit)) * unit
    columns = np.arange(shards * each).reshape(shards, each)
    return np.where(columns < width, columns, PADDING)


def shifted(share: Share, offset: int) -> Share:
    return np.where(share == PADDING, PADDING, share + offset)


def with_gates(share: Share, width: int) -> Share:
    """What a gated activation of `width` columns reads, to yield `share`."""
    return np.hstack([share, shifted(share, width)])


def on_first_shard(width: int, shards: int) -> Share:
    """For a bias, which a sum over the shards must get once."""
    share = np.full((shards, width), PADDING)
    share[0] = np.arange(width)
    return share


def split_heads(heads: int, kv_heads: int, shards: int) -> tuple[Share, Share]:
    """Each shard's heads and KV heads. With fewer KV heads than shards, several keep each."""
    copies, ratio = max(1, shards // kv_heads), heads // kv_heads
    within_group = split_evenly(ratio, copies)
    queries = np.vstack([shifted(within_group, head * ratio) for head in range(kv_heads)])
    keys = np.repeat(np.arange(kv_heads), copies)[:, None]
    owners = split_evenly(len(keys), shards)

    def owned(groups: Share) -> Share:
        return np.where(owners[..., None] == PADDING, PADDING, groups[owners]).reshape(shards, -1)

    return owned(queries), owned(keys)


def columns_of(heads: Share, head_dim: int) -> Share:
    chosen = heads[..., None]
    columns = np.where(chosen == PADDING, PADDING, chosen * head_dim + np.arange(head_dim))
    return columns.reshape(len(heads), -1)


class Plan:
    def __init__(self, graph: Graph, shards: int) -> None:
        self.shards = shards
        self.shares: dict[Node, Share] = {}  # of results; the others are whole on every shard
        self.needs: dict[tuple[Node, str], Share] = {}  # of an op's argument, by its name
        self.heads: dict[Node, Share] = {}  # of attention and scans
        self.partial: set[Node] = set()  # results that are yet to be summed over the shards
        if shards == 1:
            return
        for node in graph.calls(*ATTENTIONS):
            self._divide_attention(node)
        for node in graph.calls(*SCANS):
            self._divide_scan(node)
        # From the end, so that a product learns what its readers want before it decides.
        for node in reversed(graph.calls(*LINEARS)):
            self._divide_product(node)
        self.partial.update(graph.calls("embedding", *EXPERTS))

    def _divide_attention(self, node: Node) -> None:
        arguments = arguments_of(node)
        head_dim = arguments["head_dim"]
        heads, kv_heads = (width_of(arguments[name]) // head_dim for name in "qk")
        self.heads[node], own_kv_heads = split_heads(heads, kv_heads, self.shards)
        queries, keys = columns_of(self.heads[node], head_dim), columns_of(own_kv_heads, head_dim)
        self.shares[node] = queries
        for name, share in zip("qkv", (queries, keys, keys), strict=True):
            self._need(node, name, share)
        for user in node.users:
            if op_name(user) == "select_rows":
                self.shares[user] = self.needs[user, "x"] = queries

    def _divide_scan(self, node: Node) -> None:
        arguments, (values, per_head, per_group) = arguments_of(node), SCANS[str(op_name(node))]
        heads, key_dim, head_dim = state_shape_of(node)
        groups = width_of(arguments[per_group[0]]) // key_dim
        self.heads[node], own_groups = split_heads(heads, groups, self.shards)
        self.shares[node] = columns_of(self.heads[node], head_dim)
        self._need(node, values, self.shares[node])
        for name in per_head:
            self._need(node, name, self.heads[node])
        for name in per_group:
            self._need(node, name, columns_of(own_groups, key_dim))

    def _divide_product(self, node: Node) -> None:
        if node in self.shares:
            return
        x, users = arguments_of(node)["x"], list(node.users)
        if all(op_name(user) == "columns" and user in self.shares for user in users):
            self.shares[node] = np.hstack([self.needs[user, "x"] for user in users])
        elif x in self.shares:
            self.needs[node, "x"] = self.shares[x]
            self.partial.add(node)
        elif op_name(x) == "gated_activation" or (op_name(x) and span_of(x) == 1):
            self._need(node, "x", split_evenly(width_of(x), self.shards, GROUP))
            self.partial.add(node)
        elif not is_router(node):
            self.shares[node] = split_evenly(width_of(node), self.shards)

    def _need(self, user: Node, name: str, share: Share) -> None:
        """Has the argument computed in that share too, as far back as its ops allow."""
        self.needs[user, name] = share
        node = arguments_of(user)[name]
        op, arguments = op_name(node), arguments_of(node)
        if len(node.users) > 1 or node in self.shares:
            return
        if op in LINEARS:
            self.shares[node] = share
        elif op == "columns":
            self.shares[node], self.needs[node, "x"] = share, shifted(share, arguments["start"])
        elif op == "gated_activation":
            self.shares[node] = share
            self._need(node, "x", with_gates(share, width_of(node)))
        elif op and (span := span_of(node)) and _is_whole_runs(share, span):
            self.shares[node] = share
            self._need(node, "x", share)


def _is_whole_runs(share: Share, span: int) -> bool:
    if share.shape[1] % span:
        return False
    runs = share.reshape(-1, span)
    runs = runs[(runs != PADDING).any(axis=1)]
    return bool((runs == runs[:, :1] // span * span + np.arange(span)).all())
