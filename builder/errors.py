"""Why a build can fail."""

from aotpack.runtime.errors import AotpackError


class BuildError(AotpackError):
    """The checkpoint cannot be read, or the package cannot be made."""


class UnsupportedModelError(BuildError):
    """The model has a layer or an option that cannot be compiled correctly."""


class VerificationError(BuildError):
    """The package does not compute what its source model computes."""
