"""Measures a package's two errors, and keeps them apart.

Compilation error is against the source model given the same rounded weights, and fails the build.
Quantization loss is against the original, and is reported.
"""

from collections.abc import Mapping, Sequence
from importlib.resources import files

import torch
from tokenizers import Tokenizer
from torch import Tensor

from aotpack.builder.compiler import Arithmetic, Variant
from aotpack.builder.errors import VerificationError
from aotpack.builder.graph import Graph, weight_of
from aotpack.builder.progress import Progress
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.verify.reference import Rounding, load_reference
from aotpack.builder.weights import Matrix
from aotpack.runtime.llm import LLM
from aotpack.runtime.manifest import Sample, VariantRecord, Verification
from aotpack.runtime.package import Package
from aotpack.runtime.prompts import TOKENIZER
from aotpack.runtime.replay import relative_error

# On `relative_error`. Each is a few times what that rounding alone causes.
ERROR_LIMITS: dict[Arithmetic, float] = {
    "float32": 0.001,
    "float16": 0.02,
    "bfloat16": 0.1,
    "int8": 0.15,
}
HIGH_KL_DIVERGENCE = 0.05

_TOKENS = 256
_SHORT_TOKENS = 34  # for the record, and for variants that this host would not choose
_RECORDED_COLUMNS = 32
_CHUNKS = 3


def unverified(variants: Sequence[Variant]) -> Verification:
    records = [
        VariantRecord(name=v.name, status="compiled only", limit=ERROR_LIMITS[v.arithmetic])
        for v in variants
    ]
    return Verification(verified=False, variants=records)


def verify_package(
    package: Package,
    variants: Sequence[Variant],
    checkpoint: Checkpoint,
    graphs: Mapping[str, Graph],
    progress: Progress,
) -> Verification:
    runnable = [variant for variant in variants if variant.device]
    if not runnable:
        raise VerificationError("nothing in the package can run on this host; pass --no-verify")
    progress.stage("Verifying against transformers", total=2 + len(runnable))
    ids = _sample(package)
    reference = load_reference(checkpoint)
    original = rounded = reference.logits({"input_ids": torch.tensor([ids])})
    if not original.isfinite().all():
        raise VerificationError("transformers' own logits are not finite: the weights are broken")
    progress.advance()
    if package.manifest["weights"] != "f32":
        reference.round_weights(_rounding(graphs))
        rounded = reference.logits({"input_ids": torch.tensor([ids])})
    record = unverified(variants) | {"verified": True, "reference": reference.description}
    del reference
    progress.advance()

    # LongRoPE makes a token's logits depend on the length of the whole.
    may_shorten = (package.manifest["model"]["long_context_after"] or len(ids)) >= len(ids)
    short = _SHORT_TOKENS if may_shorten else len(ids)
    record["sample"] = _excerpt(ids[:short], rounded[:short])
    for variant in runnable:
        is_default = variant is runnable[0]
        count = len(ids) if is_default else short
        logits = _run(package, variant, ids[:count])
        record["variants"][variants.index(variant)] = _judge(variant, logits, rounded[:count])
        if is_default:
            record["tokens"] = len(ids)
            record["kl_divergence"] = _significant(kl_divergence(original, logits))
            agreement = (logits.argmax(-1) == original.argmax(-1)).float().mean()
            record["top1_agreement"] = _significant(float(agreement))
        progress.advance()
    if record["kl_divergence"] > HIGH_KL_DIVERGENCE:
        progress.warn(
            f"The KL divergence from the original is high ({record['kl_divergence']}). "
            "A wider --weights format will answer better."
        )
    return record


def kl_divergence(expected: Tensor, logits: Tensor) -> float:
    p, q = expected.log_softmax(dim=-1), logits.log_softmax(dim=-1)
    return max(0.0, float((p.exp() * (p - q)).sum(dim=-1).mean()))


def _sample(package: Package) -> list[int]:
    model = package.manifest["model"]
    text = (files(__package__) / "sample.txt").read_text(encoding="utf-8")
    ids = Tokenizer.from_str(package.text(TOKENIZER)).encode(text).ids
    known = [token for token in ids if token < model["vocab_size"]]
    return known[: min(_TOKENS, model["max_model_len"])]


def _excerpt(ids: list[int], logits: Tensor) -> Sample:
    columns = torch.linspace(0, logits.shape[1] - 1, _RECORDED_COLUMNS).long()
    rounded = logits[:, columns].double().round(decimals=6)
    return Sample(token_ids=ids, columns=columns.tolist(), logits=rounded.tolist())


def _rounding(graphs: Mapping[str, Graph]) -> Rounding:
    matrices = (weight_of(node) for graph in graphs.values() for node in graph.weights())
    rounded = {
        part.parameter: Matrix((part,), matrix.format)
        for matrix in matrices
        if isinstance(matrix, Matrix)
        for part in matrix.parts
    }
    return lambda name, values: (
        rounded[name].values().view_as(values) if name in rounded else values
    )


def _run(package: Package, variant: Variant, ids: list[int]) -> Tensor:
    """In chunks, and the last tokens alone, so that the cache and the decode path both count."""
    budget = max(1, (len(ids) - 1) // _CHUNKS)
    with LLM(
        package,
        device=variant.device,
        max_model_len=len(ids),
        max_num_seqs=1,
        max_num_batched_tokens=budget,
    ) as llm:
        return torch.from_numpy(llm.logits(ids))


def _judge(variant: Variant, logits: Tensor, expected: Tensor) -> VariantRecord:
    if logits.shape != expected.shape:
        raise VerificationError("the package and the checkpoint have different vocabularies")
    error = relative_error(logits.numpy(), expected.numpy())
    limit = ERROR_LIMITS[variant.arithmetic]
    if not error <= limit:
        raise VerificationError(
            f"verification failed: the logits of variant {variant.name} are {error:.3g} from "
            f"those of transformers with the same weights, and the limit is {limit}"
        )
    return VariantRecord(
        name=variant.name,
        status="by proxy" if variant.by_proxy else "executed",
        compilation_error=_significant(error),
        limit=limit,
    )


def _significant(value: float) -> float:
    return float(f"{value:.4g}")
