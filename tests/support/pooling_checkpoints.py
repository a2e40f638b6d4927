"""Tiny embedders and classifiers, saved as the published ones are."""

import json

import torch
import transformers
from safetensors.torch import save_file

from support import tokenizers
from support.checkpoints import SIZES, randomized

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

_BERT = {"pad_token_id": 0, "max_position_embeddings": 160}
_ROBERTA = {"pad_token_id": 1, "max_position_embeddings": 162, "type_vocab_size": 1}
_MOODS = {"id2label": {0: "sad", 1: "calm", 2: "glad"}}
_CLASSIFIER = "AutoModelForSequenceClassification"

# Name: the model type, its class, what it sets beside SIZES, and its tokenizer.
POOLING_MODELS = {
    "bert_embedder": ("bert", "AutoModel", _BERT, tokenizers.word_piece),
    "bert_reranker": ("bert", _CLASSIFIER, _BERT | {"num_labels": 1}, tokenizers.word_piece),
    "roberta_classifier": ("roberta", _CLASSIFIER, _ROBERTA | _MOODS, tokenizers.marked_byte_level),
    "xlm_roberta_embedder": ("xlm-roberta", "AutoModel", _ROBERTA, tokenizers.marked_byte_level),
    "qwen3_embedder": ("qwen3", "AutoModel", {"head_dim": 32}, tokenizers.ending_byte_level),
    "llama_classifier": ("llama", _CLASSIFIER, _MOODS, tokenizers.byte_fallback),
}
_MODERNBERT = {"local_attention": 12, "global_attn_every_n_layers": 2} | {
    f"{name}_token_id": 0 for name in ("pad", "cls", "sep")
}
# Apart, since only some targets take them.
BIASED_ENCODERS = {
    "mpnet_embedder": ("mpnet", "AutoModel", _ROBERTA, tokenizers.marked_byte_level),
    "modernbert_embedder": ("modernbert", "AutoModel", _MODERNBERT, tokenizers.word_piece),
    "modernbert_classifier": (
        "modernbert",
        _CLASSIFIER,
        _MODERNBERT | _MOODS | {"classifier_pooling": "mean"},
        tokenizers.word_piece,
    ),
}
# Each has a default prompt. The embedders leave it out of the pooling, and have a truncate_dim.
PROMPTED_MODELS = {
    "prompted_encoder": POOLING_MODELS["bert_embedder"],
    "prompted_decoder": ("qwen3", "AutoModel", {"head_dim": 32}, tokenizers.byte_level),
    "prompted_reranker": POOLING_MODELS["bert_reranker"],
}
PROMPTS = {
    "query": "Find the Passage that answers this question: ",
    "document": "Text: ",
    "marked": "[SEP]<|im_start|>Q<|im_end|>",  # special tokens of either tokenizer
}


def write_pooling_model(name, folder, **changes):
    known = POOLING_MODELS | BIASED_ENCODERS | PROMPTED_MODELS
    model_type, model_class, settings, tokenizer = known[name]
    config = transformers.AutoConfig.for_model(model_type, **(SIZES | settings | changes))
    randomized(getattr(transformers, model_class).from_config(config)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if name == "bert_embedder":
        write_modules(folder, "mean_tokens", max_seq_length=128, do_lower_case=True)
    elif name == "xlm_roberta_embedder":
        write_modules(folder, "cls_token", dense=(72, 45, 27), max_seq_length=160)
    elif name == "qwen3_embedder":
        write_modules(folder, "lasttoken")
        # As published, it names a class whose head and `model.` prefix it does not have.
        edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    elif name == "prompted_encoder":
        dense = (config.hidden_size, 24)
        write_modules(folder, "mean_tokens", dense, max_seq_length=128, do_lower_case=True)
        write_prompts(folder, "marked", truncate_dim=16)
    elif name == "prompted_decoder":
        write_modules(folder, "weightedmean_tokens")
        write_prompts(folder, "query", truncate_dim=16)
    elif name == "prompted_reranker":
        from sentence_transformers import CrossEncoder

        model = CrossEncoder(
            str(folder), device="cpu", prompts=PROMPTS, default_prompt_name="query"
        )
        model.save(str(folder), create_model_card=False)
    return folder


def write_prompts(folder, default, include_prompt=False, **settings):
    edit_json(folder / "1_Pooling/config.json", include_prompt=include_prompt)
    settings |= {"prompts": PROMPTS, "default_prompt_name": default}
    edit_json(folder / "config_sentence_transformers.json", **settings)


def write_modules(folder, mode, dense=(), normalize=True, **settings):
    """In sentence-transformers' old form. `dense` has the widths before, between and after."""
    modules = [("Pooling", {"word_embedding_dimension": 72, f"pooling_mode_{mode}": True})]
    for inputs, outputs, activation in zip(dense, dense[1:], ("Tanh", "Identity"), strict=False):
        sizes = {"in_features": inputs, "out_features": outputs, "bias": activation == "Tanh"}
        modules.append(("Dense", sizes | {"activation_function": f"torch.nn.{activation}"}))
    listed = [("Transformer", "")]
    random = torch.Generator().manual_seed(0)
    for kind, config in modules:
        listed.append((kind, path := f"{len(listed)}_{kind}"))
        (folder / path).mkdir(exist_ok=True)
        (folder / path / "config.json").write_text(json.dumps(config))
        if kind == "Dense":
            weight = torch.randn(config["out_features"], config["in_features"], generator=random)
            tensors = {"linear.weight": weight / 8, "linear.bias": weight[:, 0].clone()}
            if not config["bias"]:
                del tensors["linear.bias"]
            save_file(tensors, folder / path / "model.safetensors")
    if normalize:
        listed.append(("Normalize", f"{len(listed)}_Normalize"))
    entries = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(listed)
    ]
    (folder / "modules.json").write_text(json.dumps(entries))
    if settings:
        (folder / "sentence_bert_config.json").write_text(json.dumps(settings))


def edit_json(file, **changes):
    content = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(content | changes))
