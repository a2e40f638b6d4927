"""The flags of `vllm serve` that ask nothing of `run`, and those that a build has settled."""

import json
import logging
import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from aotpack.runtime.errors import OptionError
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import Manifest
from aotpack.runtime.package.tasks import tasks_of
from aotpack.runtime.targets import find_target, target_names

_IDLE_SWITCHES = (
    *("--enforce-eager", "--enable-auto-tool-choice", "--trust-remote-code"),
    *("--enable-chunked-prefill", "--no-enable-chunked-prefill", "--async-scheduling"),
    *("--disable-log-requests", "--no-enable-log-requests"),
    *("--enable-prompt-tokens-details", "--enable-tokenizer-info-endpoint"),
    *("--disable-custom-all-reduce", "--enable-expert-parallel", "--no-enforce-eager"),
    "--enable-reasoning",
)
_IDLE_SETTINGS = (
    *("--tool-call-parser", "--reasoning-parser", "--chat-template-content-format"),
    *("--block-size", "--swap-space", "--compilation-config", "--distributed-executor-backend"),
    *("--download-dir", "--load-format", "--tokenizer-mode", "--uvicorn-log-level"),
    *("--mm-encoder-tp-mode", "--mm-processor-cache-gb", "--max-loras", "--max-lora-rank"),
    "--config-format",
)
# Any other value would ask for something that aotpack lacks.
_ONLY_VALUES = {
    ("--generation-config",): "auto",
    ("--pipeline-parallel-size", "-pp"): "1",
    ("--data-parallel-size", "-dp"): "1",
}
_HALF_TYPES = ("half", "float16", "bfloat16")
_FOUR_BIT_METHODS = ("awq", "gptq", "bitsandbytes", "mxfp4", "int4")
_EIGHT_BIT_METHODS = ("fp8", "fbgemm", "modelopt", "compressed-tensors", "gguf", "int8")
_TASKS = click.Choice(
    ["auto", "none", "generate", "pooling", "embed", "embedding", "classify", "score"]
)
_MEDIA_SETTINGS = ("min_pixels", "max_pixels", "fps", "num_frames")

BuildFlags = dict[str, str]

logger = logging.getLogger("aotpack")


def _tensor_parallel_size(size: int, manifest: Manifest) -> BuildFlags:
    built = manifest["target_options"].get("tensor_parallel_size", 1)
    return {} if size == built else _target_option("tensor_parallel_size", str(size), manifest)


def _kv_cache_dtype(dtype: str, manifest: Manifest) -> BuildFlags:
    wanted = "auto" if dtype in _HALF_TYPES else "int8"
    if dtype == "auto" or wanted == manifest["target_options"].get("kv_cache_dtype", "auto"):
        return {}
    return _target_option("kv_cache_dtype", wanted, manifest)


def _quantization(method: str, manifest: Manifest) -> BuildFlags:
    method = method.lower().partition("_")[0]  # such as awq_marlin, which names a kernel too
    if method in ("none", manifest["source"].get("quantization")):
        return {}
    if method not in (methods := _FOUR_BIT_METHODS + _EIGHT_BIT_METHODS):
        raise OptionError(f"it is none of {', '.join(methods)}")
    weights = "int4" if method in _FOUR_BIT_METHODS else "int8"
    return {} if weights == manifest["weights"] else {"--weights": weights}


def _dtype(dtype: str, manifest: Manifest) -> BuildFlags:
    """As in vLLM, 16 bits go with quantized weights too."""
    is_wide = dtype not in _HALF_TYPES
    if dtype == "auto" or is_wide == (manifest["weights"] == "f32"):
        return {}
    return {"--weights": "f32" if is_wide else "bf16"}


def _enable_lora(_: bool, manifest: Manifest) -> BuildFlags:
    return {} if "adapter" in manifest["source"] else {"--lora": "ADAPTER"}


def _lora_module(module: str, manifest: Manifest) -> BuildFlags:
    """It is NAME=ADAPTER, and the package must have that adapter merged in."""
    adapter, built = module.rpartition("=")[2], manifest["source"].get("adapter")
    return {} if built and built["model"] in (adapter, Path(adapter).name) else {"--lora": adapter}


def _revision(revision: str, manifest: Manifest) -> BuildFlags:
    """A package records a commit, and so cannot be held to a branch or a tag."""
    if revision == "main" or (manifest["source"]["revision"] or "").startswith(revision):
        return {}
    raise OptionError("it can be held only to the commit that `aotpack inspect` shows")


