"""What quantization costs, against the original model."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from aotpack.builder.progress import Progress
from aotpack.builder.verify.pooled import PooledTrial
from aotpack.builder.verify.trials import RowsTrial, Trial
from aotpack.runtime.manifest import Loss, Verification

HIGH_KL_DIVERGENCE = 0.05
LOW_COSINE = 0.99

_ADVICE = "A wider --weights format will answer better."


def record_loss(
    record: Verification,
    trials: Sequence[Trial],
    originals: Sequence[Tensor],
    results: Sequence[Tensor],
    progress: Progress,
) -> None:
    if isinstance(pooled := trials[-1], PooledTrial):
        original, result = originals[-1], results[-1]
        tokens = sum(len(prompt.token_ids) for prompt in pooled.prompts)
        if pooled.pooling.task == "embed":
            cosine = round(float(functional.cosine_similarity(original, result).min()), 6)
            record["tokens"], record["cosine"] = tokens, min(cosine, 1.0)
            if cosine < LOW_COSINE:
                progress.warn(f"The cosine with the original is low ({cosine}). {_ADVICE}")
            return
        losses = [_loss(_as_classes(original), _as_classes(result)) | {"tokens": tokens}]
    else:
        losses = [
            _loss(original[trial.first_text :], result[trial.first_text :])
            for trial, original, result in zip(trials, originals, results, strict=True)
            if isinstance(trial, RowsTrial)
        ]
    record.update(losses[0])  # type: ignore[typeddict-item]
    if losses[1:]:
        record["image"] = losses[1]
    if (worst := max(loss["kl_divergence"] for loss in losses)) > HIGH_KL_DIVERGENCE:
        progress.warn(f"The KL divergence from the original is high ({worst}). {_ADVICE}")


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
