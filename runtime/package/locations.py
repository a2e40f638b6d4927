"""Tells a path from a URL, and names a URL without its secrets."""

import os
import re
from dataclasses import dataclass, field, replace
from urllib.parse import SplitResult, urlsplit

from aotpack.runtime.errors import OptionError

Location = str | os.PathLike[str]

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://(.*)", re.IGNORECASE | re.DOTALL)
_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/([^@?]*[^@?/])(?:@([^@?]+))?")


@dataclass(frozen=True)
class HubFile:
    repository: str
    path: str
    revision: str | None

    def __str__(self) -> str:
        return f"hf://{self.repository}/{self.path}{f'@{self.revision}' if self.revision else ''}"

    def with_ending(self, ending: str) -> "HubFile":
        return replace(self, path=self.path + ending)


@dataclass(frozen=True)
class WebFile:
    url: SplitResult = field(repr=False)

    def __str__(self) -> str:
        """A password may come before the host, and a token in the query."""
        return f"https://{self.url.netloc.rpartition('@')[2]}{self.url.path}"

    def with_ending(self, ending: str) -> "WebFile":
        return WebFile(self.url._replace(path=self.url.path + ending))


RemoteFile = HubFile | WebFile


def remote_file(location: Location) -> RemoteFile | None:
    """None for a path. No refusal repeats the URL, as there is no telling where its secret is."""
    if not isinstance(location, str) or not (parts := _SCHEME.fullmatch(location)):
        return None
    scheme = parts[1].lower()
    if scheme == "hf":
        if not (on_the_hub := _ON_THE_HUB.fullmatch(parts[2])):
            raise OptionError("a file on the hub is named hf://OWNER/REPO/FILE[@REVISION]")
        return HubFile(*on_the_hub.groups())
    if scheme != "https":
        raise OptionError(f"{scheme}:// is not supported; give an https:// or hf:// URL, or a path")
    try:
        url = urlsplit(location)
        if url.hostname and url.port != 0:
            return WebFile(url)
    except ValueError:
        pass
    raise OptionError("the https:// URL has no valid host and port")
