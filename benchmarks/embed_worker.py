"""Holds one embedder loaded for embed.py. Each is given text, and tokenizes within the time.

The peers are sentence-transformers on its three back ends, quantized as its documentation
advises, and each at the batch size that suits it best.

usage: embed_worker.py SOURCE ENGINE:FORMAT FOLDER, with a line "tune COUNT", "speed COUNT SEED" or
"quality" for each turn
"""

import json
import os
import platform
import random
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from workers import answer_questions

THREADS = len(os.sched_getaffinity(0))
WORDS = " ".join(topics[name] for name in sorted(topics)).split()
FEWEST_WORDS, MOST_WORDS = 4, 160
BATCH_SIZES = (4, 8, 16, 32, 64)
QUALITY_SEED, TUNING_SEED, CALIBRATION_SEED = 1001, 1002, 1003

Embed = Callable[[list[str], int], np.ndarray]


def texts(count: int, seed: int) -> list[str]:
    """From queries to passages: as many of 4 to 8 words as of 80 to 160, in no order."""
    rng = random.Random(seed)
    lengths = np.geomspace(FEWEST_WORDS, MOST_WORDS, count).round().astype(int).tolist()
    rng.shuffle(lengths)
    starts = [rng.randrange(len(WORDS) - MOST_WORDS) for _ in lengths]
    return [" ".join(WORDS[start:][:length]) for start, length in zip(starts, lengths, strict=True)]


def aotpack(source: str, form: str, path: Path) -> Embed:
    from aotpack.runtime import LLM

    if not path.exists():
        # In a process of its own, so that torch's threads are not in this one.
        command = [Path(sys.executable).with_name("aotpack"), "build", source, "--weights", form]
        subprocess.run([*command, "-o", path], check=True)
    llm = LLM(path, threads=THREADS)
    return lambda batch, _: llm.embed(batch, truncate_prompt_tokens=-1)


def torch(source: str, form: str, path: Path) -> Embed:
    return sentence_transformer(source, "torch", dtype=form)


def onnx(source: str, form: str, path: Path) -> Embed:
    """Dynamic quantization, in the configuration for this CPU."""
    import onnxruntime
    from sentence_transformers import SentenceTransformer, export_dynamic_quantized_onnx_model

    flags = Path("/proc/cpuinfo").read_text()
    x86 = next((name for name in ("avx512_vnni", "avx512") if name in flags), "avx2")
    config = x86 if platform.machine() == "x86_64" else "arm64"
    file = f"onnx/model_{config}.onnx"
    if not (path / file).exists():
        SentenceTransformer(source, backend="onnx").save_pretrained(str(path))
        model = SentenceTransformer(str(path), backend="onnx")
        export_dynamic_quantized_onnx_model(model, config, str(path), file_suffix=config)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    settings = {"provider": "CPUExecutionProvider", "session_options": options}
    return sentence_transformer(str(path), "onnx", file_name=file, **settings)


def openvino(source: str, form: str, path: Path) -> Embed:
    """Static quantization, calibrated on other texts of the kind that is measured."""
    from sentence_transformers import SentenceTransformer, export_static_quantized_openvino_model

    file = "openvino/openvino_model_qint8_quantized.xml"
    if not (path / file).exists():
        model = SentenceTransformer(source, backend="openvino")
        model.save_pretrained(str(path))
        (data := path / "calibration").mkdir(exist_ok=True)
        lines = (json.dumps({"text": text}) for text in texts(300, CALIBRATION_SEED))
        (data / "train.jsonl").write_text("\n".join(lines))
        export_static_quantized_openvino_model(
            model, None, str(path), str(data), "default", "train", "text"
        )
    settings = {"INFERENCE_NUM_THREADS": THREADS}
    return sentence_transformer(str(path), "openvino", file_name=file, ov_config=settings)


def sentence_transformer(folder: str, backend: str, **settings: Any) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    # Beside another back end torch only pools, and its idle threads would spin against that one's.
    torch.set_num_threads(THREADS if backend == "torch" else 1)
    model = SentenceTransformer(folder, device="cpu", backend=backend, model_kwargs=settings)
    return lambda batch, size: model.encode(batch, batch_size=size, show_progress_bar=False)


def load(source: str, name: str, folder: str) -> Callable[[str], Any]:
    os.environ["HF_HUB_OFFLINE"] = "1"  # every file is here, and `datasets` would report its use
    os.environ["TOKENIZERS_PARALLELISM"] = "true"  # the peers' default
    kind, form = name.split(":")
    if kind in ("onnx", "openvino") and form != "int8":
        raise SystemExit(f"{kind} is measured in int8 only")
    engines = {"aotpack": aotpack, "torch": torch, "onnx": onnx, "openvino": openvino}
    embed = engines[kind](source, form, Path(folder, f"{kind}-{form}"))
    reference = Path(folder, "float32-embeddings.npy")
    batch_size = 32

    def speed(count: int, seed: int, size: int) -> float:
        batch = texts(count, seed)
        start = time.perf_counter()
        embed(batch, size)
        return count / (time.perf_counter() - start)

    def tune(count: int) -> int | None:
        nonlocal batch_size
        speed(count, TUNING_SEED, batch_size)  # to warm up
        if kind == "aotpack":
            return None  # it packs its own steps
        batch_size = max(BATCH_SIZES, key=lambda size: speed(count, TUNING_SEED, size))
        return batch_size

    def quality() -> list[float]:
        vectors = np.asarray(embed(texts(256, QUALITY_SEED), batch_size), np.float64)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        if name == "torch:float32":
            np.save(reference, vectors)
        cosines = (vectors * np.load(reference)).sum(axis=1)
        return [cosines.mean(), cosines.min()]

    def answer(question: str) -> Any:
        what, *numbers = question.split()
        if what == "speed":
            return speed(*map(int, numbers), batch_size)
        return tune(int(numbers[0])) if what == "tune" else quality()

    return answer


if __name__ == "__main__":
    answer_questions(load)
