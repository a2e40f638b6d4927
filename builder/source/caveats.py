"""What a user should know of a checkpoint that builds all the same."""

from collections.abc import Iterator
from pathlib import PurePath

from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.files import ADAPTER_CONFIG
from aotpack.builder.source.json_files import read_json
from aotpack.builder.source.sentence_modules import similarity

_NAMING_CODE = (
    *("config.json", "tokenizer_config.json"),
    *("processor_config.json", "preprocessor_config.json"),
)
_OWN_GENERATE = "custom_generate/generate.py"


def caveats(checkpoint: Checkpoint) -> Iterator[str]:
    files, pooling = checkpoint.files, checkpoint.pooling
    for failure in filter(None, (repository.hub_failure for repository in files.repositories)):
        yield f"{failure}. Building from the local cache, which may be old or incomplete."
    if files.adapter and files.adapter is not files.base:
        trained_on = read_json(files.adapter.folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        if trained_on and PurePath(str(trained_on)).name != PurePath(files.name).name:
            yield f"The adapter was trained on {trained_on}, and is merged into {files.name}."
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
