"""Tiny models of sizes that the cuda target's own decode kernels take, as real ones have."""

from functools import partial

from support.checkpoints import write_text_model
from support.vision_checkpoints import write_vision_model


def _text(name, width, inner, heads, kv_heads, **changes):
    sizes = {"hidden_size": width, "intermediate_size": inner}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return partial(write_text_model, name, **sizes, **changes)


_PARTIAL_LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1 + pair / 24 for pair in range(24)],
    "long_factor": [1.0 + pair for pair in range(24)],
}
DECODE_MODELS = {
    # Norms in its heads.
    "qwen3_aligned": _text("qwen3", 128, 192, 4, 2, head_dim=128),
    # Biases, a window, two cache groups, and seven heads to a key.
    "qwen2_aligned": _text("qwen2", 448, 128, 7, 1),
    # Heads of 96, of which half is rotated.
    "phi3_aligned": _text("phi3", 192, 64, 2, 2, rope_parameters=_PARTIAL_LONG_ROPE),
    # The widest heads, and rows so long that they take two rounds, the second of them short.
    "llama_aligned": _text("llama", 64, 101 * 64, 8, 1, head_dim=256),
    "qwen3_vl_aligned": partial(
        write_vision_model,
        "qwen3_vl",
        text_changes={"hidden_size": 128, "intermediate_size": 128},
        tower_changes={"out_hidden_size": 128},
    ),
}


def write_decode_model(name, folder):
    return DECODE_MODELS[name](folder)
