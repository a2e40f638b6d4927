"""Runs transformers' own processors on videos. It needs torchvision, so it runs in .venv-video.

It reads a pickled list of (folder, messages, options) and writes what each gives.
"""

import pickle
import sys
from pathlib import Path

import transformers
from transformers.video_utils import read_video_pyav


def processed(folder, messages, options):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    # Its default decoder is torchcodec, which needs FFmpeg on the system.
    processor.video_processor.fetch_videos = lambda files, sample_indices_fn: list(
        zip(*[read_video_pyav(file, sample_indices_fn) for file in files], strict=True)
    )
    sampled, sample = [], processor.video_processor.sample_frames

    def recording(*arguments, **keywords):
        indices = sample(*arguments, **keywords)
        sampled.append(indices.tolist())
        return indices

    processor.video_processor.sample_frames = recording
    inputs = processor.apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"do_sample_frames": True, **options},
    )
    arrays = {name: value.numpy() for name, value in inputs.items() if hasattr(value, "numpy")}
    return arrays | {"indices": sampled}


if __name__ == "__main__":
    cases, results = map(Path, sys.argv[1:])
    results.write_bytes(pickle.dumps([processed(*x) for x in pickle.loads(cases.read_bytes())]))
