"""llama.cpp's libmtmd, which prepares an image, encodes it, and runs the prompt around it."""

import ctypes
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from engines import THREADS, LlamaCpp, ensure_gguf
from PIL import Image

# What SmolVLM's and Qwen's templates write for an image. mtmd writes these tokens itself.
_IMAGE_TOKENS = re.compile(r"<image>|<\|vision_start\|><\|image_pad\|><\|vision_end\|>")


class Mtmd:
    def __init__(self, source: Path, form: str, path: Path) -> None:
        from jinja2.sandbox import SandboxedEnvironment
        from llama_cpp import mtmd_cpp as lib

        tower = path.with_name("llamacpp-mmproj-Q8_0")
        ensure_gguf(str(source), "Q8_0", tower, "--mmproj")
        self.lib, self.llama = lib, LlamaCpp(str(source), form, path, is_long=True)
        options = lib.mtmd_context_params_default()
        options.n_threads, options.use_gpu = THREADS, False
        self.context = lib.mtmd_init_from_file(bytes(tower), self.llama.model, options)
        if not self.context:
            raise RuntimeError(f"mtmd could not load {tower}")
        template = json.loads((source / "chat_template.json").read_text())["chat_template"]
        environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        self.template = environment.from_string(template)

    def first_token(self, messages: list[dict[str, Any]], picture: Image.Image) -> tuple[int, int]:
        """The number of tokens in the prompt, and the first token of the answer."""
        lib, llama, context = self.lib, self.llama.lib, self.llama.context
        text = self.template.render(messages=messages, add_generation_prompt=True)
        marked = _IMAGE_TOKENS.sub(lib.mtmd_default_marker().decode(), text).encode()
        prompt = lib.mtmd_input_text(marked, len(marked), add_special=False, parse_special=True)
        pixels = np.array(picture)
        bitmap = lib.mtmd_bitmap_init(*picture.size, np.ctypeslib.as_ctypes(pixels.reshape(-1)))
        chunks = lib.mtmd_input_chunks_init()
        if lib.mtmd_tokenize(self.context, chunks, prompt, (ctypes.c_void_p * 1)(bitmap), 1):
            raise RuntimeError("mtmd_tokenize failed")
        batch, end = llama.llama_n_batch(context), llama.llama_pos()
        if lib.mtmd_helper_eval_chunks(self.context, context, chunks, 0, 0, batch, True, end):
            raise RuntimeError("mtmd_helper_eval_chunks failed")
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (self.llama.vocab,))
        result = lib.mtmd_helper_get_n_tokens(chunks), int(logits.argmax())
        lib.mtmd_input_chunks_free(chunks)
        lib.mtmd_bitmap_free(bitmap)
        llama.llama_memory_seq_rm(self.llama.memory, 0, -1, -1)
        return result
