"""Tiny embedders and rerankers that read their inputs through a chat template, in the forms of
Qwen3-VL-Embedding, Qwen3-VL-Reranker and Qwen3-Reranker."""

import contextlib
import json
from unittest import mock

import transformers
from tokenizers import processors

from support import tokenizers
from support.checkpoints import write_text_model
from support.pooling_checkpoints import edit_json, write_modules
from support.vision_checkpoints import write_vision_model

INSTRUCTION = "Represent the input."
YES, NO = 301, 77
_PAIR = (
    "{% macro written(role) %}{% for turn in messages if turn.role == role %}CONTENT{% endfor %}"
    "{% endmacro %}<|im_start|>system\nSay yes or no.<|im_end|>\n<|im_start|>user\n"
    "Task: {{ written('system') or 'Search.' }}\nQ:{{ written('query') }}\n"
    "D:{{ written('document') }}<|im_end|>\n"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PARTS = (
    "{% for part in turn.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}"
)


def write_retrieval_model(name, folder):
    if name == "text_reranker":
        write_text_model("qwen3", folder)
        (folder / "chat_template.jinja").write_text(_PAIR.replace("CONTENT", "{{ turn.content }}"))
        _write_reranker(folder, "text-generation", "flat", {"add_generation_prompt": True})
        return folder
    write_vision_model("qwen3_vl", folder)
    (folder / "chat_template.json").unlink()
    tokenizer = tokenizers.ending_byte_level() if name == "vl_embedder" else tokenizers.byte_level()
    tokenizer.save_pretrained(folder)
    if name == "vl_embedder":
        write_modules(folder, "lasttoken")
        _write_transformer(
            folder, "feature-extraction", "structured", {"add_generation_prompt": True}
        )
        prompts = {"default": INSTRUCTION, "query": "Find a picture."}
        edit_json(
            folder / "config_sentence_transformers.json",
            model_type="SentenceTransformer",
            prompts=prompts,
            default_prompt_name="default",
        )
    else:
        (folder / "additional_chat_templates").mkdir()
        template = _PAIR.replace("CONTENT", _PARTS)
        (folder / "additional_chat_templates/reranker.jinja").write_text(template)
        variables = {"chat_template": "reranker", "add_generation_prompt": True}
        _write_reranker(folder, "any-to-any", "structured", variables)
    return folder


def with_start_token(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    marks = [(x, tokenizer.convert_tokens_to_ids(x)) for x in ("<|im_end|>", "<|endoftext|>")]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_end|> $A <|endoftext|>", special_tokens=marks
    )
    tokenizer.save_pretrained(folder)
    return folder


def sentence_model(folder):
    """sentence-transformers' own. Its processor has no half for video, which needs torchvision."""
    import sentence_transformers

    kind = json.loads((folder / "config_sentence_transformers.json").read_text())["model_type"]
    patched = contextlib.nullcontext()
    if (folder / "preprocessor_config.json").exists():
        base, tokenizer = (
            transformers.Qwen3VLProcessor,
            transformers.AutoTokenizer.from_pretrained(folder),
        )
        lenient = type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
        processor = lenient(
            image_processor=transformers.Qwen2VLImageProcessorPil.from_pretrained(folder),
            tokenizer=tokenizer,
            video_processor=None,
            chat_template=tokenizer.chat_template,
        )
        patched = mock.patch.object(
            transformers.AutoProcessor, "from_pretrained", return_value=processor
        )
    with patched:
        options = {"dtype": "float32", "attn_implementation": "eager"}
        return getattr(sentence_transformers, kind)(str(folder), device="cpu", model_kwargs=options)


def _write_transformer(folder, task, form, variables):
    embeds = task == "feature-extraction"
    method = {
        "method": "forward",
        "method_output_name": "last_hidden_state" if embeds else "logits",
    }
    kinds = ("text", "image", "video") if form == "structured" else ("text",)
    edit_json(
        folder / "sentence_bert_config.json",
        transformer_task=task,
        modality_config=dict.fromkeys(kinds, method) | {"message": method | {"format": form}},
        module_output_name="token_embeddings" if embeds else "causal_logits",
        unpad_inputs=False,
        processing_kwargs={"chat_template": variables},
    )


def _write_reranker(folder, task, form, variables):
    _write_transformer(folder, task, form, variables)
    modules = [
        ("", "base.modules.transformer.Transformer"),
        ("1_LogitScore", "cross_encoder.modules.logit_score.LogitScore"),
    ]
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.{kind}"}
        for index, (path, kind) in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(entries))
    (folder / "1_LogitScore").mkdir()
    edit_json(folder / "1_LogitScore/config.json", true_token_id=YES, false_token_id=NO)
    edit_json(
        folder / "config_sentence_transformers.json",
        model_type="CrossEncoder",
        activation_fn="torch.nn.modules.linear.Identity",
        prompts={"query": "Find a picture."},
        default_prompt_name="query",
    )
