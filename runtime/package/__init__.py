"""The package file, its manifest, and how it is fetched and trusted. See docs/package-format.md."""

from aotpack.runtime.package.reader import Package

__all__ = ["Package"]
