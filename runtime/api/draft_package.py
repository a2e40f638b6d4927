"""Opens the package that drafts for another, and refuses one that cannot."""

import logging

from tokenizers import Tokenizer

from aotpack.runtime.errors import OptionError, PackageError
from aotpack.runtime.inputs.prompts import TOKENIZER
from aotpack.runtime.package import Package
from aotpack.runtime.package.locations import remote_file
from aotpack.runtime.package.tasks import tasks_of
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.params.speculative import DraftModelConfig, parse_speculative_config
from aotpack.runtime.targets import Executor, can_go_back

logger = logging.getLogger("aotpack")


def open_draft_package(
    main: Package, executor: Executor, tokenizer: Tokenizer, options: EngineOptions
) -> Package | None:
    """None if none was asked for, or if the main model cannot speculate."""
    config = parse_speculative_config(options.speculative_config)
    if not isinstance(config, DraftModelConfig) or not can_go_back(main, executor):
        return None
    try:
        if "generate" not in tasks_of(main.manifest["model"]):
            raise OptionError(f"{main.name} does not generate, so it has no use for a draft model")
        draft = _open_as_strictly(config, main)
        draft.check_members()
        _check_kind(draft, main, executor)
        _check_vocabulary(draft, main, tokenizer)
    except (OptionError, PackageError) as error:
        raise type(error)(f"--speculative-config: {error}") from None
    if draft.size > main.size / 3:
        logger.warning("%s is too near the size of %s for drafts to pay.", draft.name, main.name)
    return draft


def _open_as_strictly(config: DraftModelConfig, main: Package) -> Package:
    """Its native code runs in the same process, so it is checked as the main package was."""
    if config.signature and not main.public_key:
        raise OptionError('"signature" needs --public-key, the key to check it with')
    public_key = main.public_key if config.signature or not config.sha256 else None
    if (main.is_pinned or remote_file(config.model)) and not (config.sha256 or public_key):
        reason = "the main package is pinned" if main.is_pinned else "it comes from a URL"
        raise OptionError(f'the draft package holds native code and {reason}, so it needs "sha256"')
    return Package.open(
        config.model,
        private=main.is_private,
        sha256=config.sha256,
        public_key=public_key,
        signature=config.signature,
    )


def _check_kind(draft: Package, main: Package, executor: Executor) -> None:
    if "generate" not in (tasks := tasks_of(draft.manifest["model"])):
        raise OptionError(f"{draft.name} cannot draft, as its tasks are: {', '.join(tasks)}")
    if (target := draft.manifest["target"]) != main.manifest["target"]:
        raise OptionError(
            f"{draft.name} was built for {target}, and {main.name} for {main.manifest['target']}"
        )
    if not can_go_back(draft, executor):
        raise OptionError(f"{draft.name} cannot draft, as {target} cannot copy recurrent state")


def _check_vocabulary(draft: Package, main: Package, tokenizer: Tokenizer) -> None:
    """Either may have more ids than the other: padding, or tokens added at the end."""
    if draft.view(TOKENIZER) == main.view(TOKENIZER):
        return
    theirs = Tokenizer.from_str(draft.text(TOKENIZER))
    for token_id in range(min(tokenizer.get_vocab_size(), theirs.get_vocab_size())):
        own, other = tokenizer.id_to_token(token_id), theirs.id_to_token(token_id)
        if own != other:
            raise OptionError(
                f"the draft model needs the same tokenizer, and token {token_id} is {other!r} in "
                f"{draft.name} and {own!r} in {main.name}"
            )
