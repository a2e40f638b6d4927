"""Builds each of transformers' decoder types, shrunk and with random weights, for each target.

On cpu a type is ok if an f32 package gives transformers' logits, whole and in chunks of five. On an
accelerator it is ok if the most exact format passes the build's verification, by the check route.
The exit status is 1 if any is WRONG or CRASHED.
"""

import argparse
import sys
from collections import Counter

from support.census.configs import decoder_types
from support.census.table import read_table, write_table
from support.census.verdicts import CRASHED, TARGETS, WRONG, Settings
from support.census.workers import take_census


def main():
    known, usual = decoder_types(), Settings()
    parser = argparse.ArgumentParser(prog="census", description=__doc__)
    add = parser.add_argument
    add("kinds", nargs="*", metavar="MODEL_TYPE", help="by default, all")
    add("--target", action="append", choices=TARGETS, help="repeatable; by default, all")
    add("--seed", type=int, default=usual.seed)
    add("--width", type=int, default=usual.width)
    add("--weights", help="one format for every target, held to the build's verification")
    add("--capture-only", action="store_true", help="stop after the export")
    add("--workers", type=int, default=2)
    add("--write", action="store_true", help="merge the findings into docs/models.md")
    options = parser.parse_args()
    settings = Settings(options.seed, options.width, options.weights, options.capture_only)
    if unknown := [kind for kind in options.kinds if kind not in known]:
        parser.error(f"{unknown[0]} is not one of transformers' decoder types")
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    if options.write and settings != usual:
        parser.error("--write takes the default seed, width and weights, and whole builds")

    targets = options.target or (TARGETS[:1] if options.capture_only else TARGETS)
    findings = take_census(options.kinds or known, targets, settings, options.workers)
    for target in targets:
        counts = Counter(found.verdict for (_, t), found in findings.items() if t == target)
        print(f"{target}: {', '.join(f'{n} {verdict}' for verdict, n in counts.most_common())}")
    if options.write:
        earlier = {key: found for key, found in read_table().items() if key[0] in known}
        write_table(earlier | findings)
    sys.exit(any(found.verdict in (WRONG, CRASHED) for found in findings.values()))


if __name__ == "__main__":
    main()
