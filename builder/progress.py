"""How a build tells its caller where it is, and in which stage it failed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aotpack.builder.errors import BuildError
from aotpack.runtime.errors import AotpackError


class Progress:
    """Says nothing. A display overrides these."""

    def stage(self, title: str, total: int | None = None) -> None:
        """A stage begins, and the one before it has ended."""

    def advance(self, amount: int = 1) -> None:
        """Part of the stage's total is done."""

    def download(self, file: str, done: int, total: int | None) -> None:
        """So many of a file's bytes have arrived."""

    def warn(self, message: str) -> None:
        """The build goes on, but the user should know."""


class _Stages(Progress):
    """Passes everything on to the caller's progress, and remembers the stage."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.title = "Preparing the target"
        self.callers_error: Exception | None = None  # such as one that cancels the build

    def stage(self, title: str, total: int | None = None) -> None:
        self.title = title
        self._tell(self._progress.stage, title, total)

    def advance(self, amount: int = 1) -> None:
        self._tell(self._progress.advance, amount)

    def download(self, file: str, done: int, total: int | None) -> None:
        # A caller's own class need not derive from Progress, nor have this.
        if download := getattr(self._progress, "download", None):
            self._tell(download, file, done, total)

    def warn(self, message: str) -> None:
        self._tell(self._progress.warn, message)

    def _tell(self, method: Callable[..., None], *arguments: object) -> None:
        try:
            method(*arguments)
        except Exception as error:
            self.callers_error = error
            raise


@contextmanager
def naming_failures(progress: Progress) -> Iterator[Progress]:
    """Turns a failure that no stage foresaw into a BuildError. The block must report its stages to
    the progress that this gives."""
    stages = _Stages(progress)
    try:
        yield stages
    except BaseException as error:
        # A panic in a Rust library, such as tokenizers, is no Exception and cannot be imported.
        is_failure = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if not is_failure or isinstance(error, AotpackError) or error is stages.callers_error:
            raise
        reason = str(error).strip().partition("\n")[0]
        cause = ": ".join(filter(None, (type(error).__name__, reason)))
        stage = stages.title[:1].lower() + stages.title[1:]
        raise BuildError(f"failed while {stage}: {cause}") from error
