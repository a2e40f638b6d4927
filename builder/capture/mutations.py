"""Rewrites exported ops that write in place, such as `x[..., :4] += y`, as ops that do not.

torch's own functionalization would export the whole model a second time.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from aotpack.builder.capture.sized import in_example
from aotpack.builder.errors import UnsupportedModelError

_OPERATORS = {"__iand__": "__and__", "__ior__": "__or__"}


def overwritten(old: Tensor, new: Tensor, sources: "Sources") -> Tensor:
    return torch.cat([old.flatten(), new.flatten()])[sources.indices]


class Sources:
    """Where each element of a view comes from, once another view of its memory has been written."""

    def __init__(self, view: Tensor, written: Tensor) -> None:
        old, new = _addresses(view), _addresses(written).flatten()
        by_address = torch.full((int(max(old.max(), new.max())) + 1,), -1)
        by_address[new] = old.numel() + torch.arange(len(new))
        kept = torch.arange(old.numel()).view(old.shape)
        self.indices = torch.where(by_address[old] < 0, kept, by_address[old])


def remove_mutations(graph: fx.Graph) -> None:
    views: defaultdict[int, list[fx.Node]] = defaultdict(list)  # by their memory
    for node in list(graph.nodes):
        if not isinstance(example := node.meta.get("val"), Tensor):
            continue
        sharing = views[example.untyped_storage()._cdata]
        if getattr(node.target, "namespace", "") == "aten" and node.target._schema.is_mutable:
            node.target = _out_of_place(node.target)
            sharing[:] = [
                _updated(graph, view, node)
                for view in sharing
                if max(view.users, default=node) > node
            ]
        sharing.append(node)


def _updated(graph: fx.Graph, view: fx.Node, write: fx.Node) -> fx.Node:
    sources: Any = Sources(view.meta["val"], write.meta["val"])
    with graph.inserting_after(write):
        node = graph.call_function(overwritten, (view, write, sources))
    node.meta = write.meta | {"val": view.meta["val"]}
    view.replace_all_uses_with(node, delete_user_cb=lambda user: user > node)
    return node


def _out_of_place(op: Any) -> Any:
    name = _OPERATORS.get(op._opname) or op._opname.removesuffix("_")
    found = getattr(getattr(torch.ops.aten, name, None), op._overloadname, None)
    if found is None or found._schema.is_mutable:
        raise UnsupportedModelError(f"it writes in place with {op}")
    return found


def _addresses(view: Tensor) -> Tensor:
    shape, strides = ([in_example(x) for x in each] for each in (view.shape, view.stride()))
    start = in_example(view.storage_offset())
    end = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.arange(end + 1).as_strided(shape, strides, start)
