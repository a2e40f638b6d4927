"""ONNX with ONNX Runtime's fused ops, for NVIDIA GPUs."""

import os

from aotpack.runtime.targets import Target

# ONNX Runtime would report its use to Microsoft. Both halves are imported after this.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

TARGET = Target(
    protocol=1,
    name="cuda",
    summary="ONNX with ONNX Runtime's fused ops, for NVIDIA GPUs",
    weight_formats=("f16", "bf16", "int8", "int4"),
    lowerings="aotpack.targets.cuda.build.lowerings:LOWERINGS",
    compiler="aotpack.targets.cuda.build.compiler:CudaCompiler",
    executor="aotpack.targets.cuda.run.executor:CudaExecutor",
    describer="aotpack.targets.cuda.run.describe:describe",
    build_needs=("onnx", "onnxruntime"),
    run_needs=("onnxruntime",),
    requirement="aotpack[cuda]",
    hardware=(
        "its ops and tiny models have run on an H100; its own kernels and padded prompts have "
        "met only emulation, and a mock that checks no numbers"
    ),
)
