#!/usr/bin/env python3
"""Times `tessera batch` from its start to a first token, beside a plain read and copy of the same files to the GPU.

It writes a random checkpoint of a Llama shape into a temporary folder, so the files are in the page cache.
Flags that this script does not know go to `tessera batch`.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import transformers
from compare import BENCH


def write_checkpoint(shape: Path, folder: Path) -> None:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(shape), dtype=torch.bfloat16
        )
    model.save_pretrained(folder, max_shard_size="5GB")
    shutil.copy(shape / "config.json", folder)


def copy_seconds(folder: Path) -> float:
    """Reads into one pinned buffer while the other is being copied."""
    buffers = [(torch.empty(64 << 20, dtype=torch.uint8, pin_memory=True), torch.cuda.Event()) for _ in range(2)]
    on_device = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    started_at = time.perf_counter()
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffers[0][0].numpy().data):
                on_device[:count].copy_(buffers[0][0][:count], non_blocking=True)
                buffers[0][1].record()
                buffers.reverse()
                buffers[0][1].synchronize()
    torch.cuda.synchronize()
    return time.perf_counter() - started_at


def first_token_seconds(command: list[str]) -> float:
    pipe = subprocess.PIPE
    started_at = time.perf_counter()
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
    assert process.stdin and process.stdout
    print(json.dumps({"prompt": [1, 2, 3], "max_tokens": 1}), file=process.stdin, flush=True)
    response = process.stdout.readline()
    seconds = time.perf_counter() - started_at
    notes = process.communicate()[1]
    if "choices" not in json.loads(response or "{}"):
        raise SystemExit(response + notes)
    return seconds


def start_seconds(build: Path, shape: Path, flags: list[str]) -> tuple[float, float]:
    """Of the read and copy, and until Tessera's first token: medians of three."""
    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(shape, Path(name))
        torch.cuda.empty_cache()
        command = [str(build / "tessera"), "batch", name, "-", "--device=cuda", *flags]
        copies, starts = zip(*((copy_seconds(Path(name)), first_token_seconds(command)) for _ in range(3)), strict=True)
    return statistics.median(copies), statistics.median(starts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shape", type=Path, default=BENCH / "shapes/llama-3.1-8b")
    parser.add_argument("--build", type=Path, default=BENCH.parent / "build", help="holds tessera")
    options, flags = parser.parse_known_args()
    copy, first_token = start_seconds(options.build, options.shape, flags)
    print(json.dumps({"read_and_copy_s": round(copy, 2), "first_token_s": round(first_token, 2)}))


if __name__ == "__main__":
    main()
