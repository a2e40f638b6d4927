"""Finds the SHA-256 that a package must have: the one that was given, or that was signed."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from aotpack.runtime.errors import OptionError, PackageError, PluginError
from aotpack.runtime.package.locations import Location, RemoteFile, remote_file

_SIGNATURE_ENDING = ".sig"


def expected_digest(
    package: Location | RemoteFile,
    sha256: str | None,
    public_key: Location | None,
    signature: Location | None,
) -> str | None:
    """An empty value, as from a shell variable that is not set, is an error and not an absence."""
    if sha256 is not None:
        if not isinstance(sha256, str) or not re.fullmatch(r"[0-9a-fA-F]{64}", sha256):
            raise OptionError(f"--sha256 must be 64 hexadecimal digits, not {sha256!r}")
        sha256 = sha256.lower()
    if public_key is None:
        if signature is not None:
            raise OptionError("--signature needs --public-key, the key to check it with")
        return sha256
    if remote_file(public_key):
        raise OptionError("--public-key must be a local file, which you got from the signer")

    source: Location | RemoteFile
    if signature is not None:
        source = remote_file(signature) or signature
    elif isinstance(package, RemoteFile):
        source = package.with_ending(_SIGNATURE_ENDING)
    else:
        source = f"{Path(package)}{_SIGNATURE_ENDING}"
    signed = _signed_digest(source, public_key)
    if sha256 not in (None, signed):
        raise PackageError(f"{source} signs the SHA-256 {signed}, and --sha256 is {sha256}")
    return signed


def _signed_digest(signature: Location | RemoteFile, public_key: Location) -> str:
    """model-signing's public call would hash the file by its path, and those need not be the
    bytes that then run. So this calls the half of it that checks the signature."""
    try:
        from model_signing._signing import sign_ec_key, sign_sigstore_pb
    except ImportError as error:
        raise PluginError(
            f"a signature needs {error.name}, which is not installed: "
            'run pip install ".[signing]" in a clone of aotpack'
        ) from None

    try:
        verifier = sign_ec_key.Verifier(Path(public_key))
    except OSError as error:
        raise OptionError(f"cannot read --public-key {public_key}: {error.strerror}") from None
    except (ValueError, AttributeError):  # the latter is for a key of another kind
        raise OptionError(
            f"--public-key {public_key} is not a PEM public key on P-256, P-384 or P-521"
        ) from None

    with TemporaryDirectory() as folder:
        if isinstance(signature, RemoteFile):
            from aotpack.runtime.package.download import download

            download(signature, file := Path(folder, "signature"))
        else:
            file = Path(signature)
        try:
            bundle = sign_sigstore_pb.Signature.read(file)
        except OSError as error:
            raise PackageError(f"cannot read the signature {signature}: {error.strerror}") from None
        except Exception:  # its parser lets out whatever it meets
            raise PackageError(f"{signature} is not a signature by model-signing") from None
    try:
        manifest = verifier.verify(bundle)
    except Exception:
        raise PackageError(
            f"{signature} was not made with the key of {public_key}, or has been altered"
        ) from None

    digests = [resource.digest for resource in manifest.resource_descriptors()]
    if [digest.algorithm for digest in digests] != ["sha256"]:
        raise PackageError(f"{signature} must sign one whole file by SHA-256: the package alone")
    return digests[0].digest_hex
