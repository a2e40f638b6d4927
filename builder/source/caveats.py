"""What a user should know of a checkpoint that builds all the same."""

from collections.abc import Iterator

from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.files import read_json
from aotpack.builder.source.sentence_modules import similarity

_NAMING_CODE = (
    *("config.json", "tokenizer_config.json"),
    *("processor_config.json", "preprocessor_config.json"),
)
_OWN_GENERATE = "custom_generate/generate.py"


def caveats(checkpoint: Checkpoint) -> Iterator[str]:
    files, pooling = checkpoint.files, checkpoint.pooling
    if files.hub_failure:
        yield f"{files.hub_failure}. Building from the local cache, which may be old or incomplete."
    code = [f"auto_map in {n}" for n in _NAMING_CODE if read_json(files.folder / n).get("auto_map")]
    if files.has(_OWN_GENERATE) and not pooling:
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
