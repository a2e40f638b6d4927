"""Names the target's parts. It imports neither half, so that running needs no torch."""

from aotpack.runtime.targets import Target
from aotpack.targets.tpu import SHAPE_OPTIONS

# The name under which the device's PJRT plugin registers with JAX. AWS Neuron's is "neuron".
PLATFORM = "cpu"

TARGET = Target(
    protocol=1,
    name="pjrt-example",
    summary=f"plain-attention StableHLO, compiled at load by the {PLATFORM} PJRT plugin",
    weight_formats=("f32", "bf16", "int8"),
    lowerings="aotpack.targets.tpu.build.lowerings:LOWERINGS",
    compiler="aotpack_pjrt_example.build:ExampleCompiler",
    executor="aotpack_pjrt_example.run:ExampleExecutor",
    describer="aotpack.targets.tpu.run.describe:describe",
    options=SHAPE_OPTIONS,
    build_needs=("jax",),
    run_needs=("jax",),
    requirement="jax==0.10.2",
    hardware="has run on PJRT's CPU client only",
)
