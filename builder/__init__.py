"""Turns a checkpoint into a package. The names below are the public interface."""

import logging
import os

# The hub's client reads this when it is first imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# peft imports any bitsandbytes that is installed, which on some CPUs would fetch native code.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it warns of the lack

from aotpack.builder.errors import BuildError, UnsupportedModelError, VerificationError
from aotpack.builder.pipeline import build
from aotpack.builder.progress import Progress

__all__ = ["BuildError", "Progress", "UnsupportedModelError", "VerificationError", "build"]
