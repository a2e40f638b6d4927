"""Makes the ops that OpenVINO's plugins know and its Python API does not."""

from functools import cache
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import openvino as ov

from aotpack.targets.xpu.build.emitter import Output


def private_op(kind: str, *inputs: Output, **attributes: str) -> Output:
    """Reads a model of this one op, and then connects it to `inputs`."""
    net = Element("net", name=kind, version="11")
    layers, edges = SubElement(net, "layers"), SubElement(net, "edges")

    def add(type_: str, version: str, sources: range, data: dict[str, str]) -> None:
        id_ = str(len(layers))
        layer = SubElement(
            layers, "layer", id=id_, name=f"{type_}_{id_}", type=type_, version=version
        )
        SubElement(layer, "data", data)
        ports = SubElement(layer, "input")
        for port, source in enumerate(sources):
            SubElement(ports, "port", id=str(port))
            source_port = layers[source].findall("output/port")[0].attrib["id"]
            ends = {"from-layer": str(source), "from-port": source_port, "to-layer": id_}
            SubElement(edges, "edge", ends | {"to-port": str(port)})
        if type_ != "Result":
            SubElement(SubElement(layer, "output"), "port", id=str(len(sources)), precision="FP32")

    for x in inputs:
        shape, dtype = x.get_output_partial_shape(0), x.get_output_element_type(0)
        form = {"shape": shape.to_string().strip("[]"), "element_type": dtype.to_string()}
        add("Parameter", "opset1", range(0), form)
    add(kind, "extension", range(len(inputs)), attributes)
    add("Result", "opset1", range(len(inputs), len(inputs) + 1), {})

    model = _reader().read_model(tostring(net), b"")
    node = model.get_results()[0].input_value(0).get_node()
    for port, x in zip(node.inputs(), inputs, strict=True):
        port.replace_source_output(x.output(0))
    return node


@cache
def _reader() -> Any:
    core = ov.Core()
    core.get_versions("CPU")  # only a loaded plugin tells the reader of these ops
    return core
