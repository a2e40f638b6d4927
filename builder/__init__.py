"""Turns a checkpoint into a package. The names below are the public interface."""

import os

# The hub's client reads this when it is first imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from aotpack.builder.errors import BuildError, UnsupportedModelError, VerificationError
from aotpack.builder.pipeline import build
from aotpack.builder.progress import Progress

__all__ = ["BuildError", "Progress", "UnsupportedModelError", "VerificationError", "build"]
