"""Every failure that a user can cause or fix is one of these, with a message that stands alone."""


class AotpackError(Exception):
    """The base of all of aotpack's errors."""


class PackageError(AotpackError):
    """A package is missing, damaged, too new, or cannot run on this host."""


class OptionError(AotpackError, ValueError):
    """An option of the builder or of the engine is out of range."""


class PluginError(AotpackError):
    """A target or a plugin is broken, or lacks a library."""


class RequestError(AotpackError, ValueError):
    """One request cannot be served as it stands.

    Where they are known, `field` names the part at fault, `index` the one among several texts to
    pool, and `code` the fault as OpenAI does.
    """

    def __init__(
        self,
        message: str,
        field: str | None = None,
        *,
        index: int | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.field = field
        self.index = index
        self.code = code


class EngineError(AotpackError):
    """The engine accepted a request and could not finish it."""
