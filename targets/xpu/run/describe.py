"""What `aotpack inspect` says of an xpu package. The device has the last word on the layout of the
cache and the state, so they are counted in the precision that it is asked for."""

import math
from xml.etree import ElementTree

from aotpack.runtime.package import Package
from aotpack.runtime.targets import Description

_ELEMENT_BYTES = {"f16": 2, "f32": 4}


def describe(package: Package) -> Description:
    settings, programs = package.manifest["target_settings"], package.manifest["programs"]
    element_bytes = _ELEMENT_BYTES[settings["precision"]]
    widths = {  # the cache groups' layers of one number share their tensors
        (program, layer["layer"]): 2 * layer["heads"] * layer["head_dim"]
        for program, layers in settings["layers"].items()
        for layer in layers
    }
    return Description(
        weight_bytes=sum(len(package.view(f"xpu/{name}.bin")) for name in programs),
        cache_bytes_per_token=sum(widths.values()) * element_bytes,
        state_bytes=sum(_state_elements(package, name) for name in programs) * element_bytes,
        can_copy_state=True,
    )


def _state_elements(package: Package, program: str) -> int:
    """Each table of states is an input of the IR, with a row for each request."""
    root = ElementTree.fromstring(package.text(f"xpu/{program}.xml"))
    return sum(
        math.prod(map(int, data.attrib["shape"].split(",")[1:]))
        for layer in root.findall("layers/layer[@type='Parameter']")
        if layer.attrib["name"].startswith("state.")
        for data in layer.findall("data")
    )
