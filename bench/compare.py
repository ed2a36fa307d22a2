#!/usr/bin/env python3
"""Runs Tessera and its baselines side by side, and prints Markdown tables of times and ratios.

A ratio is the baseline's time over Tessera's: above 1, Tessera is faster. docs/performance.md gives the method.
"""

import argparse
import functools
import itertools
import json
import statistics
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parent
LLAMA_8B_LINEARS = {"qkv": (6144, 4096), "out": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
LLAMA_8B_HEADS = (32, 8, 128)
STEP_SHAPES = [BENCH / "shapes/llama-3.1-8b", BENCH / "shapes/llama-3.2-1b"]
STEP_MODES = {"bf16": [], "fp8": ["--quantize=fp8"]}
DECODE_LOADS = [(1, 128), (8, 128), (64, 128), (256, 128), (64, 2048)]  # batch, prompt length
PREFILL_LOADS = [(1, 128), (1, 2048), (64, 128)]
DECODES = [(64, 1, 2048), (1, 1, 32768)]
# The type in which cuBLAS runs beside each of our modes.
GEMM_PEERS = {
    "bf16": "bf16",
    "fp8": "fp8",
    "fp8-blocks": "fp8",
    "int8": "fp8",
    "w8a16": "bf16",
    "w4a16": "bf16",
    "w4a8": "bf16",
}

Row = tuple[str, float, float]  # name, the baseline's time, Tessera's


def output_of(*command: object) -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(f"error: {command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def json_lines(*command: object) -> list[dict[str, Any]]:
    return [json.loads(line) for line in output_of(*command).splitlines() if line.startswith("{")]


def print_table(title: str, baseline: str, rows: Iterable[Row]) -> None:
    print(f"\n| {title} | {baseline} | Tessera | Ratio |\n|---|--:|--:|--:|")
    ratios = []
    for name, theirs, ours in rows:
        ratios.append(theirs / ours)
        print(f"| {name} | {theirs:.4g} | {ours:.4g} | {ratios[-1]:.2f} |", flush=True)
    print(f"| Geometric mean | | | {statistics.geometric_mean(ratios):.2f} |", flush=True)


def tessera_bench(build: Path, shape: Path, batches: str, lengths: tuple[int, int], *flags: object) -> list[Any]:
    sizes = ("--batch", batches, "--input-len", lengths[0], "--output-len", lengths[1])
    runs = json_lines(build / "tessera", "bench", shape, "--random-weights", "--dtype=bf16", "--json", *sizes, *flags)
    if any(run["preemptions"] or (lengths[1] > 1 and run["decode_step_ms"] is None) for run in runs):
        raise SystemExit(f"error: the KV cache cannot hold a batch of {batches} at once, so the times do not compare")
    return runs


def read_shape(shape: Path) -> dict[str, Any]:
    config = json.loads((shape / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    if config["model_type"] != "llama" or config.get("head_dim", head_size) != head_size:
        raise SystemExit(f"error: the baselines build only Llama shapes whose heads fill hidden_size, unlike {shape}")
    return config


def torch_dtype(mode: str) -> Any:
    import torch

    return {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}[mode]


def step_rows(build: Path, shape: Path, mode: str) -> Iterable[Row]:
    import torch
    from library_step import Llama

    library = Llama(read_shape(shape), torch_dtype(mode))
    flags = ["--device=cuda", *STEP_MODES[mode]]

    def library_ms(batch: int, new: int, context: int) -> float:
        milliseconds = library.seconds(batch, new, context) * 1e3
        torch.cuda.empty_cache()
        return milliseconds

    for batch, length in DECODE_LOADS:
        context = length + 64  # the mean over 128 new tokens
        theirs = library_ms(batch, 1, context)
        [ours] = tessera_bench(build, shape, str(batch), (length, 128), *flags)
        yield f"Decode, batch {batch}, context {context:,}", theirs, ours["decode_step_ms"]
    for batch, length in PREFILL_LOADS:
        theirs = library_ms(batch, length, length)
        runs = tessera_bench(build, shape, ",".join([str(batch)] * 5), (length, 1), *flags)
        yield f"Prefill, {batch} × {length:,}", theirs, statistics.median(run["first_token_ms"] for run in runs)


@functools.cache
def cublas_us(rows: int, mode: str) -> float:
    from gpu_ceilings import gemm_seconds

    return sum(gemm_seconds(rows, *shape, torch_dtype(mode)) for shape in LLAMA_8B_LINEARS.values()) * 1e6


def gemm_rows(build: Path, mode: str) -> Iterable[Row]:
    counts = (1, 16, 64, 256, 1024, 4096)
    shapes = ",".join(f"{outputs}x{inputs}" for outputs, inputs in LLAMA_8B_LINEARS.values())
    runs = json_lines(build / "kernel_bench", "gemm", mode, ",".join(map(str, counts)), shapes)
    if not all(run["correct"] for run in runs):
        raise SystemExit(f"error: a {mode} GEMM gave a wrong result")
    for rows in counts:
        yield f"M = {rows:,}", cublas_us(rows, GEMM_PEERS[mode]), sum(run["us"] for run in runs if run["rows"] == rows)


def attention_us(build: Path, shape: tuple[int, int, int], heads: tuple[int, int, int], *cache: str) -> float:
    [run] = json_lines(build / "attention_bench", "x".join(map(str, shape)), "x".join(map(str, heads)), *cache)
    return float(run["us"])


def attention_rows(build: Path) -> Iterable[Row]:
    from gpu_ceilings import attention_seconds

    prefills = [(64, 128, 128), (8, 2048, 2048), (2, 8192, 8192), (1, 32768, 32768)]
    cases = [(shape, LLAMA_8B_HEADS) for shape in prefills + DECODES] + [
        (shape, (16, 8, 256)) for shape in prefills[1:3]
    ]
    for (batch, queries, keys), heads in cases:
        name = f"{'Prefill' if queries > 1 else 'Decode'}, {batch} × {keys:,}, head size {heads[2]}"
        theirs = attention_seconds(batch, queries, keys, heads) * 1e6
        yield name, theirs, attention_us(build, (batch, queries, keys), heads)


def cache_rows(build: Path, bytes_per_second: float) -> Iterable[Row]:
    """Decode attention beside the time that reading its keys and values takes."""
    _, num_kv, size = LLAMA_8B_HEADS
    for (batch, queries, keys), (cache, row_bytes) in itertools.product(
        DECODES, (("bf16", 2 * size), ("fp8", size), ("int8", size + 4))
    ):
        reading = 2 * batch * keys * num_kv * row_bytes / bytes_per_second * 1e6
        yield (
            f"{batch} × {keys:,}, {cache}",
            reading,
            attention_us(build, (batch, queries, keys), LLAMA_8B_HEADS, cache),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BENCH.parent / "build", help="holds tessera and the benches")
    parser.add_argument("--shape", type=Path, action="append", help="a folder with a Llama config.json; repeatable")
    parser.add_argument("--only", choices=["steps", "gemm", "attention"], action="append", help="repeatable")
    parser.add_argument("--mode", choices=GEMM_PEERS, action="append", help="repeatable; steps run in bf16 and fp8")
    parser.add_argument("--llama-cpp", type=Path, help="run compare_cpu.py instead, with the same arguments")
    options = parser.parse_known_args()[0]

    if options.llama_cpp:
        from compare_cpu import main as compare_on_cpu

        return compare_on_cpu()
    parser.parse_args()  # refuses the flags that only the CPU comparison knows

    import torch

    if not torch.cuda.is_available():
        raise SystemExit("error: PyTorch finds no GPU. For the CPU comparison, pass --llama-cpp.")
    from gpu_ceilings import read_bytes_per_second

    bandwidth = read_bytes_per_second()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {bandwidth / 1e12:.2f} TB/s read")
    parts, modes = options.only or ["steps", "gemm", "attention"], options.mode or list(GEMM_PEERS)
    if "steps" in parts:
        for shape, mode in itertools.product(options.shape or STEP_SHAPES, STEP_MODES):
            if mode in modes:
                print_table(f"{shape.name}, {mode}, ms", "Library step", step_rows(options.build, shape, mode))
    if "gemm" in parts:
        for mode in modes:
            peer = f"cuBLAS {GEMM_PEERS[mode]}"
            print_table(f"The 8B model's four GEMMs, {mode}, µs", peer, gemm_rows(options.build, mode))
    if "attention" in parts:
        print_table("Attention, µs", "cuDNN or flash", attention_rows(options.build))
        print_table("Decode attention, µs", "Reading the cache", cache_rows(options.build, bandwidth))


if __name__ == "__main__":
    main()
