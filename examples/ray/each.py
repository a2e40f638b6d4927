"""Asks one question of every picture and PDF in a folder, on Ray Data. Each actor has a package.

pip install ".[media]" "ray[data]==2.61.0"
python each.py vision.pkg "What is the total?" receipts answers.jsonl --actors 2

With `--address auto` it joins a cluster, whose machines must all see the package and the folder
at the same paths.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

# Ray reads these as it is imported. Despite its name, the second keeps a local Ray on loopback.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
if not any(word.startswith("--address") for word in sys.argv):
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray

from aotpack.runtime import AsyncLLM, RequestError, SamplingParams, StructuredOutputsParams

FILES_AT_ONCE = 16  # in each actor, whose engine batches them
MAX_PIXELS = 1_000_000


class Reader:
    def __init__(self, package: Path, threads: int, prompt: str, params: SamplingParams) -> None:
        self.llm = AsyncLLM(package, threads=threads, max_pixels=MAX_PIXELS)
        self.prompt, self.params = prompt, params

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        async def ask_all() -> list[dict[str, Any]]:
            return await asyncio.gather(*(self.ask(str(file)) for file in batch["item"]))

        return {"line": [json.dumps(result) for result in asyncio.run(ask_all())]}

    async def ask(self, file: str) -> dict[str, Any]:
        content = [{"type": "image", "image": Path(file)}, {"type": "text", "text": self.prompt}]
        try:
            (answer,) = await self.llm.chat([{"role": "user", "content": content}], self.params)
        except RequestError as error:  # one bad file does not stop the rest
            return {"file": file, "text": None, "finish_reason": None, "error": str(error)}
        reason = answer.finish_reason
        return {"file": file, "text": answer.text, "finish_reason": reason, "error": None}


def start_local_ray(cores: int, home: str) -> None:
    """Even with usage statistics off, Ray asks the clouds' metadata addresses where it is, unless
    its home folder has a cluster's config. It would ask about any TPU there too."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = home
    ray.init("local", num_cpus=cores, resources={"TPU": 0}, include_dashboard=False)


def answer_all(args: argparse.Namespace) -> None:
    schema = args.json_schema and json.loads(args.json_schema.read_bytes())
    shape = StructuredOutputsParams(json=schema) if args.json_schema else None
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens, structured_outputs=shape)
    found = sorted(args.folder.resolve().rglob("*"))
    files = [str(path) for path in found if not path.is_dir()]
    # A block is what Ray gives an actor at a time, and what it does again if that actor dies.
    blocks = max(args.actors, len(files) // FILES_AT_ONCE)
    lines = ray.data.from_items(files, override_num_blocks=blocks).map_batches(
        Reader,
        fn_constructor_args=(args.package.resolve(), args.threads, args.prompt, params),
        compute=ray.data.ActorPoolStrategy(size=args.actors),
        num_cpus=args.threads,
        batch_size=None,
    )
    with args.output.open("x") as output:
        for row in lines.iter_rows():
            print(row["line"], file=output, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Asks one question of every file, on Ray Data.")
    parser.add_argument("package", type=Path, help="a model that takes images")
    parser.add_argument("prompt")
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path, help="a new file, for a line of JSON about each")
    parser.add_argument("--json-schema", type=Path)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="cores for each actor")
    parser.add_argument("--address", help="of a cluster; by default Ray starts on this machine")
    args = parser.parse_args()
    if args.output.exists() or not args.folder.is_dir():
        parser.error("the folder must exist, and the output must not")
    with tempfile.TemporaryDirectory() as home:
        if args.address:
            ray.init(args.address)
        else:
            start_local_ray(args.actors * args.threads, home)
        answer_all(args)
        ray.shutdown()


if __name__ == "__main__":
    main()
