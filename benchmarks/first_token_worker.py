"""Holds one engine loaded for first_token.py. Each call takes a picture, and gives the number of
prompt tokens once the first token of the answer is there.

usage: first_token_worker.py SOURCE ENGINE:FORMAT FOLDER [DEVICE]
Each turn is a line "WIDTHxHEIGHT SEED".
"""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from engines import Aotpack, ensure_package
from gpu_engines import Vllm
from mtmd import Mtmd
from PIL import Image
from workers import answer_questions, engine_of

QUESTION = "Describe this image."

Ask = Callable[[Image.Image], int]


def messages(picture: Image.Image) -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def aotpack(source: Path, form: str, path: Path, device: str | None) -> Ask:
    engine = Aotpack(str(source), form, path, device=device)
    params = engine.params(max_tokens=1)
    return lambda picture: len(engine.llm.chat(messages(picture), params)[0].prompt_token_ids)


def c_library(source: Path, form: str, path: Path, device: str | None) -> Ask:
    """From the Python engine's own package. Its bindings need PYTHONPATH=tests."""
    from support.c_library import Model, c_image, c_message, unpack

    ensure_package(str(source), form, package := path.with_name(f"aotpack-{form}"))
    shutil.rmtree(path, ignore_errors=True)
    model = Model(unpack(package, path), threads=0, variant=device and device.encode())

    def ask(picture: Image.Image) -> int:
        chat = [c_message("user", QUESTION, c_image(picture))]
        model.generate(chat, max_tokens=1)
        return len(model.tokenize(chat))

    return ask


def llama_cpp(source: Path, form: str, path: Path, device: str | None) -> Ask:
    engine = Mtmd(source, form, path)
    return lambda picture: engine.first_token(messages(picture), picture)[0]


def transformers(source: Path, form: str, path: Path, device: str | None) -> Ask:
    import transformers as library

    model = library.AutoModelForImageTextToText.from_pretrained(source, dtype=form).to(
        device or "cpu"
    )
    parts = {
        "tokenizer": library.AutoTokenizer.from_pretrained(source),
        "chat_template": json.loads((source / "chat_template.json").read_text())["chat_template"],
    }
    if model.config.model_type == "idefics3":
        processor = library.AutoProcessor.from_pretrained(source)
    else:
        # Qwen's video processor needs torchvision, so it is left out.
        base = library.PROCESSOR_MAPPING[type(model.config)]
        lenient = type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
        pixels = library.Qwen2VLImageProcessorPil.from_pretrained(source)
        processor = lenient(image_processor=pixels, video_processor=None, **parts)

    def ask(picture: Image.Image) -> int:
        text = processor.apply_chat_template(messages(picture), add_generation_prompt=True)
        inputs = processor(text=[text], images=[picture], return_tensors="pt").to(model.device)
        return model.generate(**inputs, max_new_tokens=1, do_sample=False).cpu().shape[1] - 1

    return ask


def vllm(source: Path, form: str, path: Path, device: str | None) -> Ask:
    engine = Vllm(str(source), form)
    params = engine.params(max_tokens=1)

    def ask(picture: Image.Image) -> int:
        parts = [{"type": "image_pil", "image_pil": picture}, {"type": "text", "text": QUESTION}]
        (result,) = engine.llm.chat([{"role": "user", "content": parts}], params, use_tqdm=False)
        return len(result.prompt_token_ids)

    return ask


def openvino(source: Path, form: str, path: Path, device: str | None) -> Ask:
    import openvino as ov
    import openvino_genai as genai

    if not path.exists():
        command = [
            Path(sys.executable).with_name("optimum-cli"),
            "export",
            "openvino",
            "-m",
            source,
        ]
        subprocess.run(
            [*command, "--task", "image-text-to-text", "--weight-format", form, path], check=True
        )
    pipeline = genai.VLMPipeline(path, "CPU")

    def ask(picture: Image.Image) -> int:
        image = ov.Tensor(np.array(picture)[None])
        result = pipeline.generate(QUESTION, image=image, max_new_tokens=1, do_sample=False)
        return result.perf_metrics.get_num_input_tokens()

    return ask


def load(source: str, name: str, folder: str, device: str | None = None) -> Callable[[str], Any]:
    kind, form, path = engine_of(name, folder)
    engines = {
        "aotpack": aotpack,
        "aotpack-c": c_library,
        "llama.cpp": llama_cpp,
        "openvino": openvino,
        "transformers": transformers,
        "vllm": vllm,
    }
    ask = engines[kind](Path(source), form, path, device)

    def measure(question: str) -> dict[str, float]:
        size, seed = question.split()
        width, height = map(int, size.split("x"))
        # New each turn, with no two tiles alike, so that no cache can help.
        pixels = np.random.default_rng(int(seed)).integers(0, 256, (height, width, 3), np.uint8)
        start = time.perf_counter()
        tokens = ask(Image.fromarray(pixels))
        return {"tokens": tokens, "seconds": time.perf_counter() - start}

    return measure


if __name__ == "__main__":
    answer_questions(load)
