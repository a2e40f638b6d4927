"""StableHLO lowered through JAX, and the executables that libtpu compiles from it."""

from aotpack.runtime.targets import Target, TargetOption

# What any target built on `StableHloCompiler` declares: they fix the shapes that are compiled.
SHAPE_OPTIONS = (
    TargetOption(
        name="tensor_parallel_size", default=1, help="The chips that the model is sharded over."
    ),
    TargetOption(
        name="token_buckets",
        default="16,128,512",
        help="The sizes that a step is padded to. The largest is at least 512.",
    ),
    TargetOption(
        name="encoder_buckets",
        default="256,1024,4096,16384",
        help="The sizes, in tokens, that an image is padded to.",
    ),
    TargetOption(name="max_num_seqs", default=64, help="The most requests in a step; 64 or more."),
)

TARGET = Target(
    protocol=1,
    name="tpu",
    summary="StableHLO with Pallas kernels, compiled by libtpu for v5e and v6e",
    weight_formats=("f32", "bf16", "int8", "int4"),
    lowerings="aotpack.targets.tpu.build.lowerings:LOWERINGS",
    compiler="aotpack.targets.tpu.build.compiler:TpuCompiler",
    executor="aotpack.targets.tpu.run.executor:TpuExecutor",
    describer="aotpack.targets.tpu.run.describe:describe",
    options=(
        TargetOption(
            name="topology",
            default="v5e",
            help="v5e or v6e, or a host's slice such as v6e:2x2. By default, the smallest slice.",
        ),
        *SHAPE_OPTIONS,
        TargetOption(
            name="kv_cache_memory",
            default="auto",
            help="The cache that is compiled in, over all chips. auto is what the chips have left.",
        ),
    ),
    build_needs=("jax", "libtpu"),
    run_needs=("jax",),
    requirement="aotpack[tpu]",
    only_on={"libtpu": "Linux x86_64"},
    hardware=(
        "never run on a TPU; libtpu has compiled some ops and not int4, the plain-attention "
        "StableHLO has run on CPU, and the Pallas kernels in interpret mode"
    ),
)
