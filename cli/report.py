"""Prints facts about a package."""

from collections.abc import Mapping
from typing import Any

import click

from aotpack.runtime.package.manifest import VariantRecord, Verification

Rows = list[tuple[str, str]]


def print_rows(rows: Rows) -> None:
    width = max(len(name) for name, _ in rows)
    for name, text in rows:
        # A package's text must not drive the terminal.
        printable = "".join(c if c.isprintable() else "?" for c in f"{name:{width}}  {text}")
        click.echo(printable)


def verification_rows(record: Verification) -> Rows:
    rows = [("Verified", "no (--no-verify)")]
    if record["verified"]:
        rows = [("Verified", f"against {record['reference']}, on {record['tokens']} tokens")]
    for variant in record["variants"]:
        if variant["name"] == record.get("measured_on"):
            stands_for = f", by proxy for {variant['name']}" if _is_proxy(variant) else ""
            where = f"on {_ran_on(variant)}{stands_for}"
            rows += [(name, f"{figure}, {where}") for name, figure in _loss_rows(record)]
    return rows + [row for variant in record["variants"] for row in _variant_rows(variant)]


def _loss_rows(record: Verification) -> Rows:
    rows = []
    if "cosine" in record:
        rows.append(("Lowest cosine", f"{record['cosine']:.5f}"))
    if "kl_divergence" in record:
        rows += [
            ("KL divergence", f"{record['kl_divergence']:.2g}"),
            ("Top-1 agreement", f"{record['top1_agreement']:.1%}"),
        ]
    if image := record.get("image"):
        loss = f"KL divergence {image['kl_divergence']:.2g}, top-1 {image['top1_agreement']:.1%}"
        rows.append(("After an image", f"{loss} over {image['tokens']} tokens"))
    return rows


def _variant_rows(variant: VariantRecord) -> Rows:
    name = f"Variant {variant['name']}"
    if "compilation_error" not in variant:
        return [(name, variant["status"])]
    how = f"{variant['status']} on {_ran_on(variant)}"
    rows = [(name, f"{how}, {_error(variant)}")]
    if tower := variant.get("tower"):
        rows.append(("  its tower alone", f"{how}, {_error(tower)} at {tower['pixels']} pixels"))
    return rows


def _error(check: Mapping[str, Any]) -> str:
    return f"compilation error {check['compilation_error']:.2g} (limit {check['limit']})"


def _ran_on(variant: VariantRecord) -> str:
    """Older records do not say, but their every proxy ran on the host's CPU."""
    return variant.get("ran_on", "the host's CPU" if _is_proxy(variant) else variant["name"])


def _is_proxy(variant: VariantRecord) -> bool:
    return variant["status"] == "by proxy"
