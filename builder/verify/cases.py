"""The prompts that a package is verified on, and how it is run on them."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aotpack.builder.errors import VerificationError
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.verify.picture import CAPTION, draw_picture
from aotpack.builder.verify.pooled import PooledCase, pooled_case
from aotpack.builder.verify.reference import Reference
from aotpack.builder.verify.tower import TowerCase
from aotpack.runtime.api.frontend import Frontend
from aotpack.runtime.api.prepare import Call, OutputCollector
from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.inputs.messages import MediaSource
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.replay import relative_error

_TOKENS = 256
_SHORT_TOKENS = 34  # for the record, and for variants that this host would not choose
_CHUNKS = 3


@dataclass(frozen=True)
class RowsCase:
    """Its result has a row for each token: logits, or a pooling model's hidden rows."""

    prompt: Prompt
    reference_inputs: dict[str, Tensor]
    is_hidden: bool = False

    def expected(self, reference: Reference) -> Tensor:
        run = reference.hidden_rows if self.is_hidden else reference.logits
        return run(self.reference_inputs)

    def error(self, result: Tensor, expected: Tensor, with_experts: bool) -> float:
        """The result may be for the start of the prompt only."""
        return relative_error(result.numpy(), expected[: len(result)].numpy(), with_experts)

    def shortened(self, package: Package) -> "RowsCase":
        ids, threshold = self.prompt.token_ids, package.manifest["model"]["long_context_after"]
        # LongRoPE makes a token's logits depend on the length of the whole.
        is_long = threshold is not None and len(ids) > threshold
        return self if is_long else replace(self, prompt=Prompt(ids[:_SHORT_TOKENS]))

    @property
    def first_text(self) -> int:
        """Where the logits begin to predict text, and not more of an image."""
        return self.prompt.images[-1].end if self.prompt.images else 0


Case = RowsCase | PooledCase | TowerCase


def make_cases(package: Package, checkpoint: Checkpoint) -> tuple[RowsCase, list[Case]]:
    """One of prose, and then one with an image or one of pooled texts, if the model takes such."""
    model, prompts = package.manifest["model"], InputProcessor(package, EngineOptions())
    if checkpoint.config.get_text_config().vocab_size != model["vocab_size"]:
        raise VerificationError("the package and the checkpoint have different vocabularies")
    text = (files(__package__) / "sample.txt").read_text(encoding="utf-8")
    ids = [i for i in prompts.encode(text, add_special_tokens=True) if i < model["vocab_size"]]
    length = min(_TOKENS, model["max_model_len"])
    # In an encoder every row depends on the whole text, which can then not be shortened later.
    ids = ids[: min(length, _SHORT_TOKENS) if checkpoint.is_encoder else length]
    prose = RowsCase(Prompt(ids), {"input_ids": torch.tensor([ids])}, "pooling" in model)
    cases: list[Case] = []
    if pooling := checkpoint.pooling:
        longest = _TOKENS + len(prompts.encode(pooling.default_prompt, add_special_tokens=False))
        cases.append(pooled_case(checkpoint, prompts, text, min(longest, model["max_model_len"])))
    if vision := checkpoint.vision:
        picture = draw_picture()
        text = model["vision"]["placeholder"] + CAPTION
        if prompts.can_chat:
            content = [{"type": "image"}, {"type": "text", "text": CAPTION}]
            text = prompts.render([{"role": "user", "content": content}])
        pixels: Any = vision.sample_pixels._asdict()
        prompt = prompts.from_rendered(text, [MediaSource(picture, "the sample")], pixels)
        input_ids = torch.tensor([prompt.token_ids])
        inputs = {"input_ids": input_ids, **vision.reference_inputs(picture, input_ids)}
        cases.append(RowsCase(prompt, inputs, prose.is_hidden))
    return prose, cases


def prompts_of(cases: Sequence[Case]) -> list[Prompt]:
    pooled = [prompt for t in cases if isinstance(t, PooledCase) for prompt in t.prompts]
    return [case.prompt for case in cases if isinstance(case, RowsCase)] + pooled


def run_package(package: Package, device: str | None, cases: Sequence[Case]) -> list[Tensor]:
    """In chunks, and the first prompt's last token alone, so that the cache and the decode path
    both count."""
    prompts = prompts_of(cases)
    lengths = [len(prompt.token_ids) for prompt in prompts]
    is_encoder = "encoder" in package.manifest["programs"]  # which packs whole texts instead
    options = EngineOptions(
        device=device,
        max_model_len=max(lengths),
        max_num_seqs=len(prompts) if is_encoder else 1,
        max_num_batched_tokens=sum(lengths) if is_encoder else max(1, (lengths[0] - 1) // _CHUNKS),
    )
    with closing(Frontend(package, options)) as frontend:
        return [_run(frontend, case) for case in cases]


def _run(frontend: Frontend, case: Case) -> Tensor:
    if isinstance(case, TowerCase):  # the engine is idle, so its executor is free
        return torch.from_numpy(np.hstack(frontend.engine.executor.run("vision", case.inputs)))
    outputs = OutputCollector()
    if isinstance(case, RowsCase):
        call = Call([frontend.evaluation(case.prompt, outputs)], outputs, lambda rows: rows[0])
    else:
        texts = frontend.poolings(case.prompts, outputs, use_activation=False)
        call = Call(texts, outputs, lambda _: np.array([text.vector for text in texts]))
    frontend.thread.submit(call.requests)
    return torch.from_numpy(call.result())
