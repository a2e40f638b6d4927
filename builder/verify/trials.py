"""The prompts that a package is verified on, and how it is run on them."""

from dataclasses import dataclass
from importlib.resources import files
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.verify.picture import CAPTION, draw_picture
from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.errors import AotpackError
from aotpack.runtime.frontend import Frontend
from aotpack.runtime.options import EngineOptions
from aotpack.runtime.package import Package
from aotpack.runtime.prompts import PromptMaker
from aotpack.runtime.text.messages import ImageSource

_TOKENS = 256
_CHUNKS = 3


@dataclass(frozen=True)
class Trial:
    prompt: Prompt
    reference_inputs: dict[str, Tensor]

    @property
    def first_text(self) -> int:
        """Where the logits begin to predict text, and not more of an image."""
        return self.prompt.images[-1].end if self.prompt.images else 0


def make_trials(package: Package, checkpoint: Checkpoint) -> list[Trial]:
    """One of prose, and for a vision model one with an image."""
    model, prompts = package.manifest["model"], PromptMaker(package, EngineOptions())
    text = (files(__package__) / "sample.txt").read_text(encoding="utf-8")
    ids = [i for i in prompts.encode(text, add_special_tokens=True) if i < model["vocab_size"]]
    ids = ids[: min(_TOKENS, model["max_model_len"])]
    trials = [Trial(Prompt(ids), {"input_ids": torch.tensor([ids])})]
    if vision := checkpoint.vision:
        picture = draw_picture()
        message = {
            "role": "user",
            "content": [{"type": "image"}, {"type": "text", "text": CAPTION}],
        }
        text = (
            prompts.render([message])
            if prompts.can_chat
            else model["vision"]["placeholder"] + CAPTION
        )
        pixels: Any = vision.trial_pixels._asdict()
        prompt = prompts.from_rendered(text, [ImageSource(picture, "the sample")], pixels)
        input_ids = torch.tensor([prompt.token_ids])
        trials.append(
            Trial(prompt, {"input_ids": input_ids, **vision.reference_inputs(picture, input_ids)})
        )
    return trials


def run_package(package: Package, device: str | None, prompts: list[Prompt]) -> list[Tensor]:
    """In chunks, and the first prompt's last token alone, so that the cache and the decode path
    both count."""
    lengths = [len(prompt.token_ids) for prompt in prompts]
    options = EngineOptions(
        device=device,
        max_model_len=max(lengths),
        max_num_seqs=1,
        max_num_batched_tokens=max(1, (lengths[0] - 1) // _CHUNKS),
    )
    frontend, results = Frontend(package, options), SimpleQueue[Any]()
    try:
        frontend.thread.submit([frontend.evaluation(prompt, results.put) for prompt in prompts])
        outputs = [results.get() for _ in prompts]
    finally:
        frontend.close()
    for output in outputs:
        if isinstance(output, AotpackError):
            raise output
    return [torch.from_numpy(output) for output in outputs]
