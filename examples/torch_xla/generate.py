"""Continues a prompt with the StableHLO of an unpacked tpu package, from PyTorch/XLA."""

import argparse
import json
import math
from pathlib import Path

import torch
import torch_xla
from tokenizers import Tokenizer


class Decoder:
    """One request. Each block table has an equal run of the cache's blocks, and frees none."""

    CACHE_BLOCKS = 61  # what the plain-attention modules are written for

    def __init__(self, folder: Path) -> None:
        self.manifest = json.loads((folder / "manifest.json").read_text())
        index = json.loads((folder / "stablehlo/index.json").read_text())
        if index["shards"] != 1:
            raise SystemExit("This example takes a package built with --tensor-parallel-size 1.")
        if any(stored["dtype"] == "uint4" for stored in index["weights"]):
            raise SystemExit("torch_xla has no 4-bit tensors. Build with other --weights.")
        self.program = index["programs"]["decoder"]
        self.bucket = self.program["buckets"][0]
        self.module = (folder / self.bucket["plain"]).read_bytes()
        self.block_size, self.length = index["block_size"], 0
        self.inputs = self.manifest["programs"]["decoder"]["inputs"]
        names = [spec["name"] for spec in self.inputs if spec["name"].startswith("block_table")]
        self.blocks_each = self.CACHE_BLOCKS // len(names)
        run = torch.arange(self.program["table_width"])[None] % self.blocks_each
        self.tables = {name: run + n * self.blocks_each for n, name in enumerate(names)}

        path = folder / "stablehlo/weights.bin"
        file = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
        self.weights = []
        for stored in (index["weights"][number] for number in self.program["weights"]):
            dtype = getattr(torch, stored["dtype"])
            data = file[stored["offset"] :][: math.prod(stored["shape"]) * dtype.itemsize]
            self.weights.append(data.view(dtype).reshape(stored["shape"]).to("xla"))
        self.cache = []
        for layer in self.program["cache"]:
            block = (self.block_size, layer["slots"], layer["width"])
            if layer.get("by_head"):
                block = (layer["slots"] // 2, self.block_size, 2, layer["width"])
            dtype = torch.uint16 if layer["dtype"] == "bfloat16" else torch.float32
            self.cache.append(torch.zeros((self.CACHE_BLOCKS, *block), dtype=dtype).to("xla"))

    @property
    def capacity(self) -> int:
        model = self.manifest["model"]
        limit = model["long_context_after"] or model["max_model_len"]
        return min(limit, self.blocks_each * self.block_size)

    def extend(self, ids: list[int]) -> torch.Tensor:
        """Adds tokens to the request, and returns the logits after the last."""
        for chunk in torch.tensor(ids).split(self.bucket["sizes"]["tokens"]):
            logits = self._step(chunk)
        return logits

    def _step(self, ids: torch.Tensor) -> torch.Tensor:
        start, self.length = self.length, self.length + len(ids)
        given = {
            "token_ids": ids[:, None],
            "positions": torch.arange(start, self.length)[:, None],
            "output_rows": torch.tensor([[len(ids) - 1]]),
            "query_starts": torch.tensor([[0], [len(ids)]]),
            "context_lengths": torch.tensor([[self.length]]),
            **self.tables,
        }
        inputs = []
        for spec in self.inputs:
            if spec["dtype"] == "cache":
                continue
            rows, width = self.bucket["sizes"][spec["rows"]], spec["width"]
            padded = torch.zeros(rows, width or self.program["table_width"])
            padded = padded.to(getattr(torch, spec["dtype"]))
            if spec["name"] in given:  # the rest are for images
                padded[: len(given[spec["name"]])] = given[spec["name"]]
            if spec["name"] == "positions" and self.manifest["model"]["long_context_after"]:
                padded[:, 1] = 0  # that axis is for the long context
            inputs.append(padded.to("xla"))

        results = torch_xla._XLAC._run_stablehlo(self.module, self.weights + inputs + self.cache)
        self.cache = results[-len(self.cache) :]
        return results[0][0].cpu()  # the first piece of the logits is their first row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what `aotpack unpack` wrote")
    parser.add_argument("prompt")
    parser.add_argument("--max-tokens", type=int, default=20)
    arguments = parser.parse_args()

    decoder = Decoder(arguments.folder)
    tokenizer = Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
    new = tokenizer.encode(arguments.prompt).ids
    if not 0 < len(new) <= decoder.capacity - arguments.max_tokens:
        parser.error(f"give a prompt that, with its answer, has at most {decoder.capacity} tokens")
    token_ids, logprobs = [], []
    for _ in range(arguments.max_tokens):
        logprob, token = decoder.extend(new).log_softmax(dim=0).max(dim=0)
        new = [int(token)]
        token_ids += new
        logprobs.append(float(logprob))
    text = tokenizer.decode(token_ids)
    print(json.dumps({"text": text, "token_ids": token_ids, "logprobs": logprobs}))


if __name__ == "__main__":
    main()
