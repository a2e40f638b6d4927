"""`inspect`."""

import json
from collections import Counter
from typing import Any

import click

from aotpack.cli.options import take_package, trust_options
from aotpack.cli.report import Rows, print_rows, verification_rows
from aotpack.runtime.errors import AotpackError
from aotpack.runtime.package import Package
from aotpack.runtime.package.cache_groups import cache_groups
from aotpack.runtime.package.manifest import (
    Manifest,
    ModelSpec,
    Origin,
    PoolingSpec,
    Source,
    VideoSpec,
    VisionSpec,
    paged_groups,
)
from aotpack.runtime.package.tasks import is_recurrent, main_program, tasks_of
from aotpack.runtime.package.working_set import working_bytes
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.sizes import format_size
from aotpack.runtime.targets import Description, find_target, resolve

_TOKENS = 1000  # that the cache, and a vision tower's working set, are given for


@click.command()
@click.argument("file")
@click.option("--json", "as_json", is_flag=True, help="Print the manifest, and the SHA-256.")
@trust_options
def inspect(file: str, as_json: bool, **trust: Any) -> None:
    """Describe a package. This runs none of its code."""
    package = take_package(file, trust, only_to_inspect=True)
    manifest, model = package.manifest, package.manifest["model"]
    if as_json:
        manifest["verification"].pop("sample", None)  # a thousand numbers, for `verify` alone
        click.echo(json.dumps({**manifest, "sha256": package.sha256}, indent=2))
        return
    found, needs = _ask_the_target(package)
    options = {**manifest["target_options"], **(found.options if found else {})}
    print_rows(
        [
            *_source_rows(manifest["source"]),
            ("Target", ", ".join([manifest["target"], *(f"{k} {v}" for k, v in options.items())])),
            ("Weights", manifest["weights"]),
            ("Size", format_size(package.size)),
            ("SHA-256", package.sha256),
            *needs,
            ("Context", f"{model['max_model_len']} tokens"),
            ("Vocabulary", f"{model['vocab_size']} tokens"),
            *_image_rows(model),
            *_task_rows(model),
            *_prefix_caching_rows(manifest, found),
            ("Format", f"version {manifest['format_version']}, by {manifest['producer']}"),
            *_op_rows(manifest["ops"]),
            *verification_rows(manifest["verification"]),
            *_hardware_rows(manifest["target"]),
        ]
    )


def _source_rows(source: Source) -> Rows:
    rows = [("Model", f"{source['model']} ({source['architecture']})"), *_origin_rows(source)]
    if method := source.get("quantization"):
        rows.append(("Quantized by", f"{method}, in the checkpoint"))
    if adapter := source.get("adapter"):
        rows.append(("Adapter", adapter["model"]))
        rows += [(f"  its {name.lower()}", text) for name, text in _origin_rows(adapter)]
    return rows


def _origin_rows(origin: Origin) -> Rows:
    rows = [
        ("Revision", origin["revision"] or "none: built from a folder"),
        ("Licence", origin.get("license", "")),
        ("Documents", ", ".join(origin.get("documents", ()))),
    ]
    return [(name, text) for name, text in rows if text]


def _ask_the_target(package: Package) -> tuple[Description | None, Rows]:
    """Its description, if it gives one, and what the package needs in order to run."""
    name = package.manifest["target"]
    try:
        if not (describer := find_target(name).describer):
            return None, [("Memory", f"not stated by the {name} target"), *_working_rows(package)]
        found: Description = resolve(describer, name)(package)
        return found, [*_memory_rows(package, found), *found.facts.items()]
    except AotpackError as error:
        return None, [("Memory", f"unknown: {error}")]
    except Exception as error:  # a plugin's own code reads members that may be damaged, or newer
        reason = f"the {name} target cannot read this package ({error!r})"
        return None, [("Memory", f"unknown: {reason}")]


def _memory_rows(package: Package, found: Description) -> Rows:
    rows = [("Memory, weights", format_size(found.weight_bytes)), *_working_rows(package)]
    paged = paged_groups(cache_groups(package.manifest))
    for window, groups in Counter(group.get("window") for group in paged).items():
        token_bytes = found.cache_bytes_per_token * groups
        if window:
            size = format_size(token_bytes * window)
            rows.append((f"Memory, window of {window:,}", f"about {size} for each request"))
        elif token_bytes:
            size = format_size(token_bytes * _TOKENS)
            rows.append(("Memory, cache", f"{size} for each {_TOKENS:,} tokens"))
    if found.state_bytes:
        rows.append(("Memory, state", f"{format_size(found.state_bytes)} for each request"))
    return rows


