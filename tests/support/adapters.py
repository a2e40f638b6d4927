"""LoRA adapters that peft writes, with random weights."""

import warnings

import peft
import torch
import transformers

NEW_TOKENS = ["<|tuned|>", "<|extra|>"]
PROJECTIONS = ["q_proj", "v_proj", "down_proj"]


def load_base(base, model_class=None, **options):
    config = transformers.AutoConfig.from_pretrained(base)
    model_class = model_class or getattr(transformers, config.architectures[0])
    return model_class.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager", **options
    )


def write_adapter(base, folder, model=None, vocab_size=None, **settings):
    """Returns the unmerged model that it was saved from."""
    torch.manual_seed(0)
    model = model or load_base(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(NEW_TOKENS, special_tokens=True)
        tokenizer.save_pretrained(folder)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS} | settings)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, config)
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return adapted.eval()
