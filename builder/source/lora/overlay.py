"""An adapter's own tokenizer, template and other settings, over those of its base."""

from pathlib import Path

from aotpack.builder.source.json_files import read_json

# Files that belong together. If the adapter has one from the first list, none of the base's from
# either list is used.
_SETS = (
    (
        ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model"),
        ("tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    ),
    (("chat_template.jinja", "chat_template.json"), ("additional_chat_templates",)),
    (("preprocessor_config.json",), ("processor_config.json",)),
    (("video_preprocessor_config.json",), ()),
)
# A trainer's copy of the config may describe how it loaded the base, and not how that is stored.
# transformers would apply an adapter that it found.
_NOT_TAKEN = ("config.json", "adapter_*")


def overlay_settings(base: Path, adapter: Path, folder: Path) -> Path:
    """Fills `folder` with links."""
    own = [file for file in adapter.iterdir() if not any(map(file.match, _NOT_TAKEN))]
    replaced = [
        pattern
        for leading, following in _SETS
        if any(file.match(pattern) for file in own for pattern in leading)
        for pattern in (*leading, *following)
    ]
    if read_json(adapter / "tokenizer_config.json").get("chat_template"):  # where it once was
        replaced.append("chat_template.jinja")
    kept = [file for file in base.iterdir() if not any(map(file.match, replaced))]
    for name, file in {file.name: file for file in (*kept, *own)}.items():
        (folder / name).symlink_to(file.absolute())
    return folder
