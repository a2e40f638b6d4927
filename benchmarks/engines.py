"""Each engine behind the same calls. One converts the model on first use.

An engine imports its library when it is made, because the peers have an environment of their own.
"""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from workload import CONCURRENCY, LONG_ANSWER, LONG_PROMPT

THREADS = len(os.sched_getaffinity(0))

Prompts = Sequence[list[int]]


def ensure_gguf(source: str, form: str, path: Path, *flags: str) -> None:
    if not path.exists():
        command = [sys.executable, Path(__file__).with_name("to_gguf.py"), source, form, path]
        subprocess.run([*command, *flags], check=True, stdout=sys.stderr)


def ensure_package(source: str, form: str, path: Path) -> None:
    if not path.exists():
        command = [Path(sys.executable).with_name("aotpack"), "build", source]
        subprocess.run([*command, "--weights", form, "-o", path], check=True, stdout=sys.stderr)


class LlamaCpp:
    """libllama, compiled for this CPU, under a minimal continuous-batching loop."""

    def __init__(self, source: str, form: str, path: Path, is_long: bool = False) -> None:
        import llama_cpp as lib

        self.lib = lib
        lib.llama_backend_init()
        ensure_gguf(source, form, path)
        self.model = lib.llama_model_load_from_file(bytes(path), lib.llama_model_default_params())
        options = lib.llama_context_default_params()
        options.n_ctx, options.n_seq_max = 512 * (CONCURRENCY + 1), CONCURRENCY
        if is_long:  # each sequence gets an equal share of n_ctx
            options.n_ctx, options.n_seq_max = LONG_PROMPT + 4 * LONG_ANSWER, 1
        options.n_threads = options.n_threads_batch = THREADS
        self.context = lib.llama_init_from_model(self.model, options)
        self.memory = lib.llama_get_memory(self.context)
        self.vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(self.model))
        self.batch = lib.llama_batch_init(2048, 0, 1)

    def step(self, rows: list[tuple[int, int, int, bool]]) -> list[np.ndarray]:
        """Runs (slot, position, token, wants logits) rows."""
        batch = self.batch
        batch.n_tokens = len(rows)
        for i, (slot, position, token, wanted) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, slot
        if self.lib.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        return [
            np.ctypeslib.as_array(self.lib.llama_get_logits_ith(self.context, i), (self.vocab,))
            for i, row in enumerate(rows)
            if row[3]
        ]

    def generate(self, prompts: Prompts, outputs: Sequence[int]) -> None:
        waiting, running = deque(zip(prompts, outputs, strict=True)), {}
        while waiting or running:
            for slot in range(CONCURRENCY):
                queued = sum(len(new) for new, _, _ in running.values())
                if waiting and slot not in running and queued + len(waiting[0][0]) <= 2048:
                    prompt, count = waiting.popleft()
                    running[slot] = (prompt, 0, count)
            active = sorted(running.items())
            rows = [
                (slot, start + i, token, i == len(new) - 1)
                for slot, (new, start, _) in active
                for i, token in enumerate(new)
            ]
            for (slot, (new, start, left)), logits in zip(active, self.step(rows), strict=True):
                running[slot] = ([int(logits.argmax())], start + len(new), left - 1)
                if left == 1:
                    del running[slot]
                    self.lib.llama_memory_seq_rm(self.memory, slot, -1, -1)

    def token_times(self, prompt: list[int], count: int) -> list[float]:
        rows = [(0, i, token, i == len(prompt) - 1) for i, token in enumerate(prompt)]
        for start in range(0, len(rows), 2048):
            logits = self.step(rows[start : start + 2048])
        times = [time.perf_counter()]
        for position in range(len(prompt), len(prompt) + count - 1):
            logits = self.step([(0, position, int(logits[0].argmax()), True)])
            times.append(time.perf_counter())
        self.lib.llama_memory_seq_rm(self.memory, 0, -1, -1)
        return times

    def logits(self, tokens: list[int]) -> np.ndarray:
        result = np.stack(self.step([(0, i, token, True) for i, token in enumerate(tokens)]))
        self.lib.llama_memory_seq_rm(self.memory, 0, -1, -1)
        return result


