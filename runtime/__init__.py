"""Runs packages, with no PyTorch. The names below are the public interface."""

import logging
from typing import TYPE_CHECKING, Any

from aotpack.runtime.api.llm import LLM
from aotpack.runtime.errors import (
    AotpackError,
    EngineError,
    OptionError,
    PackageError,
    PluginError,
    RequestError,
)
from aotpack.runtime.outputs.results import CompletionOutput, RequestOutput, Stats
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.params.structured_outputs import StructuredOutputsParams

if TYPE_CHECKING:
    from aotpack.runtime.api.async_llm import AsyncLLM

__all__ = [
    "LLM",
    "AotpackError",
    "AsyncLLM",
    "CompletionOutput",
    "EngineError",
    "OptionError",
    "PackageError",
    "PluginError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "Stats",
    "StructuredOutputsParams",
]

# Or logging's last resort would print warnings in an app that has set up no log.
logging.getLogger("aotpack").addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name != "AsyncLLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from aotpack.runtime.api.async_llm import AsyncLLM  # asyncio is slow to import

    return AsyncLLM
