"""The tpu target's check route runs the StableHLO, and needs no executables."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock


@contextmanager
def without_libtpu():
    from aotpack.targets.tpu import TARGET
    from aotpack.targets.tpu.build.compiler import TpuCompiler
    from aotpack.targets.tpu.build.stablehlo import StableHloCompiler

    with (
        mock.patch("aotpack.targets.tpu.TARGET", replace(TARGET, build_needs=("jax",))),
        mock.patch.object(TpuCompiler, "compile", StableHloCompiler.compile),
    ):
        yield
