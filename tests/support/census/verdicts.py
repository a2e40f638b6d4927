"""What the census can find."""

from typing import NamedTuple

TARGETS = ("cpu", "xpu", "cuda", "tpu")
OK, REFUSED, WRONG, CRASHED = "ok", "refused", "WRONG", "CRASHED"
NO_REFERENCE = "no reference"  # transformers itself does not run the tiny checkpoint causally
CAPTURED = "captured"


class Finding(NamedTuple):
    verdict: str
    detail: str = ""


Findings = dict[tuple[str, str], Finding]  # by type and target


class Settings(NamedTuple):
    seed: int = 0
    width: int = 64
    weights: str | None = None  # in place of each target's most exact format
    capture_only: bool = False
