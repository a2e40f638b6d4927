"""Prints facts about a package."""

import click

from aotpack.runtime.manifest import VariantRecord, Verification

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
    if "cosine" in record:
        rows.append(("Lowest cosine", f"{record['cosine']:.5f}, on {record['measured_on']}"))
    if "kl_divergence" in record:
        rows += [
            ("KL divergence", f"{record['kl_divergence']:.2g}, on {record['measured_on']}"),
            ("Top-1 agreement", f"{record['top1_agreement']:.1%}"),
        ]
    if image := record.get("image"):
        loss = f"KL divergence {image['kl_divergence']:.2g}, top-1 {image['top1_agreement']:.1%}"
        rows.append(("After an image", f"{loss}, on {image['tokens']} tokens"))
    return rows + [(f"Variant {v['name']}", _variant_status(v)) for v in record["variants"]]


def _variant_status(variant: VariantRecord) -> str:
    if "compilation_error" not in variant:
        return variant["status"]
    error = f"compilation error {variant['compilation_error']:.2g} (limit {variant['limit']})"
    return f"{variant['status']}, {error}"
