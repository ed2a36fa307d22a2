#!/usr/bin/env python3
"""Prints the output tokens per second of `LLM.generate` beside those of `tessera bench`, on the same loads.

Python's time runs from the call until it has returned every output. The two run in turn, each in a fresh process.
"""

import argparse
import json
import random
import statistics
import sys
import time
from pathlib import Path

from compare import BENCH, json_lines, read_shape


def python_rate(arguments: argparse.Namespace, batch: int, input_len: int, output_len: int) -> float:
    sys.path.insert(0, str(arguments.build / "python"))
    from tessera import LLM

    llm = LLM(arguments.model, random_weights=True, dtype="bf16", device=arguments.device, max_batch=batch)
    ids = range(read_shape(arguments.model)["vocab_size"])
    generator = random.Random(0)
    # As in `tessera bench`, a short run first captures the graphs.
    for max_tokens in (min(output_len, 10 + batch * input_len // 4096), output_len):
        prompts = [generator.choices(ids, k=input_len) for _ in range(batch)]
        start = time.perf_counter()
        results = llm.generate(prompts, temperature=0, max_tokens=max_tokens, ignore_eos=True, use_tqdm=True)
        seconds = time.perf_counter() - start
    return sum(len(result.outputs[0].token_ids) for result in results) / seconds


def load_of(text: str) -> tuple[int, int, int]:
    batch, input_len, output_len = map(int, text.split(","))
    return batch, input_len, output_len


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BENCH.parent / "build", help="made by `make build-tests`")
    parser.add_argument("--model", type=Path, default=BENCH / "shapes/llama-3.1-8b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--load", type=load_of, action="append", metavar="BATCH,INPUT,OUTPUT", help="may be repeated")
    parser.add_argument("--rounds", type=int, default=3, help="the table has their medians")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps({"output_tokens_per_s": python_rate(arguments, *arguments.load[0])}))
        return

    common = ["--model", arguments.model, "--build", arguments.build, "--device", arguments.device]
    print("| Batch, input, output | `tessera bench` | Python | Ratio |\n|---|--:|--:|--:|")
    for batch, input_len, output_len in arguments.load or [(1, 128, 128), (256, 128, 128), (64, 2048, 128)]:
        program = [arguments.build / "tessera", "bench", arguments.model, "--random-weights", "--dtype=bf16", "--json"]
        program += [
            "--device",
            arguments.device,
            "--batch",
            batch,
            "--input-len",
            input_len,
            "--output-len",
            output_len,
        ]
        python = [sys.executable, __file__, "--child", *common, f"--load={batch},{input_len},{output_len}"]
        rounds = [[json_lines(*command)[0] for command in (program, python)] for _ in range(arguments.rounds)]
        theirs, ours = (statistics.median(run[side]["output_tokens_per_s"] for run in rounds) for side in (0, 1))
        print(f"| {batch}, {input_len}, {output_len} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.3f} |", flush=True)


if __name__ == "__main__":
    main()
