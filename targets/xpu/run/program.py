"""One compiled program, and its cache."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import openvino as ov

from aotpack.runtime.package.manifest import ProgramSpec
from aotpack.runtime.targets import Array
from aotpack.targets.program_inputs import rows_of, sizes_of
from aotpack.targets.xpu.run.inputs import derive, new_slots
from aotpack.targets.xpu.run.ir import Layer, label_of

Shapes = dict[str, tuple[Any, list[int]]]  # each tensor's type and shape


class Program:
    def __init__(self, compiled: Any, spec: ProgramSpec, layers: list[Layer]) -> None:
        self._spec = spec
        self._request = compiled.create_infer_request()
        self._plain_layers = [layer for layer in layers if not layer["paged"]]
        # The tensor that each input gets. The cache groups' layers of one number get the same.
        self._tensor_names = {
            f"{part}.{label_of(layer)}": f"{part}.{layer['layer']}"
            for layer in layers
            for part in (("keys", "values") if layer["paged"] else ("rows",))
        }
        self._cache_ports = {kept: compiled.input(x) for x, kept in self._tensor_names.items()}
        self._state_ports = {
            port.any_name: port for port in compiled.inputs if port.any_name.startswith("state.")
        }
        self._tensor_names |= {name: name for name in self._state_ports}
        self._types = {
            port.any_name: port.element_type.to_dtype()
            for port in compiled.inputs
            if port.any_name not in self._tensor_names
        }
        self._sources = {name.partition(".")[0] for name in self._types if "." in name}
        self._cache: dict[str, Any] = {}
        self._running: dict[str, Array] | None = None  # the inputs of a run that nobody has ended
        # On every device, PagedAttention's values are [blocks, heads, block size, head_dim].
        values = [port for name, port in self._cache_ports.items() if name.startswith("values.")]
        self.block_size = _row_shape(values[0])[1] if values else None

    def cache_shapes(self, blocks: int, block_size: int) -> Shapes:
        return {
            name: (
                port.element_type,
                [blocks * block_size if name.startswith("rows.") else blocks, *_row_shape(port)],
            )
            for name, port in self._cache_ports.items()
        }

    def state_shapes(self, rows: int) -> Shapes:
        ports = self._state_ports.items()
        return {name: (port.element_type, [rows, *_row_shape(port)]) for name, port in ports}

    def keep(self, tensors: dict[str, Any]) -> None:
        """Those of the cache, or the tables of states."""
        self._cache |= tensors
        for name, kept in self._tensor_names.items():
            if kept in tensors:
                self._request.set_tensor(name, tensors[kept])

    def copy_state_row(self, source: int, target: int) -> None:
        """On a GPU too, a copy has ended when it returns."""
        for table in (self._cache[name] for name in self._state_ports):
            _rows(table, target, 1).copy_from(_rows(table, source, 1))

    def start(self, inputs: Mapping[str, Array], block_size: int) -> None:
        self.drain()
        arrays = dict(inputs)
        for source in self._sources:
            arrays |= derive(source, inputs, block_size)
        for name, dtype in self._types.items():
            array = np.array(arrays[name], dtype, order="C")
            if not array.size:  # not every kernel takes no rows
                array = np.zeros((1, *array.shape[1:]), dtype)
            self._request.set_tensor(name, ov.Tensor(array))
        self._request.start_async()
        self._running = arrays

    def ends_within(self, seconds: float) -> bool:
        return bool(self._request.wait_for(math.ceil(seconds * 1000)))

    def finish(self) -> list[Array]:
        """Waits for the outputs, which the next run overwrites."""
        arrays, self._running = self._running, None
        assert arrays is not None
        self._request.wait()
        if self._plain_layers:
            self._store_new_rows(arrays)

        sizes = sizes_of(self._spec, arrays)
        return [
            self._request.get_output_tensor(index).data[: rows_of(spec, sizes)]
            for index, spec in enumerate(self._spec["outputs"])
        ]

    def drain(self) -> None:
        """Waits out a run whose results nobody wants."""
        if self._running is not None:
            self._running = None
            with suppress(RuntimeError):
                self._request.wait()

    def drains_within(self, seconds: float) -> bool:
        """Whether `drain` would now return at once."""
        with suppress(RuntimeError):
            return self._running is None or self.ends_within(seconds)
        return True

    def _store_new_rows(self, context: Mapping[str, Array]) -> None:
        groups = {layer.get("group", "") for layer in self._plain_layers}
        runs = {group: list(new_slots(context, group)) for group in groups}
        for layer in self._plain_layers:
            cache = self._cache[f"rows.{layer['layer']}"]
            new = self._request.get_tensor(f"new_rows.{label_of(layer)}").data
            for rows, slot in runs[layer.get("group", "")]:
                _rows(cache, slot, rows.stop - rows.start).copy_from(ov.Tensor(new[rows]))


def total_bytes(shapes: Shapes) -> int:
    return sum(int(dtype.size) * math.prod(shape) for dtype, shape in shapes.values())


def _rows(tensor: Any, first: int, count: int) -> Any:
    """A view, in the tensor's own memory."""
    view = ov.RemoteTensor if isinstance(tensor, ov.RemoteTensor) else ov.Tensor
    _, *row = tensor.get_shape()
    start, end = [first, *[0] * len(row)], [first + count, *row]
    return view(tensor, ov.Coordinate(start), ov.Coordinate(end))


def _row_shape(port: Any) -> list[int]:
    return [dimension.get_length() for dimension in list(port.partial_shape)[1:]]
