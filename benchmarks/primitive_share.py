"""Prints how much of a decode step on cpu is spent in the generic primitives.

Each model has its published widths, a few layers and random weights, and is built in int8. The
script needs the build extra, tests/ on the path, and 10 GB of room in TMPDIR.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from aotpack.builder import build
from aotpack.builder.source.skeleton import make_skeleton
from aotpack.runtime import LLM, SamplingParams
from support.census.checkpoints import write_tokenizer

PRIMITIVES = {
    *("pointwise", "to_float", "reduce_runs", "take_columns"),
    *("join_columns", "top_k", "gather_runs"),
}
# What each model sets beside its config's defaults.
MODELS: dict[str, dict[str, Any]] = {
    "gpt_oss": {"num_hidden_layers": 2, "num_local_experts": 32},  # gpt-oss-20b
    "gemma4_text": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 3,
    },
    # For trying the script.
    "llama": {"num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 1024},
}
STEPS = 64


def write_checkpoint(kind: str, folder: Path) -> None:
    """A file for each tensor, so that only one is ever in memory."""
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    skeleton = make_skeleton(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)
    tied = skeleton.get_expanded_tied_weights_keys(all_submodels=True)
    parameters, files = dict(skeleton.named_parameters()), {}
    torch.manual_seed(0)
    for name, tensor in skeleton.state_dict().items():
        if name in tied:
            continue
        if name in parameters:
            is_norm = tensor.ndim == 1 and name.endswith("weight")
            tensor = torch.empty(tensor.shape, dtype=torch.bfloat16).normal_(int(is_norm), 0.02)
        files[name] = f"{len(files)}.safetensors"
        save_file({name: tensor}, folder / files[name], {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)
    write_tokenizer(folder)


def profile_decode(package: Path, threads: int | None) -> Counter[str]:
    """Nanoseconds by op. With a prompt of one token, every step is a decode step."""
    params = SamplingParams(max_tokens=STEPS, ignore_eos=True, seed=0)
    with LLM(package, threads=threads, max_model_len=2 * STEPS, max_num_seqs=1) as llm:
        llm.generate([[5]], params)  # brings the weights into memory
        with llm._frontend.engine.executor.profiling() as nanoseconds:
            llm.generate([[5]], params)
    return nanoseconds


def report(kind: str, nanoseconds: Counter[str]) -> None:
    total = nanoseconds.total()
    share = sum(nanoseconds[label] for label in PRIMITIVES) / total
    print(f"{kind}: {total / STEPS / 1e6:.2f} ms a step, {share:.2%} of it in primitives")
    for label, spent in (+nanoseconds).most_common():
        print(f"  {label:32} {spent / STEPS / 1e3:10.1f} µs {spent / total:7.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help=", ".join(MODELS))
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if unknown := [kind for kind in options.kinds if kind not in MODELS]:
        parser.error(f"{unknown[0]} is not among: {', '.join(MODELS)}")
    for kind in options.kinds or ("gpt_oss", "gemma4_text"):
        with tempfile.TemporaryDirectory(prefix="aotpack-") as folder:
            write_checkpoint(kind, Path(folder))
            # Verifying would hold the model in float32, and the census checks these types.
            package = build(folder, output=Path(folder, "model.pkg"), verify=False)
            report(kind, profile_decode(package, options.threads))


if __name__ == "__main__":
    main()
