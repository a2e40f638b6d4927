"""Runs packages, with no PyTorch. The names below are the public interface."""

from aotpack.runtime.errors import (
    AotpackError,
    EngineError,
    OptionError,
    PackageError,
    PluginError,
    RequestError,
)
from aotpack.runtime.llm import LLM
from aotpack.runtime.outputs import CompletionOutput, RequestOutput, Stats
from aotpack.runtime.sampling_params import SamplingParams
from aotpack.runtime.structured.params import StructuredOutputsParams

__all__ = [
    "LLM",
    "AotpackError",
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
