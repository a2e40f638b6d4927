"""Where a cuda package's time goes: the GPU's kernels in each workload, by PyTorch's profiler."""

import argparse
import re
from collections import Counter
from pathlib import Path

from engines import Aotpack
from torch.profiler import ProfilerActivity, profile
from workload import Text, speed

WORKLOADS = ("prefill", "decode", "serve")
SHOWN = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="the checkpoint, for its tokenizer")
    parser.add_argument("package", type=Path)
    args = parser.parse_args()
    engine, text = Aotpack(args.source, "", args.package, device="cuda"), Text.of(args.source)
    for workload in WORKLOADS:
        before = engine.llm.stats().steps
        with profile(activities=[ProfilerActivity.CUDA]) as recorded:
            speed(engine.generate, text, workload)
        steps = engine.llm.stats().steps - before
        microseconds, launches = Counter[str](), Counter[str]()
        for event in recorded.key_averages():
            if event.device_time_total:
                microseconds[plain_name(event.key)] += event.device_time_total / steps
                launches[plain_name(event.key)] += event.count / steps
        print(
            f"\n| {workload}, {steps} steps | µs a step | launches a step |\n| --- | ---: | ---: |"
        )
        for name, time in microseconds.most_common(SHOWN):
            print(f"| {name} | {time:,.0f} | {launches[name]:.0f} |")
        print(f"| all | {microseconds.total():,.0f} | {launches.total():.0f} |")


def plain_name(signature: str) -> str:
    """A C++ function's own name, with its last namespace."""
    name = re.split(r"[<(]", signature.replace("(anonymous namespace)::", ""))[0]
    return "::".join(name.removeprefix("void ").split("::")[-2:]).strip()


if __name__ == "__main__":
    main()
