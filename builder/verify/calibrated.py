"""Verifies a calibrated package again, without its rounded weights.

Calibration sums in an order that depends on the machine, and one level that falls otherwise changes
all that follow. So what the build recorded stands in for the source model with rounded weights.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from aotpack.builder.compiler import Variant
from aotpack.builder.errors import VerificationError
from aotpack.builder.progress import Progress
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.verify.cases import make_cases, run_package
from aotpack.builder.verify.check import checked
from aotpack.builder.verify.loss import record_loss, warn_of_loss
from aotpack.builder.verify.reference import load_reference
from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import VariantRecord, Verification
from aotpack.runtime.replay import has_experts, relative_error

# How far another variant's arithmetic may raise the recorded loss.
_LOSS_FACTOR, _LOSS_MARGIN = 1.25, 0.01


def verify_calibrated(
    package: Package, variants: Sequence[Variant], checkpoint: Checkpoint, progress: Progress
) -> Verification:
    recorded = package.manifest["verification"]
    if not (sample := recorded.get("sample")):
        raise VerificationError(
            f"{package.name} was built with --no-verify, and calibrated weights can be held to "
            "transformers only while they are built. Build it again."
        )
    runnable = [variant for variant in variants if variant.device]
    if not runnable:
        raise VerificationError("nothing in the package can run on this host")
    progress.stage("Verifying against transformers", total=1 + len(runnable))
    record = copy.deepcopy(recorded)
    prose, others = make_cases(package, checkpoint)
    cases, reference = [prose, *others], load_reference(checkpoint)
    originals = [case.expected(reference) for case in cases]
    record["reference"], record["measured_on"] = reference.description, runnable[0].name
    record_loss(record, cases, originals, run_package(package, runnable[0].device, cases))
    for now, then in ((record, recorded), (record.get("image"), recorded.get("image"))):
        if now and then and "kl_divergence" in then:
            _hold_loss("KL divergence", now["kl_divergence"], then["kl_divergence"])
    if "cosine" in recorded:
        _hold_loss("cosine distance", 1 - record["cosine"], 1 - recorded["cosine"])
    warn_of_loss(record, package.manifest["weights"], progress)
    progress.advance()

    excerpt = replace(prose, prompt=Prompt(sample["token_ids"]))
    record["variants"] = entries = []  # anew, so that no figure of the build's host stays
    for variant, entry in zip(variants, recorded["variants"], strict=True):
        if not variant.device:
            entries.append(
                VariantRecord(name=entry["name"], status="compiled only", limit=entry["limit"])
            )
            continue
        (logits,) = run_package(package, variant.device, [excerpt])
        error = relative_error(
            logits.numpy()[:, sample["columns"]], np.array(sample["logits"]), has_experts(package)
        )
        if not error <= entry["limit"]:
            raise VerificationError(
                f"verification failed: the logits of variant {variant.name} are {error:.3g} from "
                f"those that the build recorded of transformers, and the limit is {entry['limit']}."
            )
        entries.append(checked(variant, error, entry["limit"]))
        progress.advance()
    return record


def _hold_loss(name: str, measured: float, recorded: float) -> None:
    if not measured <= recorded * _LOSS_FACTOR + _LOSS_MARGIN:
        raise VerificationError(
            f"verification failed: the {name} from this checkpoint is {measured:.4g}, and the "
            f"build recorded {recorded:.4g}. Was the package built from it?"
        )
