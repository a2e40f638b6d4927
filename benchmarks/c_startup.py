"""The C library's size, and its example's time to the first token and peak memory."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from workers import HERE, model_cache

PROMPT = "Once upon a time, in a small village by the sea, there lived"
TOKENS = 64
MOST_PROMPT_TOKENS = 16
MB = 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    folder = prepare(args.model, args.weights)
    cold, _ = run(folder, cold=True)
    seconds, peaks = zip(*(run(folder) for _ in range(args.rounds)), strict=True)

    settings = json.loads((folder / "manifest.json").read_text())["target_settings"]
    blocks = -(-(MOST_PROMPT_TOKENS + TOKENS) // settings["block_size"])
    cache = blocks * settings["block_bytes"]  # only what this run fills
    weights = (folder / "cpu" / "weights.bin").stat().st_size
    print(f"| {args.model}, {args.weights} | |\n| --- | ---: |")
    spread = f"{min(seconds) * 1e3:.0f} to {max(seconds) * 1e3:.0f}"
    print(f"| the library | {(folder / 'libaotpack.so').stat().st_size / 1e3:.0f} kB |")
    print(f"| first token | {median(seconds) * 1e3:.0f} ms ({spread}) |")
    print(f"| first token, with the files not in memory | {cold * 1e3:.0f} ms |")
    print(f"| peak memory | {max(peaks) / MB:.1f} MB |")
    print(f"| of it, weights and cache | {weights / MB:.1f} and {cache / MB:.1f} MB |")
    print(f"| the rest | {(max(peaks) - weights - cache) / MB:.1f} MB |")


def prepare(model: str, weights: str) -> Path:
    """Other processes do it, since a child's peak memory starts from its parent's."""
    folder = model_cache(model) / f"unpacked-{weights}"
    package, aotpack = folder.with_suffix(".pkg"), Path(sys.executable).with_name("aotpack")
    shutil.rmtree(folder, ignore_errors=True)
    linking = (f"-L{folder}", "-laotpack", f"-Wl,-rpath,{folder}", "-o", folder / "generate")
    for command in (
        (aotpack, "build", model, "--weights", weights, "--no-verify", "-o", package),
        (aotpack, "unpack", package, folder),
        ("cc", "-O2", HERE.parent / "examples" / "c" / "generate.c", f"-I{folder}", *linking),
    ):
        subprocess.run(command, check=True, stdout=sys.stderr)
    package.unlink()
    return folder


def run(folder: Path, cold: bool = False) -> tuple[float, int]:
    """Seconds to the first byte of the answer, and the peak resident bytes."""
    for file in filter(Path.is_file, folder.rglob("*") if cold else []):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    command = [folder / "generate", folder, PROMPT, str(TOKENS)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("the example failed")
    return seconds, usage.ru_maxrss * 1024


if __name__ == "__main__":
    main()
