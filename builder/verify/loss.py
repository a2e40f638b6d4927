"""What quantization costs, against the original model."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from aotpack.builder.progress import Progress
from aotpack.builder.verify.cases import Case, RowsCase
from aotpack.builder.verify.pooled import PooledCase
from aotpack.runtime.package.manifest import Loss, Verification

HIGH_KL_DIVERGENCE = 0.05
LOW_COSINE = 0.99

_ADVICE = {
    "int4": "--weights int8 loses far less, in a file up to twice the size.",
    "int8": "This model is sensitive to rounding, and 16-bit --weights lose less.",
}
_USUAL_FOR_INT4 = "For int4, up to 0.1 is usual on prose."


def record_loss(
    record: Verification,
    cases: Sequence[Case],
    originals: Sequence[Tensor],
    results: Sequence[Tensor],
) -> None:
    pooled_at = [index for index, case in enumerate(cases) if isinstance(case, PooledCase)]
    if pooled_at and isinstance(pooled := cases[pooled_at[0]], PooledCase):
        original, result = originals[pooled_at[0]], results[pooled_at[0]]
        tokens = sum(len(prompt.token_ids) for prompt in pooled.prompts)
        if pooled.pooling.task == "embed":
            cosine = round(float(functional.cosine_similarity(original, result).min()), 6)
            record["tokens"], record["cosine"] = tokens, min(cosine, 1.0)
            return
        losses = [_loss(_as_classes(original), _as_classes(result)) | {"tokens": tokens}]
    else:
        losses = [
            _loss(original[case.first_text :], result[case.first_text :])
            for case, original, result in zip(cases, originals, results, strict=True)
            if isinstance(case, RowsCase)
        ]
    record.update(losses[0])  # type: ignore[typeddict-item]
    if losses[1:]:
        record["image"] = losses[1]


def warn_of_loss(record: Verification, weights: str, progress: Progress) -> None:
    """The thresholds are the same in every format: what is usual for int4 is still a loss."""
    on_text, image = record.get("kl_divergence", 0), record.get("image")
    if record.get("cosine", 1) < LOW_COSINE:
        facts = [f"The cosine with the original is as low as {record['cosine']:.3f}."]
    elif max(on_text, image["kl_divergence"] if image else 0) > HIGH_KL_DIVERGENCE:
        after_image = f", and {image['kl_divergence']:.2g} after an image" if image else ""
        facts = [
            f"Some answers will differ from the original's: the KL divergence is {on_text:.2g} "
            f"on text{after_image}."
        ]
        facts += [_USUAL_FOR_INT4] if weights == "int4" else []
    else:
        return
    progress.warn(" ".join([*facts, _ADVICE.get(weights, "")]).rstrip())


def _as_classes(scores: Tensor) -> Tensor:
    """A lone score is the logit of a choice between two."""
    return scores if scores.shape[1] > 1 else torch.cat([scores, torch.zeros_like(scores)], dim=1)


def _loss(original: Tensor, logits: Tensor) -> Loss:
    agreement = float((logits.argmax(-1) == original.argmax(-1)).float().mean())
    return Loss(
        tokens=len(logits),
        kl_divergence=significant(kl_divergence(original, logits)),
        top1_agreement=significant(agreement),
    )


def kl_divergence(expected: Tensor, logits: Tensor) -> float:
    p, q = expected.log_softmax(dim=-1), logits.log_softmax(dim=-1)
    return max(0.0, float((p.exp() * (p - q)).sum(dim=-1).mean()))


def significant(value: float) -> float:
    return float(f"{value:.4g}")
