"""Builds one type for one target, and gives the verdict."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from aotpack.builder import BuildError, VerificationError, build, ops, pipeline
from aotpack.builder.capture.programs import capture_programs
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.runtime import LLM, AotpackError
from aotpack.runtime.package import Package
from aotpack.runtime.targets import find_target
from aotpack.targets.cpu.build.toolchain import PLATFORMS
from aotpack.targets.cpu.run.libraries import host_platform
from support.census.checkpoints import ERROR_LIMIT, error_of, run_transformers, write_checkpoint
from support.census.verdicts import CAPTURED, CRASHED, NO_REFERENCE, OK, REFUSED, WRONG, Finding
from support.no_libtpu import without_libtpu

_TARGET_OPTIONS = {"tpu": {"token_buckets": "512"}}
# A build raises these as a BuildError too, but they are not refusals.
_OUR_FAULTS = ("failed while", "the C compiler failed")
_WHOLE, _CHUNK = 512, 5  # tokens in a step


def examine(kind, target, settings):
    model = _captured_model(kind, settings)
    if model.failure:
        return model.failure
    if settings.capture_only:
        return Finding(CAPTURED)
    try:
        return model.build_and_compare(target, settings.weights or model.exact_format(target))
    except Exception as error:
        return _finding_of(error)


class _CapturedModel:
    """What the targets share: the checkpoint, transformers' logits and the graphs."""

    def __init__(self, kind, settings):
        self._temporary = TemporaryDirectory(prefix="census-")
        self.folder, self.failure = Path(self._temporary.name), None
        try:
            write_checkpoint(kind, self.folder, settings.width, settings.seed)
            self.expected = run_transformers(self.folder)
        except Exception as error:
            self.failure = Finding(NO_REFERENCE, f"{type(error).__name__}: {error}")
            return
        try:
            self.checkpoint = Checkpoint(self.folder)
            self.graphs = capture_programs(self.checkpoint)
        except Exception as error:
            self.failure = _finding_of(error)

    def exact_format(self, target):
        # An Intel GPU takes no float32 experts.
        if target == "xpu" and self.graphs["decoder"].calls(*ops.EXPERTS):
            return "f16"
        return "f32" if "f32" in find_target(target).weight_formats else "f16"

    def build_and_compare(self, target, weights):
        """cpu's f32 is held to our own prompt, and all else to the build's verification."""
        is_exact = (target, weights) == ("cpu", "f32")
        with self._shortcuts(target):
            path = build(
                self.folder,
                target=target,
                weights=weights,
                output=self.folder / f"{target}.pkg",
                target_options=_TARGET_OPTIONS.get(target),
                verify=not is_exact,
            )
        if not is_exact:
            variant = Package.open(path).manifest["verification"]["variants"][0]
            error, limit = variant["compilation_error"], variant["limit"]
            return Finding(OK, f"{weights} error {error:.1e}, limit {limit}")
        errors = [self._error(path, budget) for budget in (_WHOLE, _CHUNK)]
        verdict = OK if all(error < ERROR_LIMIT for error in errors) else WRONG
        return Finding(verdict, "f32 error {:.1e} whole, {:.1e} in chunks".format(*errors))

    def _error(self, path, budget):
        options = {"max_num_seqs": 2, "max_model_len": 128, "threads": 1}
        with LLM(path, max_num_batched_tokens=budget, **options) as llm:
            return error_of(llm.logits(self.expected.prompt), self.expected.logits)

    @contextmanager
    def _shortcuts(self, target):
        """Exports once for all targets, and compiles only what will run."""
        copies = {name: graph.clone() for name, graph in self.graphs.items()}
        patches = [
            mock.patch.object(pipeline, "Checkpoint", return_value=self.checkpoint),
            mock.patch.object(pipeline, "capture_programs", return_value=copies),
            *(_one_instruction_set() if target == "cpu" else ()),
            *([without_libtpu()] if target == "tpu" else ()),
        ]
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch)
            yield


_captured_model = lru_cache(maxsize=1)(_CapturedModel)


def _finding_of(error):
    if isinstance(error, VerificationError):
        return Finding(WRONG, str(error))
    if isinstance(error, BuildError) and not str(error).startswith(_OUR_FAULTS):
        return Finding(REFUSED, str(error).partition(" Supported:")[0])
    return Finding(CRASHED, str(error) if isinstance(error, AotpackError) else repr(error))


def _one_instruction_set():
    platform, cpu = PLATFORMS[host_platform()], Path("/proc/cpuinfo")
    flags = set(cpu.read_text().replace("_", "").split()) if cpu.exists() else set()
    fastest = next(isa for isa in platform.instruction_sets if flags.issuperset(isa.features))
    return [
        mock.patch.dict(
            PLATFORMS, {host_platform(): replace(platform, instruction_sets=(fastest,))}
        ),
        mock.patch("aotpack.targets.cpu.build.compiler.CpuCompiler.finish"),
    ]
