"""The package file and its manifest. See docs/package-format.md."""

from aotpack.runtime.package.reader import Package

__all__ = ["Package"]
