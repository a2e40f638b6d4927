"""OpenVINO IR, for Intel GPUs."""

import os

from aotpack.runtime.targets import Target

# Importing openvino would report it to Intel. Both halves are imported after this.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

TARGET = Target(
    protocol=1,
    name="xpu",
    summary="OpenVINO IR with PagedAttention, for Intel GPUs",
    weight_formats=("f32", "f16", "int8", "int4"),
    lowerings="aotpack.targets.xpu.build.lowerings:LOWERINGS",
    compiler="aotpack.targets.xpu.build.compiler:XpuCompiler",
    executor="aotpack.targets.xpu.run.executor:XpuExecutor",
    describer="aotpack.targets.xpu.run.describe:describe",
    build_needs=("openvino",),
    run_needs=("openvino",),
    requirement="aotpack[xpu]",
    hardware="has not run on an Intel GPU; the same IR has run on OpenVINO's CPU device",
)
