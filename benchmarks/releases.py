"""Earlier commits of aotpack as engines, which are named as in aotpack@7141fb9:int8."""

import io
import subprocess
import tarfile
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
_FOLDERS = ("builder", "cli", "runtime", "targets")


def revision_of(engine: str) -> str:
    """Empty for a peer, and for the working tree's aotpack."""
    return engine.partition(":")[0].partition("@")[2]


def pinned(engine: str) -> str:
    """With the commit for a branch or tag. Packages are cached by name, and a branch moves."""
    if not (revision := revision_of(engine)):
        return engine
    commit = _git("rev-parse", "--verify", "--short=7", f"{revision}^{{commit}}").decode().strip()
    return engine.replace(f"@{revision}", f"@{commit}")


def export(commit: str, cache: Path) -> Path:
    """The folder to put on PYTHONPATH, where that commit's code hides the installed code."""
    folder = cache / "releases" / commit
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        archive = _git("archive", "--prefix=aotpack/", commit, *_FOLDERS)
        partial = Path(tempfile.mkdtemp(dir=folder.parent))
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(partial)
        partial.rename(folder)
    return folder


def require_imported(commit: str) -> None:
    """Otherwise the working tree would be compared with itself, and nothing would show it."""
    import aotpack.runtime

    if Path(aotpack.runtime.__file__).parents[2].name != commit:
        raise SystemExit(f"wanted the code of {commit}, and imported {aotpack.runtime.__file__}")


def _git(*arguments: str) -> bytes:
    result = subprocess.run(["git", *arguments], cwd=REPOSITORY, capture_output=True)
    if result.returncode:
        raise SystemExit(f"git {' '.join(arguments)}: {result.stderr.decode().strip()}")
    return result.stdout
