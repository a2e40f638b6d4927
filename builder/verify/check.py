"""Measures a package's two errors, and keeps them apart.

Compilation error is against the source model given the same rounded weights, and fails the build.
Quantization loss is against the original, and is reported.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from aotpack.builder.compiler import Variant
from aotpack.builder.errors import VerificationError
from aotpack.builder.graph import Graph, weight_of
from aotpack.builder.lowering.backend import Backend
from aotpack.builder.progress import Progress
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.verify.cases import Case, make_cases, prompts_of, run_package
from aotpack.builder.verify.loss import record_loss, significant, warn_of_loss
from aotpack.builder.verify.overflow import refuse_tower_overflow, refusing_overflow
from aotpack.builder.verify.reference import Reference, Rounding, load_reference
from aotpack.builder.verify.tolerance import Tolerance, usual_limit
from aotpack.builder.verify.tower import TOWER_LIMIT, TowerCase, tower_case
from aotpack.builder.weights import Matrix, Weight
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import Sample, VariantRecord, Verification
from aotpack.runtime.replay import has_experts

_RECORDED_COLUMNS = 32
_INT8_ADVICE = " It computes in 8 bits, which 16-bit --weights with a 16-bit cache avoid."


def unverified(package: Package, variants: Sequence[Variant]) -> Verification:
    records = [
        VariantRecord(
            name=v.name,
            status="compiled only",
            limit=usual_limit(v.arithmetic, has_experts(package)),
        )
        for v in variants
    ]
    return Verification(verified=False, variants=records)


def verify_package(
    package: Package,
    backend: Backend,
    checkpoint: Checkpoint,
    graphs: Mapping[str, Graph],
    progress: Progress,
) -> Verification:
    variants = backend.compiler.variants(package)
    runnable = [variant for variant in variants if variant.device]
    if not runnable:
        raise VerificationError("nothing in the package can run on this host; pass --no-verify")
    progress.stage("Verifying against transformers", total=2 + len(runnable))
    prose, others = make_cases(package, checkpoint)
    cases = [prose, *others]
    under_peft = _results_under_peft(checkpoint, cases)  # first, so as to hold one model at a time
    reference = load_reference(checkpoint)
    tower = graphs.get("vision")
    large = [tower_case(package, checkpoint)] if tower and backend.float16_activations else []
    with refusing_overflow(reference.model, variants, has_tower=bool(tower)):
        original = rounded = [case.expected(reference) for case in cases]
    if not all(result.isfinite().all() for result in original):
        raise VerificationError("transformers' own results are not finite: the weights are broken")
    if under_peft:
        _check_merge(original, Tolerance(reference, cases, under_peft, has_experts(package)))
    if tower:
        small = [image.tower_inputs() for prompt in prompts_of(cases) for image in prompt.images]
        refuse_tower_overflow(tower, [*small, *(case.inputs for case in large)], variants)
    progress.advance()
    if package.manifest["weights"] != "f32":
        reference.round_weights(rounding_of(graphs))
        rounded = [case.expected(reference) for case in cases]
    record = unverified(package, variants) | {"verified": True, "reference": reference.description}
    if under_peft:
        record["reference"] += ", and peft with the adapter unmerged"
    tolerance = Tolerance(reference, cases, rounded, has_experts(package))
    progress.advance()

    short = prose.shortened(package)
    record["sample"] = _excerpt(short.prompt.token_ids, rounded[0])
    for variant, entry in zip(variants, record["variants"], strict=True):
        if not variant.device:  # `aotpack verify` needs its limit on a host that can run it
            entry["limit"] = significant(tolerance.limit(variant.arithmetic, None))
            continue
        is_default = variant is runnable[0]
        own = [prose if is_default else short, *others]
        results = run_package(package, variant.device, [*own, *large])
        # The tower first: its overflow would show in the logits as a NaN with no cause.
        alone = _check_tower(variant, large[0], results.pop(), reference) if large else None
        error, limit = _check_variant(variant, results, tolerance)
        entry.update(checked(variant, error, limit, alone))
        if is_default:
            record["measured_on"] = variant.name
            record_loss(record, cases, original, results)
            warn_of_loss(record, package.manifest["weights"], progress)
        progress.advance()
    return record


def checked(
    variant: Variant, error: float, limit: float, tower: dict[str, float] | None = None
) -> VariantRecord:
    record = VariantRecord(
        name=variant.name,
        status="by proxy" if variant.by_proxy else "executed",
        limit=limit,
        compilation_error=significant(error),
        ran_on=variant.runs_on or f"--device {variant.device}",
    )
    if tower:
        record["tower"] = tower
    return record


def _excerpt(ids: list[int], logits: Tensor) -> Sample:
    columns = torch.linspace(0, logits.shape[1] - 1, _RECORDED_COLUMNS).long()
    rounded = logits[: len(ids), columns].double().round(decimals=6)
    return Sample(token_ids=ids, columns=columns.tolist(), logits=rounded.tolist())


def rounding_of(graphs: Mapping[str, Graph]) -> Rounding:
    matrices = (weight_of(node) for graph in graphs.values() for node in graph.weights())
    parts_of: defaultdict[str | None, dict[Weight, Callable[[], Tensor]]] = defaultdict(dict)
    for matrix in (matrix for matrix in matrices if isinstance(matrix, Matrix)):
        for index, part in enumerate(matrix.parts):
            parts_of[part.parameter][part] = partial(matrix.rounded_part, index)

    def rounded(name: str, values: Tensor) -> Tensor:
        for part, read in parts_of[name].items():
            values = part.written_into(values, read())
        return values

    return rounded


def _results_under_peft(checkpoint: Checkpoint, cases: Sequence[Case]) -> list[Tensor]:
    if not checkpoint.lora:
        return []
    reference = load_reference(checkpoint, unmerged=True)
    results = [case.expected(reference) for case in cases]
    del reference
    gc.collect()  # a model's modules refer to each other
    return results


def _check_merge(merged: Sequence[Tensor], of_unmerged: Tolerance) -> None:
    """Apart from the package's check, where a fault would pass for quantization loss."""
    error = of_unmerged.error(merged)
    if not error <= (limit := of_unmerged.limit("float32", error)):
        raise VerificationError(
            f"verification failed: with the adapter merged, the results are {error:.3g} from those "
            f"of peft with it unmerged, and the limit is {limit}."
        )


