"""Writes down how a variant was checked."""

from aotpack.builder.compiler import Variant
from aotpack.builder.verify.loss import significant
from aotpack.runtime.package.manifest import VariantRecord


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
