"""Compares a package's logits on this host with those that its build recorded."""

import numpy as np

from aotpack.runtime.api.llm import LLM
from aotpack.runtime.errors import EngineError
from aotpack.runtime.package import Package
from aotpack.runtime.targets import Array


def relative_error(logits: Array, expected: Array, with_experts: bool = False) -> float:
    """The root mean square of the error, as a share of each token's spread of logits."""
    spread = np.maximum(expected.std(axis=-1, keepdims=True), 1e-6)
    return over_tokens(np.square((logits - expected) / spread).mean(axis=-1), with_experts)


def over_tokens(squared_errors: Array, with_experts: bool) -> float:
    """With experts the worst twentieth is left out, unless it is not finite: at a near tie, any
    rounding may rightly send a token to another expert."""
    if with_experts and np.isfinite(squared_errors).all():
        squared_errors = np.sort(squared_errors)[: max(1, len(squared_errors) * 19 // 20)]
    return float(np.sqrt(squared_errors.mean()))


def has_experts(package: Package) -> bool:
    return any(op in package.manifest["ops"] for op in ("routed_experts", "fused_moe"))


def recorded_limit(package: Package, device: str) -> float:
    variants = package.manifest["verification"]["variants"]
    limits = {variant["name"]: variant["limit"] for variant in variants}
    return limits.get(device, max(limits.values()))


def replay(package: Package, device: str | None) -> str:
    """Says what was found, or raises."""
    sample = package.manifest["verification"].get("sample")
    ids = sample["token_ids"] if sample else [0]
    with LLM(package, device=device, max_model_len=len(ids)) as llm:
        logits, device = llm.logits(ids), llm.device
        if "generate" not in llm.tasks:  # the head must run too, and fails if it is not finite
            (llm.embed if "embed" in llm.tasks else llm.classify)(ids)
    kind = "hidden rows" if "pooling" in package.manifest["model"] else "logits"
    if not np.isfinite(logits).all():
        raise EngineError(f"{package.name} gives {kind} that are not finite on {device}")
    if not sample:
        return f"{device} runs; the build recorded no reference to hold it to (--no-verify)"
    expected = np.array(sample["logits"])
    error = relative_error(logits[:, sample["columns"]], expected, has_experts(package))
    if error > (limit := recorded_limit(package, device)):
        raise EngineError(
            f"{package.name} is {error:.3g} from transformers' recorded {kind} on {device}, and "
            f"the limit is {limit}"
        )
    return f"{device} is {error:.2g} from transformers' recorded {kind} (limit {limit})"