def _working_rows(package: Package) -> Rows:
    """For the largest step that the engine's defaults allow."""
    manifest, program = package.manifest, main_program(package.manifest)
    tokens = outputs = EngineOptions.max_num_batched_tokens
    if program == "encoder":  # which cannot take a text in parts
        tokens = outputs = max(tokens, manifest["model"]["max_model_len"])
    elif "pooling" not in manifest["model"]:
        outputs = EngineOptions.max_num_seqs
    step = working_bytes(package, program, {"tokens": tokens, "outputs": outputs})
    rows = [("Memory, working set", f"about {format_size(step)} for a step of {tokens:,} tokens")]
    if "vision" in manifest["programs"]:
        tower = format_size(working_bytes(package, "vision", {"tokens": _TOKENS}))
        rows.append(("Memory, vision", f"about {tower} for each {_TOKENS:,} tokens of an image"))
    return rows


def _task_rows(model: ModelSpec) -> Rows:
    rows = [("Tasks", ", ".join(tasks_of(model)))]
    if pooling := model.get("pooling"):
        steps = f"{pooling['method']}, activation {pooling['activation']}"
        cut = f", cut to {pooling['truncate_dim']}" if "truncate_dim" in pooling else ""
        rows.append(("Pooling", f"{steps}, width {pooling['width']}{cut}"))
        if chat := pooling.get("chat"):
            wrapped = "every input" if chat["wraps_texts"] else "inputs with images"
            rows.append(
                ("Chat template", f"around {wrapped}, with any prompt as its system message")
            )
        rows += _prompt_rows(pooling)
        rows += [("Labels", ", ".join(pooling["labels"]))] if pooling["labels"] else []
    else:
        defaults = [f"{name} {value}" for name, value in model["sampling_defaults"].items()]
        rows.append(("Sampling defaults", ", ".join(defaults) or "none"))
    return rows


def _prefix_caching_rows(manifest: Manifest, found: Description | None) -> Rows:
    if main_program(manifest) != "decoder":
        return []
    target, how = manifest["target"], "on"
    if is_recurrent(manifest):
        if not (found and found.can_copy_state):
            return [("Prefix caching", f"off, as is speculation, unless {target} can copy state")]
        how = "on, from snapshots of the recurrent state"
    logits = f"may differ from a cold run's by rounding, as {target} is not batch invariant"
    if found and found.is_batch_invariant:
        logits = "identical to a cold run's"
    return [("Prefix caching", how), ("Logits after a hit", logits)]


def _prompt_rows(pooling: PoolingSpec) -> Rows:
    rows = []
    for name, prompt in pooling.get("prompts", {}).items():
        facts = [json.dumps(prompt["text"], ensure_ascii=False)]
        facts += ["the default"] if name == pooling.get("default_prompt_name") else []
        facts += ["not pooled"] if prompt["pooled_from"] else []
        rows.append((f"Prompt {name}", ", ".join(facts)))
    return rows


def _image_rows(model: ModelSpec) -> Rows:
    if not (vision := model.get("vision")):
        return []
    rows = [("Images", _media_facts(vision))]
    if video := vision.get("video"):
        rows.append(("Video", _media_facts(video, **video["options"])))
    return rows


def _media_facts(spec: VisionSpec | VideoSpec, **more: float | None) -> str:
    bounds = {"min_pixels": spec["min_pixels"], "max_pixels": spec["max_pixels"], **more}
    return ", ".join([spec["family"], *(f"{name} {x}" for name, x in bounds.items() if x)])


def _hardware_rows(name: str) -> Rows:
    try:
        return [("On hardware", find_target(name).hardware or "not stated")]
    except AotpackError as error:
        return [("On hardware", str(error))]


def _op_rows(providers: dict[str, str]) -> Rows:
    return [
        (f"Ops, {provider}", ", ".join(op for op in providers if providers[op] == provider))
        for provider in sorted(set(providers.values()))
    ]