def _task(task: str, manifest: Manifest) -> BuildFlags:
    task, tasks = "embed" if task == "embedding" else task, tasks_of(manifest["model"])
    if task in ("auto", "none", *tasks) or (task == "pooling" and "generate" not in tasks):
        return {}
    if task in ("embed", "pooling"):
        return {"--convert": "embed"}
    raise OptionError(f"its tasks are {', '.join(tasks)}")


def _target_option(name: str, value: str, manifest: Manifest) -> BuildFlags:
    """With another target, if the package's own has no such option."""
    for target in (manifest["target"], *target_names()):
        if any(option.name == name for option in find_target(target).options):
            return {"--target": target, _flag(name): value}
    raise OptionError("no target here has such an option")


# Each with its other spellings, its type, and what gives the flags of a build that would agree.
_SETTLED: dict[str, tuple[list[str], Any, Callable[[Any, Manifest], BuildFlags]]] = {
    "--tensor-parallel-size": (["-tp"], click.IntRange(min=1), _tensor_parallel_size),
    "--quantization": (["-q"], str, _quantization),
    "--kv-cache-dtype": (
        [],
        click.Choice(["auto", "int8", "fp8", "fp8_e4m3", "fp8_e5m2", *_HALF_TYPES]),
        _kv_cache_dtype,
    ),
    "--dtype": ([], click.Choice(["auto", "float", "float32", *_HALF_TYPES]), _dtype),
    "--enable-lora": ([], bool, _enable_lora),
    "--lora-modules": ([], str, _lora_module),
    "--revision": ([], str, _revision),
    **{flag: ([], _TASKS, _task) for flag in ("--task", "--runner", "--convert")},
}


def parameters() -> Iterator[click.Option]:
    for flag in _IDLE_SWITCHES:
        yield click.Option([flag], is_flag=True, hidden=True)
    for flag in _IDLE_SETTINGS:
        yield click.Option([flag], hidden=True)
    for flags, value in _ONLY_VALUES.items():
        yield click.Option(flags, type=click.Choice([value]), hidden=True)
    for flag, (others, kind, _) in _SETTLED.items():
        yield click.Option([flag, *others], type=kind, is_flag=kind is bool, hidden=True)
    yield click.Option(["--mm-processor-kwargs"], hidden=True)


def _media_settings(given: str | None) -> dict[str, Any]:
    try:
        settings = json.loads(given or "{}")
    except ValueError:
        settings = None
    is_known = isinstance(settings, dict) and settings.keys() <= set(_MEDIA_SETTINGS)
    if not is_known or not all(type(x) in (int, float) and x > 0 for x in settings.values()):
        keys = ", ".join(_MEDIA_SETTINGS)
        raise click.UsageError(f"--mm-processor-kwargs takes a JSON object with numbers for {keys}")
    return dict(settings)


class VllmFlags:
    def __init__(self, options: dict[str, Any]) -> None:
        """Takes them out of `options`, and puts in those of ours that they stand for."""
        values = {each.opts[0]: options.pop(str(each.name)) for each in parameters()}
        options |= _media_settings(values.pop("--mm-processor-kwargs"))
        self._given = {flag: value for flag, value in values.items() if value}
        self._is_logged = not self._given

    def check(self, package: Package) -> None:
        for flag, (_, _, flags_to_agree) in _SETTLED.items():
            if not (value := self._given.get(flag)):
                continue
            refusal = (
                f"{package.name} was not built for {flag}{'' if value is True else f' {value}'}"
            )
            try:
                changes = flags_to_agree(value, package.manifest)
            except OptionError as error:
                raise OptionError(f"{refusal}: {error}") from None
            if changes:
                command = _build_command(package.manifest, changes)
                raise OptionError(f"{refusal}. Leave the flag out, or build it so:\n  {command}")
        if not self._is_logged:
            logger.info("These flags of vLLM's change nothing here: %s", ", ".join(self._given))
            self._is_logged = True


def _build_command(manifest: Manifest, changes: Mapping[str, str]) -> str:
    source, target = manifest["source"], manifest["target"]
    flags = {"--target": target, "--weights": manifest["weights"]}
    if "adapter" in source:
        flags["--lora"] = source["adapter"]["model"]
    if changes.get("--target", target) == target:
        for option in find_target(target).options:
            value = manifest["target_options"].get(option.name, option.default)
            if value != option.default:
                flags[_flag(option.name)] = str(value)
    words = (word for pair in (flags | dict(changes)).items() for word in pair)
    return shlex.join(["aotpack", "build", source["model"], *words])


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
