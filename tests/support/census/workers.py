"""Shares the types among processes, and outlives any that crashes or hangs."""

import faulthandler
import logging
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing import get_context
from tempfile import TemporaryDirectory

from support.census.verdicts import CRASHED, Finding, Findings

_MOST_SECONDS = 300


def take_census(kinds, targets, settings, workers=2) -> Findings:
    """Prints each finding as it comes."""
    waiting, findings = list(reversed(kinds)), {}

    def work(scratch):
        process = _start_process(scratch)
        for kind in _drained(waiting):
            for target in targets:
                start = time.monotonic()
                try:
                    finding = process.submit(_examine, kind, target, settings).result()
                except BrokenProcessPool:
                    finding = Finding(CRASHED, f"the process died, or took {_MOST_SECONDS} seconds")
                    process = _start_process(scratch)
                findings[kind, target] = finding
                seconds, detail = time.monotonic() - start, " ".join(finding.detail.split())[:300]
                print(f"{kind}\t{target}\t{finding.verdict}\t{seconds:.1f} s\t{detail}", flush=True)
        process.shutdown()

    with TemporaryDirectory(prefix="census-") as scratch, ThreadPoolExecutor(workers) as threads:
        try:
            list(threads.map(work, [scratch] * min(workers, len(kinds))))
        finally:
            waiting.clear()  # so that an interrupted census starts no more types
    return findings


def _drained(shared):
    with suppress(IndexError):
        while True:
            yield shared.pop()


def _start_process(scratch):
    return ProcessPoolExecutor(1, get_context("spawn"), _set_up_process, (scratch,))


def _set_up_process(scratch):
    os.environ |= {
        "TMPDIR": scratch,  # a process that dies cannot remove its own files
        "OMP_NUM_THREADS": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        # The programs run once, so optimizing them would take longer than it saves.
        "XLA_FLAGS": "--xla_backend_optimization_level=0",
    }
    warnings.filterwarnings("ignore")
    logging.disable(logging.CRITICAL)
    faulthandler.enable()


def _examine(kind, target, settings):
    from support.census.examine import examine  # only now, since torch reads the environment

    faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
    try:
        return examine(kind, target, settings)
    finally:
        faulthandler.cancel_dump_traceback_later()
