"""Downloads one file with huggingface_hub's client, which resumes after a dropped connection."""

from http.client import responses
from pathlib import Path

from huggingface_hub import errors, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils._headers import get_token_to_send

from aotpack.runtime.errors import PackageError
from aotpack.runtime.package.hub_client import Watcher, counter_class, without_logs
from aotpack.runtime.package.locations import HubFile, RemoteFile

_HUB_REFUSALS = {
    errors.GatedRepoError: "it is gated. Ask for access on the hub, and set HF_TOKEN",
    errors.RepositoryNotFoundError: "the hub has no such repository. A private one needs HF_TOKEN",
    errors.RevisionNotFoundError: "the repository has no such revision",
    errors.RemoteEntryNotFoundError: "the repository has no such file",
}


def download(remote: RemoteFile, destination: Path, watcher: Watcher | None = None) -> None:
    # The client's own headers would tell the hub about this process. A range of compressed bytes
    # could not be resumed.
    headers = {"user-agent": "aotpack", "accept-encoding": "identity"}
    try:
        if isinstance(remote, HubFile):
            url = hf_hub_url(remote.repository, remote.path, revision=remote.revision)
            if token := get_token_to_send(None):  # a redirect to another host drops it
                headers["authorization"] = f"Bearer {token}"
        else:
            url = remote.url.geturl()
        with destination.open("wb") as file, without_logs():
            http_get(url, file, headers=headers, tqdm_class=counter_class(watcher))
    except Exception as error:  # the client's share no other base
        raise PackageError(f"cannot download {remote}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    """In our own words wherever the client's would quote the URL."""
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        answer = f"the server answered {status} {responses.get(status, '')}".strip()
        return _HUB_REFUSALS.get(type(error), answer)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, OSError):
        return error.strerror or "the server sent another length than it announced"
    return str(error) or type(error).__name__