class OpenVino:
    """OpenVINO GenAI's continuous-batching pipeline with its default precisions."""

    def __init__(self, source: str, form: str, path: Path, is_long: bool = False) -> None:
        import openvino as ov
        import openvino_genai as genai

        self.ov, self.genai, self.path = ov, genai, path
        if not path.exists():
            command = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino"]
            command += ["-m", source, "--task", "text-generation-with-past"]
            command += ["--weight-format", form] + ["--group-size", "64"] * (form == "int4")
            subprocess.run([*command, path], check=True, stdout=sys.stderr)
        config = genai.SchedulerConfig()
        config.cache_size, config.max_num_seqs, config.max_num_batched_tokens = 2, CONCURRENCY, 512
        self.pipeline = genai.ContinuousBatchingPipeline(path, config, "CPU")

    def generate(self, prompts: Prompts, outputs: Sequence[int]) -> None:
        self.pipeline.generate(
            [self.ov.Tensor(np.array([prompt])) for prompt in prompts],
            [self.genai.GenerationConfig(max_new_tokens=n, ignore_eos=True) for n in outputs],
        )

    def token_times(self, prompt: list[int], count: int) -> list[float]:
        config = self.genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        request = self.pipeline.add_request(0, self.ov.Tensor(np.array([prompt])), config)
        times = []
        while self.pipeline.has_non_finished_requests():
            self.pipeline.step()
            if request.can_read() and any(out.generated_ids for out in request.read().values()):
                times.append(time.perf_counter())
        assert len(times) == count
        return times

    def logits(self, tokens: list[int]) -> np.ndarray:
        model = self.ov.compile_model(self.path / "openvino_model.xml", "CPU")
        ids = np.array([tokens])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        inputs |= {"position_ids": np.arange(len(tokens))[None], "beam_idx": np.zeros(1, np.int32)}
        return model(inputs)[0][0]


class Transformers:
    """It has no continuous batching: batches are padded on the left, and run to the longest."""

    def __init__(self, source: str, form: str, path: Path, is_long: bool = False) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_grad_enabled(False)
        self.torch = torch
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=form)

    def generate(self, prompts: Prompts, outputs: Sequence[int]) -> None:
        for i in range(0, len(prompts), CONCURRENCY):
            group, count = prompts[i : i + CONCURRENCY], max(outputs[i : i + CONCURRENCY])
            width = max(map(len, group))
            ids = self.torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in group])
            self.complete(ids, count)

    def complete(self, ids: Any, count: int, **options: Any) -> None:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        ids = ids.to(self.model.device)
        self.model.generate(
            ids, attention_mask=ids != 0, do_sample=False, **lengths, **options
        ).cpu()

    def logits(self, tokens: list[int]) -> np.ndarray:
        return self.model(self.torch.tensor([tokens])).logits[0].float().numpy()


class Aotpack:
    """With its default settings, and as many requests at once as the peers have."""

    def __init__(
        self, source: str, form: str, path: Path, is_long: bool = False, device: str | None = None
    ) -> None:
        from aotpack.runtime import LLM, SamplingParams

        ensure_package(source, form, path)
        self.params = partial(SamplingParams, temperature=0, ignore_eos=True)
        self.llm = LLM(path, device=device, threads=THREADS, max_num_seqs=CONCURRENCY)

    def generate(self, prompts: Prompts, outputs: Sequence[int]) -> None:
        self.llm.generate(prompts, [self.params(max_tokens=count) for count in outputs])
        self.require_no_cache_hits()

    def token_times(self, prompt: list[int], count: int) -> list[float]:
        stream = self.llm.stream(prompt, self.params(max_tokens=count))
        times = [time.perf_counter() for _ in stream]
        self.require_no_cache_hits()
        return times

    def require_no_cache_hits(self) -> None:
        if hits := self.llm.stats().prefix_cache_hits:
            raise RuntimeError(f"{hits} tokens came from the prefix cache, which no peer keeps")

    def logits(self, tokens: list[int]) -> np.ndarray:
        return self.llm.logits(tokens)


ENGINES = {
    "aotpack": Aotpack,
    "llama.cpp": LlamaCpp,
    "openvino": OpenVino,
    "transformers": Transformers,
}
