"""The refusals that every executor has."""

from collections.abc import Iterator
from contextlib import contextmanager

from aotpack.runtime.errors import OptionError, PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.sizes import format_size


def require_layout(package: Package, version: int, newest: int) -> None:
    if version > newest:
        raise PackageError(
            f"{package.name} has {package.manifest['target']} layout {version}, and this runtime "
            f"reads up to {newest}. Upgrade aotpack."
        )


@contextmanager
def allocating_cache(size: int, device: str, *errors: type[Exception]) -> Iterator[None]:
    """`errors` are what the device's library raises when it has no memory."""
    try:
        yield
    except errors as error:
        wanted, cause = f"a cache of {format_size(size)}", " ".join(str(error).split())
        message = f"no memory on {device} for {wanted} ({cause}); lower --kv-cache-memory"
        raise OptionError(message) from None