def _check_variant(
    variant: Variant, results: Sequence[Tensor], tolerance: Tolerance
) -> tuple[float, float]:
    error = tolerance.error(results)
    limit = significant(tolerance.limit(variant.arithmetic, error))
    if not error <= limit:
        advice = _INT8_ADVICE if variant.arithmetic == "int8" else ""
        raise VerificationError(
            f"verification failed: the results of variant {variant.name} are {error:.3g} from "
            f"those of transformers with the same weights, and the limit is {limit}.{advice}"
        )
    return error, limit


def _check_tower(
    variant: Variant, case: TowerCase, result: Tensor, reference: Reference
) -> dict[str, float]:
    """With its own tolerance, so that the tower's rounding does not raise the logits' limit."""
    if not result.isfinite().all():
        raise VerificationError(
            f"verification failed: the vision tower of variant {variant.name} overflows float16 on "
            f"a picture of {case.pixels} pixels. Use wider --weights: bf16 or f32."
        )
    tolerance = Tolerance(reference, [case], [case.expected(reference)], with_experts=False)
    error, limit = tolerance.error([result]), TOWER_LIMIT
    if error > limit / 2:
        limit = max(limit, significant(tolerance.limit(variant.arithmetic, error)))
    if not error <= limit:
        raise VerificationError(
            f"verification failed: on a picture of {case.pixels} pixels, the vision tower of "
            f"variant {variant.name} is {error:.3g} from that of transformers with the same "
            f"weights, and the limit is {limit}."
        )
    return {"pixels": case.pixels, "compilation_error": significant(error), "limit": limit}
