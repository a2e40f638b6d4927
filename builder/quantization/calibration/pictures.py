"""Opens some of a vision model's passages with a picture, for it to write about."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from aotpack.builder.capture.model_spec import model_spec
from aotpack.builder.graph import Graph
from aotpack.builder.progress import Progress
from aotpack.builder.quantization.calibration import drawing, prose
from aotpack.builder.quantization.calibration.interpreter import Interpreter
from aotpack.builder.quantization.calibration.offload import Offloader
from aotpack.builder.quantization.calibration.texts import Texts
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.text_settings import TextSettings
from aotpack.runtime.engine.request import PlacedImage, Prompt
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.chat_template import ChatTemplate
from aotpack.runtime.inputs.images.family import PixelRange
from aotpack.runtime.inputs.images.prompts import MediaPrompt
from aotpack.runtime.inputs.images.settings import MediaSettings
from aotpack.runtime.inputs.messages import MediaSource
from aotpack.runtime.params.engine import EngineOptions

_FIRST, _ONE_IN = 2, 4  # passages. These open a text, and are not the chats.
_QUESTIONS = (
    "Describe this image in detail.",
    "What is written here?",
    "Write a story about this.",
    "What can you tell from this?",
    "Explain what you see.",
)


class Pictures:
    def __init__(
        self, graphs: Mapping[str, Graph], checkpoint: Checkpoint, text: TextSettings, count: int
    ) -> None:
        """For that many passages."""
        assert checkpoint.vision
        spec = model_spec(checkpoint, graphs, text, PixelRange(None, None))
        self._settings, self._text = MediaSettings(spec, EngineOptions()), text
        self._pixels, self._tower = checkpoint.vision.sample_pixels._asdict(), graphs["vision"]
        self._prompts: dict[int, Prompt] = {}
        words = list(filter(str.isascii, " ".join(prose.paragraphs()).split()))  # for the font
        with suppress(RequestError):  # its context is too short for an image
            for seed, passage in enumerate(range(_FIRST, count, _ONE_IN)):
                source = MediaSource(drawing.draw(seed, words), "a calibration picture")
                self._prompts[passage] = self._prompt(source, _QUESTIONS[seed % len(_QUESTIONS)])

    @property
    def longest_prompt(self) -> int:
        return max((len(prompt.token_ids) for prompt in self._prompts.values()), default=0)

    def _prompt(self, source: MediaSource, question: str) -> Prompt:
        placeholder, chat = self._settings.vision["placeholder"], self._text.chat
        rendered = f"{placeholder}{question}\n"
        if template := chat["templates"].get("default"):
            content = [{"type": "image"}, {"type": "text", "text": question}]
            turn = [{"role": "user", "content": content}]
            with suppress(RequestError):  # it wants other messages than this
                in_chat = ChatTemplate(template, chat["special_tokens"]).render(turn, {})
                rendered = in_chat if in_chat.count(placeholder) == 1 else rendered
        return MediaPrompt(self._settings, rendered, [source], self._pixels, self._encode).build()

    def _encode(self, rendered: str) -> list[int]:
        return list(self._text.tokenizer.encode(rendered, add_special_tokens=False).ids)

    def placed_in(self, texts: Texts, store: Offloader, progress: Progress) -> Texts:
        """In place of those passages' openings."""
        ids, vision = texts.ids.clone(), self._settings.vision
        prompts = {i: x for i, x in self._prompts.items() if len(x.token_ids) < ids.shape[1]}
        if not prompts:
            return texts
        progress.stage("Encoding pictures to calibrate on", total=len(prompts))
        tower, features = Interpreter(self._tower, store), [torch.zeros(1, vision["feature_width"])]
        rows, lookahead = torch.zeros(2, *ids.shape, 1, dtype=torch.int64)
        shifts = torch.zeros(*ids.shape, vision["position_axes"], dtype=torch.int64)
        for passage, prompt in prompts.items():
            end = len(prompt.token_ids)
            ids[passage, :end], ids[passage, end:] = torch.tensor(prompt.token_ids), -1
            for image in prompt.images:
                first = sum(map(len, features))
                features.append(_features(tower, image))
                filled = torch.from_numpy(prompt.filled_by(image))
                rows[passage, filled, 0] = first + torch.arange(len(filled))
                lookahead[passage, filled, 0] = filled[-1] - filled
            if prompt.positions is not None:
                shifts[passage, :end] = torch.tensor(prompt.positions) - torch.arange(end)[:, None]
                shifts[passage, end:] = shifts[passage, end - 1]
            progress.advance()
        added = {"image_rows": rows, "positions": shifts}
        if "two_way_tokens" in vision:
            added["lookahead"] = lookahead
        return Texts(ids, added, torch.cat(features))


def _features(tower: Interpreter, image: PlacedImage) -> Tensor:
    inputs = image.tower_inputs()
    return tower.run({x: torch.tensor(inputs[x.name]) for x in tower.graph.inputs}).float()
