#!/usr/bin/env python3
"""Runs Tessera on the workloads for which others have published a figure, and prints a Markdown table.

Those systems are not run here. Each row is for the card that its figure was published on.
"""

import argparse
import json
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from compare import BENCH, Row, json_lines

FP8 = "--quantize fp8 --kv-dtype fp8"
ROOMY = "--memory-fraction 0.99"


@dataclass(frozen=True)
class Workload:
    name: str
    card: str
    peer: str
    figure: float  # output tokens a second, prefill included; or milliseconds, for the first token
    shape: str
    flags: str
    metric: str = "output_tokens_per_s"

    def ratio(self, ours: float) -> float:
        return self.figure / ours if self.metric.endswith("_ms") else ours / self.figure

    def cells(self, ours: float) -> list[str]:
        digits = 1 if self.metric.endswith("_ms") else 0
        return [self.name, self.card, self.peer, f"{self.figure:,}", f"{ours:,.{digits}f}", f"{self.ratio(ours):.2f}"]


def full_batch(size: int) -> str:
    return f"--batch {size} --max-batch {size} {ROOMY}"


WORKLOADS = [
    Workload("Llama 3.1 8B bf16, batch 1", "H100", "SGLang", 158, "llama-3.1-8b", "--batch 1"),
    Workload(
        "Llama 3.2 1B bf16, batch 1, 32/128",
        "H100",
        "Hazy Research's megakernel",
        1050,
        "llama-3.2-1b",
        "--input-len 32",
    ),
    Workload("GPT-J 6B FP8, batch 64", "H100", "TensorRT-LLM 0.5", 10907, "gpt-j-6b", f"{FP8} --batch 64"),
    Workload(
        "GPT-J 6B FP8, batch 64, first token in ms",
        "H100",
        "TensorRT-LLM 0.5",
        102,
        "gpt-j-6b",
        f"{FP8} --batch 64",
        "first_token_ms",
    ),
    Workload(
        "GPT-J 6B FP8, batch 1, first token in ms",
        "H100",
        "TensorRT-LLM 0.5",
        7.1,
        "gpt-j-6b",
        f"{FP8} --batch 1",
        "first_token_ms",
    ),
    Workload("GPT-J 6B FP8, batch 1,024", "H100", "TensorRT-LLM 0.7", 26150, "gpt-j-6b", f"{FP8} {full_batch(1024)}"),
    Workload(
        "Llama 3.1 8B FP8, in flight",
        "H100",
        "TensorRT-LLM 1.0",
        28312,
        "llama-3.1-8b",
        f"{FP8} {full_batch(2048)} --requests 4096",
    ),
    Workload(
        "Llama 3.1 8B FP8, in flight, 1,000/1,000",
        "H100",
        "TensorRT-LLM 1.0",
        15220,
        "llama-3.1-8b",
        f"{FP8} {full_batch(512)} --input-len 1000 --output-len 1000",
    ),
    Workload(
        "Llama 3.1 8B FP8, in flight, 2,048/128",
        "H100",
        "TensorRT-LLM 1.0",
        3450,
        "llama-3.1-8b",
        f"{FP8} {full_batch(256)} --input-len 2048 --requests 512",
    ),
    Workload(
        "Llama 2 13B FP8, batch 1,024", "H200", "TensorRT-LLM 0.5", 11819, "llama-2-13b", f"{FP8} {full_batch(1024)}"
    ),
    Workload("Llama 2 70B FP8, batch 960", "H200", "TensorRT-LLM 0.7", 3803, "llama-2-70b", f"{FP8} {full_batch(960)}"),
    Workload(
        "Falcon-180B w4a8, batch 256",
        "H200",
        "TensorRT-LLM 0.7",
        800,
        "falcon-180b",
        f"--quantize w4a8 --kv-dtype fp8 {full_batch(256)}",
    ),
]


def card() -> str:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    name = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()[0]
    for each in WORKLOADS:
        if each.card in name:
            return each.card
    raise SystemExit(f"error: the published figures are for an H100 or an H200, but this is {json.dumps(name)}")


def measure(build: Path, workload: Workload) -> float:
    shape = BENCH / "shapes" / workload.shape
    [run] = json_lines(build / "tessera", "bench", shape, "--random-weights", "--json", *workload.flags.split())
    return float(run[workload.metric])


def rows(build: Path, card: str) -> Iterator[Row]:
    return ((each.name, each.figure, measure(build, each)) for each in WORKLOADS if each.card == card)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BENCH.parent / "build", help="holds tessera")
    options = parser.parse_args()
    own = card()
    print("| Workload | Card | Published by | Theirs | Tessera | Ratio | Flags |\n|---|---|---|--:|--:|--:|---|")
    for each in WORKLOADS:
        if each.card == own:
            print(f"| {' | '.join(each.cells(measure(options.build, each)))} | `{each.flags}` |", flush=True)


if __name__ == "__main__":
    main()
