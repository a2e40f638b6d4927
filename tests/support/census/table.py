"""The census's tables in docs/models.md. They can be read back, so that a partial run is merged."""

import re
from collections import defaultdict
from pathlib import Path

from support.census.verdicts import OK, REFUSED, TARGETS, Finding, Findings

PAGE = Path(__file__).parents[3] / "docs" / "models.md"
START, END = "<!-- census: start -->", "<!-- census: end -->"
_NOT_RUN = "not run"
_LONGEST_REASON = 140
# What a refusal says before its reason. Without it, types that lack the same thing share a row.
_PREAMBLE = re.compile(r"^(cannot compile model_type '[^']*': )?(layer \S+ \(\w+\): )?")


def read_table(page=PAGE) -> Findings:
    """Only a refusal keeps its detail, as a short reason."""
    findings = {}
    for line in _split(page)[1].splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        for kind in re.findall(r"`([^`]+)`", cells[0]):
            if len(cells) == 1 + len(TARGETS):
                verdicts = zip(TARGETS, cells[1:], strict=True)
                findings |= {(kind, t): Finding(v) for t, v in verdicts if v != _NOT_RUN}
            else:
                targets = TARGETS if cells[1] == "all" else cells[1].split(", ")
                findings |= {(kind, target): Finding(REFUSED, cells[2]) for target in targets}
    return findings


def write_table(findings: Findings, page=PAGE):
    before, _, after = _split(page)
    lines = [START, "", *_verdict_rows(findings), "", *_refusal_rows(findings), "", END]
    page.write_text(before + "\n".join(lines) + after, encoding="utf-8")


def _split(page):
    before, start, rest = page.read_text(encoding="utf-8").partition(START)
    tables, end, after = rest.partition(END)
    if not (start and end):
        raise ValueError(f"{page} must have the line {START}, and then {END}")
    return before, tables, after


def _verdict_rows(findings):
    """Types that every target refuses are left to the other table."""
    groups, kinds = defaultdict(list), sorted({kind for kind, _ in findings})
    for kind in kinds:
        verdicts = tuple(findings.get((kind, t), Finding(_NOT_RUN)).verdict for t in TARGETS)
        if set(verdicts) != {REFUSED}:
            groups[verdicts].append(kind)
    yield _row("Types", *TARGETS)
    yield _row(*["---"] * (1 + len(TARGETS)))
    for verdicts in sorted(groups, key=lambda verdicts: (-verdicts.count(OK), verdicts)):
        yield _row(_names(groups[verdicts]), *verdicts)
    totals = (sum(len(groups[v]) for v in groups if v[i] == OK) for i in range(len(TARGETS)))
    yield _row(f"**ok, of {len(kinds)}**", *(f"**{total}**" for total in totals))


def _refusal_rows(findings):
    targets_of = defaultdict(list)
    for kind, target in sorted(findings, key=lambda key: (key[0], TARGETS.index(key[1]))):
        verdict, detail = findings[kind, target]
        if verdict == REFUSED:
            targets_of[kind, _short_reason(detail)].append(target)
    groups = defaultdict(list)
    for (kind, reason), targets in targets_of.items():
        groups["all" if len(targets) == len(TARGETS) else ", ".join(targets), reason].append(kind)
    yield _row("Refused", "On", "Because")
    yield _row(*["---"] * 3)
    for (targets, reason), kinds in sorted(groups.items()):
        yield _row(_names(kinds), targets, reason)


def _short_reason(message):
    reason = _PREAMBLE.sub("", " ".join(message.replace("|", "/").split()))
    reason = reason.partition(". ")[0].removesuffix(".")
    if len(reason) <= _LONGEST_REASON:
        return reason
    return reason[: _LONGEST_REASON - 1].rpartition(" ")[0] + "…"


def _names(kinds):
    return ", ".join(f"`{kind}`" for kind in kinds)


def _row(*cells):
    return f"| {' | '.join(cells)} |"
