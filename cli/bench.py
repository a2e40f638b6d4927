"""`bench`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from aotpack.cli.options import engine_options, integer_option, take_package
from aotpack.cli.report import Rows, print_rows
from aotpack.runtime.sizes import format_size

if TYPE_CHECKING:
    from aotpack.runtime.bench.measure import Report, Result


@click.command(context_settings={"default_map": {"max_num_seqs": 16}})
@click.argument("file")
@integer_option("--rounds", 3, "The median over them is reported.")
@click.option("--profile", is_flag=True, help="Also give the time in each kind of op.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@engine_options
def bench(file: str, rounds: int, profile: bool, as_json: bool, **options: Any) -> None:
    """Measure a package's speed and memory, against what this machine can do at most."""
    from aotpack.runtime.bench.measure import measure

    report = measure(take_package(file, options), options, rounds, profile)
    if profile and report.workloads["prefill"].op_seconds is None:
        click.echo("Note: this package's target cannot time its ops.", err=True)
    if as_json:
        click.echo(json.dumps(asdict(report), indent=2))
        return
    print_rows(_summary(report))
    for name, result in report.workloads.items():
        if result.op_seconds:
            click.echo(f"\n{name.capitalize()}, by op")
            print_rows(_profile(result.op_seconds, result.seconds))


def _summary(report: "Report") -> Rows:
    rows = [("Device", report.device)]
    if report.bytes_per_second:
        rows.append(("Bandwidth", f"{report.bytes_per_second / 1e9:,.1f} GB/s"))
    if report.int8_operations_per_second:
        rows.append(("Int8 peak", f"{report.int8_operations_per_second / 1e9:,.0f} GOP/s"))
    rows += [(name.capitalize(), _speed(result)) for name, result in report.workloads.items()]
    return [
        *rows,
        ("First token", f"{report.time_to_first_token * 1e3:,.0f} ms, for the prefill's prompt"),
        ("Peak memory", format_size(report.peak_memory)),
    ]


def _speed(result: "Result") -> str:
    text = f"{result.tokens_per_second:,.1f} tokens/s"
    if result.bandwidth_share is not None:
        text += f", {result.bandwidth_share:.0%} of bandwidth"
    if result.int8_peak_share is not None:
        text += f", {result.int8_peak_share:.0%} of peak"
    return f"{text} ({result.requests})"


def _profile(op_seconds: dict[str, float], total: float) -> Rows:
    parts = op_seconds | {"sampling and Python": total - sum(op_seconds.values())}
    return [(f"  {op}", f"{t * 1e3:9.1f} ms {t / total:6.1%}") for op, t in parts.items()]
