"""Hands StableHLO to a PJRT client."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.backend import get_compile_options
from jax.extend.mlir import deserialize_portable_artifact
from jax.interpreters import mlir
from jaxlib import xla_client

from aotpack.targets.tpu.run.index import PLAIN_BLOCKS


def parse(bytecode: bytes) -> Any:
    with mlir.make_ir_context() as context:
        return deserialize_portable_artifact(bytecode, context)


def with_cache_blocks(bytecode: bytes, block_size: int, blocks: int) -> str:
    """A plain-attention module for another size of cache, on which only its types depend."""
    usual, by_head = rf"{block_size}x\d+x\d+x(?:f32|ui16)", rf"\d+x{block_size}x2x\d+xui16"
    cache_type = rf"tensor<{PLAIN_BLOCKS}(x{usual}>|x{by_head}>)"
    return re.sub(cache_type, rf"tensor<{blocks}\1", str(parse(bytecode)))


def placement(devices: Sequence[Any]) -> tuple[Any, Any]:
    """The device list and the options that compile one shard for each device."""
    options = get_compile_options(1, len(devices), device_assignment=np.array([devices]))
    options.executable_build_options.use_shardy_partitioner = True
    if devices[0].platform == "cpu":
        # With YNNPACK, XLA keeps some bfloat16 products for it that it then cannot run.
        options.env_option_overrides = [("xla_cpu_experimental_ynn_fusion_type", "")]
    return xla_client.DeviceList(tuple(devices)), options
