"""The encoder: whole texts in, the hidden rows of some of their tokens out."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from aotpack.builder import ops
from aotpack.builder.capture.decoder import max_model_len
from aotpack.builder.capture.export import capture, refusal
from aotpack.builder.capture.probing import attempt
from aotpack.builder.graph import Graph, Rows, Value
from aotpack.builder.source.checkpoint import Checkpoint


def capture_encoder(checkpoint: Checkpoint) -> Graph:
    model, tokens = checkpoint.skeleton.base_model, Rows("tokens")
    first, count = position_range(model)
    inputs = {
        "token_ids": Value(tokens, 1, "int32"),
        "positions": Value(tokens, 1, "int32", count),
        "token_types": Value(tokens, 1, "int32"),
        "cu_seqlens": Value(Rows("bounds"), 1, "int32"),
        "output_rows": Value(Rows("outputs"), 1, "int32"),
    }
    if not _tells_pairs_apart(checkpoint):
        del inputs["token_types"]
    return capture("encoder", checkpoint, partial(_encode, first), inputs)


def position_range(model: Any) -> tuple[int, int]:
    """The row of the table that a text's first token takes, and how many follow from there.

    Asked of the model, since RoBERTa counts on from its padding token.
    """
    kind = getattr(model.config, "position_embedding_type", "absolute")
    table = _table_of_positions(model)
    if table is None:
        return 0, max_model_len(model.config)
    ids: list[int] = []
    if kind == "absolute" and isinstance(table, nn.Embedding):
        with table.register_forward_pre_hook(lambda _, x: ids.extend(x[0].flatten().tolist())):
            not_padding = int(model.config.pad_token_id == 0)
            attempt(lambda: model.embeddings(input_ids=torch.full((1, 2), not_padding)))
        if ids and ids == [ids[0], ids[0] + 1]:
            return ids[0], table.num_embeddings - ids[0]
    named = "" if kind == "absolute" else f" (position_embedding_type is {kind!r})"
    raise refusal(model, f"it is an encoder with no plain table of positions{named}")


def _table_of_positions(model: Any) -> Any:
    return getattr(getattr(model, "embeddings", None), "position_embeddings", None)


def _tells_pairs_apart(checkpoint: Checkpoint) -> bool:
    """transformers leaves every type 0, unless the tokenizer is one that passes them on."""
    assert checkpoint.pooling
    return (
        checkpoint.pooling.task == "classify"
        and getattr(checkpoint.config, "type_vocab_size", 0) > 1
        and "token_type_ids" in checkpoint.tokenizer.model_input_names
    )


def _encode(first_position: int, model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    model, ids = model.base_model, inputs["token_ids"][None, :, 0]
    arguments = {"input_ids": ids}
    with ExitStack() as patches:
        if table := _table_of_positions(model):  # any other model counts its tokens itself
            arguments["position_ids"] = inputs["positions"][None, :, 0]
            shifted = partial(functional.embedding, weight=table.weight[first_position:])
            patches.enter_context(mock.patch.object(table, "forward", shifted))
        if "token_types" in inputs:
            arguments["token_type_ids"] = inputs["token_types"][None, :, 0]
        elif types := getattr(getattr(model, "embeddings", None), "token_type_embeddings", None):
            arguments["token_type_ids"] = ids  # or the model would compute some
            patches.enter_context(mock.patch.object(types, "forward", lambda _: types.weight[0]))
        hidden = model(**arguments).last_hidden_state
    return [ops.select_rows(hidden[0], inputs["output_rows"])]
