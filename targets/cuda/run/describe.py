"""A cuda package's sizes, for its executor and for `aotpack inspect`."""

import math
from collections.abc import Mapping
from typing import Any

from aotpack.runtime.package import Package
from aotpack.runtime.targets import Description

_ELEMENT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}


def describe(package: Package) -> Description:
    settings, programs = package.manifest["target_settings"], package.manifest["programs"]
    return Description(
        weight_bytes=sum(len(package.view(f"cuda/{name}.data")) for name in programs),
        cache_bytes_per_token=cache_bytes_per_token(settings),
        state_bytes=state_bytes(settings),
        can_copy_state=True,
    )


def cache_bytes_per_token(settings: Mapping[str, Any]) -> int:
    layers = (layer for each in settings["layers"].values() for layer in each)
    keys_and_values: int = sum(2 * layer["heads"] * layer["head_dim"] for layer in layers)
    return keys_and_values * _ELEMENT_BYTES[settings["activations"]]


def state_bytes(settings: Mapping[str, Any]) -> int:
    states = (state for each in settings["states"].values() for state in each)
    return sum(math.prod(state["shape"]) * _ELEMENT_BYTES[state["dtype"]] for state in states)
