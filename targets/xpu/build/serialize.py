"""Writes a model's IR without ever holding its weights.

OpenVINO serializes the model with parameters where the weights go. Each of those then becomes a
constant that points into the file of weights, which OpenVINO's own small constants follow.
"""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

import openvino as ov

from aotpack.targets.xpu.build.emitter import WIDENED, Emitter


def serialize(emitter: Emitter) -> tuple[bytes, bytes]:
    """The XML, and the bytes that follow the weights."""
    with TemporaryDirectory() as folder:
        xml, constants = Path(folder, "model.xml"), Path(folder, "model.bin")
        ov.serialize(emitter.model, xml, constants)
        root, tail = ElementTree.parse(xml).getroot(), constants.read_bytes()
    for layer in root.iter("layer"):
        name, data = layer.attrib["name"], layer.find("data")
        # OpenVINO numbers nodes across the whole process, so builds would not repeat.
        if re.fullmatch(r"[A-Z][A-Za-z]+_\d+", name):
            layer.set("name", f"{layer.get('type')}_{layer.get('id')}")
        if data is None:
            continue
        if layer.get("type") == "Const":
            data.set("offset", str(emitter.weights.size + int(data.attrib["offset"])))
        elif name.endswith(WIDENED):  # Python cannot set this mark on a node
            marks = ElementTree.SubElement(layer, "rt_info")
            ElementTree.SubElement(marks, "attribute", name="decompression", version="0")
        elif slot := emitter.stored.get(name):
            layer.set("type", "Const")
            data.attrib.update(offset=str(slot.offset), size=str(slot.size))
    return ElementTree.tostring(root, xml_declaration=True, encoding="utf-8"), tail
