"""Reads a program's IR, with the weights left where they are in the package."""

import ctypes
from collections.abc import Container
from itertools import count
from typing import Any, NotRequired, TypedDict
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np
import openvino as ov

from aotpack.runtime.package import Package

ATTENTION = "PagedAttentionExtension"
ZERO_BYTES = 64  # at the start of each .bin
ELEMENT_TYPES = {"i32": np.int32, "f32": np.float32, "u8": np.uint8}
_PORT_TYPES = {"i32": "I32", "f32": "FP32", "u8": "U8"}

# PagedAttention is private to OpenVINO, and gains inputs from one release to the next. A package
# means only the first ones, and any sinks. The rest, of these types and shapes, turn features off.
USED_INPUTS = 13
SINKS_INPUT = 20
_NO_INTEGERS, _NO_FLOATS, _ZERO = ("i32", (0,)), ("f32", (0,)), ("i32", ())
UNUSED_INPUTS: tuple[tuple[str, tuple[int, ...]], ...] = (
    _NO_INTEGERS,  # score aggregation
    *(_NO_INTEGERS, _NO_INTEGERS, _NO_FLOATS),  # cache rotation
    *(_NO_FLOATS, _ZERO, _ZERO),  # XAttention
    ("f32", (0, 0, 0, 0)),  # sinks
    *(_ZERO, _NO_INTEGERS, _NO_INTEGERS, _NO_INTEGERS),  # adaptive eviction
    _NO_INTEGERS,  # token types
    *(("u8", (0,)), _NO_INTEGERS),  # masks among queries
)


class Layer(TypedDict):
    """A layer's cache: PagedAttention's own, or else plain rows of keys and values."""

    layer: int
    heads: int
    head_dim: int
    paged: bool
    sinks: NotRequired[bool]  # its PagedAttention has them
    group: NotRequired[str]  # what follows "block_table" in the name of its table, such as "_1"


def label_of(layer: Layer) -> str:
    """Ends the names of its inputs. Each layer has its own, even where two get one tensor, so
    that no transformation of OpenVINO's meets a cache with two writers."""
    return f"{layer['layer']}{layer.get('group', '')}"


def read_model(core: Any, package: Package, program: str) -> Any:
    """The model borrows the package's mapping, which must outlive it."""
    core.get_versions("CPU")  # only a loaded plugin tells the reader of PagedAttention
    root = ElementTree.fromstring(package.text(f"xpu/{program}.xml"))
    layers: list[Layer] = package.manifest["target_settings"]["layers"][program]
    by_name = {f"attention.{label_of(layer)}": layer for layer in layers}
    _fit_attention(root, {name for name, layer in by_name.items() if layer.get("sinks")})
    # OpenVINO takes only arrays that claim to be writable, though it never writes to weights.
    mapped = np.frombuffer(package.view(f"xpu/{program}.bin"), np.uint8)
    weights = np.ctypeslib.as_array((ctypes.c_uint8 * mapped.size).from_address(mapped.ctypes.data))
    xml = ElementTree.tostring(root, encoding="unicode")
    model = core.read_model(xml, ov.Tensor(weights, shared_memory=True))

    # The plugins need these, and IR does not keep them.
    for node in model.get_ops():
        if node.get_type_name() == ATTENTION:
            layer, facts = by_name[node.get_friendly_name()], node.get_rt_info()
            facts["num_k_heads"] = facts["num_v_heads"] = layer["heads"]
            facts["k_head_size"] = facts["v_head_size"] = layer["head_dim"]
    return model


def _fit_attention(root: Element, with_sinks: Container[str] = ()) -> None:
    """Gives each PagedAttention the inputs of this OpenVINO, whichever one wrote the IR."""
    layers, edges = root.findall("layers")[0], root.findall("edges")[0]
    new_ids = map(str, count(1 + max(int(layer.attrib["id"]) for layer in layers)))
    first_output = USED_INPUTS + len(UNUSED_INPUTS)
    attentions = {layer.get("id"): layer for layer in layers if layer.get("type") == ATTENTION}
    shifts = {id_: first_output - len(x.findall("input/port")) for id_, x in attentions.items()}

    def is_used(id_: str | None, port: int) -> bool:
        if id_ not in attentions or port < USED_INPUTS:
            return True
        return port == SINKS_INPUT and attentions[id_].attrib["name"] in with_sinks

    edges[:] = [
        edge for edge in edges if is_used(edge.get("to-layer"), int(edge.attrib["to-port"]))
    ]
    for edge in edges:
        if shift := shifts.get(edge.get("from-layer")):
            edge.set("from-port", str(int(edge.attrib["from-port"]) + shift))
    for id_, attention in attentions.items():
        for number, port in enumerate(attention.findall("output/port"), first_output):
            port.set("id", str(number))
        ports = attention.findall("input")[0]
        del ports[USED_INPUTS:]
        for number, (dtype, shape) in enumerate(UNUSED_INPUTS, USED_INPUTS):
            SubElement(ports, "port", id=str(number))
            if is_used(id_, number):
                continue
            source = next(new_ids)
            layers.append(_zeros(source, dtype, shape))
            ends = {"from-layer": source, "from-port": "0", "to-layer": str(id_)}
            SubElement(edges, "edge", ends | {"to-port": str(number)})


def _zeros(id_: str, dtype: str, shape: tuple[int, ...]) -> Element:
    layer = Element("layer", id=id_, name=f"unused_{id_}", type="Const", version="opset1")
    size = np.zeros(shape, ELEMENT_TYPES[dtype]).nbytes
    dimensions = ",".join(map(str, shape))
    SubElement(layer, "data", element_type=dtype, shape=dimensions, offset="0", size=str(size))
    SubElement(SubElement(layer, "output"), "port", id="0", precision=_PORT_TYPES[dtype])
    return layer
