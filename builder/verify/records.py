"""Writes down how a variant was checked."""

from typing import cast

from aotpack.builder.compiler import Variant
from aotpack.builder.verify.loss import significant
from aotpack.runtime.manifest import VariantRecord


def checked(
    variant: Variant, error: float, limit: float, tower: dict[str, float] | None = None
) -> VariantRecord:
    record = {
        "name": variant.name,
        "status": "by proxy" if variant.by_proxy else "executed",
        "limit": limit,
        "compilation_error": significant(error),
        "ran_on": variant.runs_on or f"--device {variant.device}",
    }
    return cast(VariantRecord, record | ({"tower": tower} if tower else {}))
