"""What a user should know of a checkpoint that builds all the same."""

from collections.abc import Iterator
from pathlib import PurePath

from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.files import ADAPTER_CONFIG
from aotpack.builder.source.json_files import read_json
from aotpack.builder.source.repository import Repository
from aotpack.builder.source.sentence_modules import similarity
from aotpack.builder.source.tokenizer import has_tokenizer

_NAMING_CODE = (
    *("config.json", "tokenizer_config.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
_OWN_GENERATE = "custom_generate/generate.py"


def caveats(checkpoint: Checkpoint) -> Iterator[str]:
    files, pooling = checkpoint.files, checkpoint.pooling
    for failure in filter(None, (repository.hub_failure for repository in files.repositories)):
        yield f"{failure}. Building from the local cache, which may be old or incomplete."
    if files.adapter:
        yield from _of_adapter(checkpoint, files.adapter)
    code = [f"auto_map in {n}" for n in _NAMING_CODE if read_json(files.folder / n).get("auto_map")]
    if files.base.has(_OWN_GENERATE) and not pooling:
        code.append(_OWN_GENERATE)
    if code:
        yield (
            f"The checkpoint's own code ({', '.join(code)}) is never run. The package equals "
            "transformers without trust_remote_code."
        )
    if pooling and pooling.task == "embed":
        name = similarity(files)
        has_length_one = pooling.activation == "normalize" and not pooling.truncate_dim
        if name != "cosine" and not (name == "dot" and has_length_one):
            yield (
                f"The checkpoint's similarity_fn_name is {name}, and a package scores pairs by "
                "cosine. Compare its embeddings yourself."
            )


def _of_adapter(checkpoint: Checkpoint, adapter: Repository) -> Iterator[str]:
    files = checkpoint.files
    trained_on = read_json(adapter.folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if trained_on and PurePath(str(trained_on)).name != PurePath(files.name).name:
        advice = f" If its weights have the adapter merged already, remove {ADAPTER_CONFIG}."
        yield (
            f"The adapter was trained on {trained_on}, and is merged into {files.name}."
            + (advice if adapter is files.base else "")
        )
    rows = checkpoint.config.get_text_config().vocab_size
    if has_tokenizer(adapter.folder) and (tokens := len(checkpoint.tokenizer)) > rows:
        yield (
            f"The adapter's tokenizer has {tokens} tokens, and the embedding only {rows} rows. If "
            "training resized it, save the adapter again with save_embedding_layers=True."
        )
