"""The peers on a GPU, and the worker that holds one engine loaded for gpu.py.

usage: gpu_engines.py SOURCE ENGINE:FORMAT FOLDER DEVICE, with a workload's name on each line
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from engines import Aotpack, Prompts, Transformers
from workers import answer_questions
from workload import CONCURRENCY, WORKLOADS, Text, speed

_CACHE_MULTIPLE = 160  # tokens, so that each workload has one length of cache, which it fills


class CompiledTransformers(Transformers):
    """With a static cache, `generate` compiles its decode step and replays it as a CUDA graph."""

    def __init__(self, source: str, form: str, device: str) -> None:
        from transformers import CompileConfig

        super().__init__(source, form, Path())
        self.model.to(device)
        self._compile_config = CompileConfig()
        self._compile_config._compile_all_devices = True  # so that a rehearsal compiles too
        self._caches: dict[tuple[int, int], Any] = {}  # a new one would be compiled for again

    def complete(self, ids: Any, count: int, **options: Any) -> None:
        from transformers import StaticCache

        if count > 1:  # a prompt alone is not compiled, and is faster with a cache of its own size
            length = ids.shape[1] + count
            shape = (len(ids), length + -length % _CACHE_MULTIPLE)
            if shape not in self._caches:
                self._caches[shape] = StaticCache(self.model.config, max_cache_len=shape[1])
            self._caches[shape].reset()
            options |= {"cache": self._caches[shape], "compile_config": self._compile_config}
        super().complete(ids, count, **options)
        if count > 1 and not self.torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            raise RuntimeError("transformers compiled nothing, so it would be an unfair peer")


class Vllm:
    def __init__(self, source: str, form: str) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that stopping the worker stops it
        from vllm import LLM, SamplingParams

        self.params = partial(SamplingParams, temperature=0, ignore_eos=True)
        self.llm = LLM(
            source,
            dtype=form,
            max_num_seqs=CONCURRENCY,
            enable_prefix_caching=False,
            # It shares the GPU with the others.
            max_model_len=2048,
            gpu_memory_utilization=0.3,
        )

    def generate(self, prompts: Prompts, outputs: Sequence[int]) -> None:
        self.llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            [self.params(max_tokens=count) for count in outputs],
            use_tqdm=False,
        )


def load(source: str, name: str, folder: str, device: str) -> Callable[[str], float]:
    kind, form = name.split(":")
    engine = {
        "aotpack": lambda: Aotpack(source, form, Path(folder, f"{kind}-{form}"), device=device),
        "transformers": lambda: CompiledTransformers(source, form, device),
        "vllm": lambda: Vllm(source, form),
    }[kind]()
    measure = partial(speed, engine.generate, Text.of(source))
    for workload in [name for name in WORKLOADS if name != "warm-up"] * 2:
        measure(workload)  # the first time compiles, and the second captures
    return measure


if __name__ == "__main__":
    answer_questions(load)
