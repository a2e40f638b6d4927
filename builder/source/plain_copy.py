"""A checkpoint's folder, in the form that transformers can read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from aotpack.builder.errors import BuildError

_TEMPLATES_FOLDER = "additional_chat_templates"
# What transformers reads as text. A folder may also hold large data, which is not worth copying.
_TEXT_FILES = (
    *("config.json", "config.*.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.jinja", "*.safetensors.index.json"),
)


@contextmanager
def plain_copy(folder: Path) -> Iterator[Path]:
    """Its text files have no BOM, and the rest are links.

    transformers fails on a BOM in JSON, and takes one as part of a template or a vocabulary.
    """
    with TemporaryDirectory(prefix="aotpack-") as copy:
        _fill(Path(copy), folder.absolute())
        yield Path(copy)


def _fill(copy: Path, folder: Path) -> None:
    for file in folder.iterdir():
        if file.name == _TEMPLATES_FOLDER and file.is_dir():
            (copy / file.name).mkdir()
            _fill(copy / file.name, file)
        elif any(map(file.match, _TEXT_FILES)) and file.is_file():
            (copy / file.name).write_text(_text_of(file), encoding="utf-8")
        else:
            (copy / file.name).symlink_to(file)


def _text_of(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BuildError(f"{file.name} is not UTF-8 text: {error}") from None
