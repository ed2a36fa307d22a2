#!/usr/bin/env python3
"""Runs Tessera on the CPU beside llama.cpp and tokenizers, and prints Markdown tables. docs/performance.md has them.

Runs alternate, and the median counts. A ratio is the baseline's time over Tessera's: above 1, Tessera is faster.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from compare import BENCH, json_lines, read_shape, tessera_bench
from numpy.typing import NDArray
from random_gguf import write_random_gguf

PEERS = {"bf16": "F16", "int8": "Q8_0", "w4a16": "Q4_0"}
# With these and `--load-mode none`, llama.cpp's weights lie in huge pages, as Tessera's do. It decodes up to a quarter
# faster than by default.
PEER_ENVIRONMENT = ["GLIBC_TUNABLES=glibc.malloc.hugetlb=1", "OMP_PROC_BIND=true"]


class Load(NamedTuple):
    title: str
    batch: int
    prompt_tokens: int
    new_tokens: int


LOADS = {
    "decode": Load("Decode, batch 1", 1, 4, 32),
    "batch": Load("Decode, batch 16", 16, 2, 16),
    "prefill": Load("Prefill, 1 × 512", 1, 512, 1),
    "context": Load("Decode, context 4,096", 1, 4096, 64),
}
OTHER_ROWS = ["memory", "first-token", "tokenizer"]


def medians(repeats: int, *measures: Callable[[], float]) -> list[float]:
    runs = [[measure() for measure in measures] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*runs, strict=True)]


def seconds_of(action: Callable[[], object]) -> float:
    started_at = time.perf_counter()
    action()
    return time.perf_counter() - started_at


@functools.cache
def gigabyte() -> NDArray[np.int64]:
    return np.arange(10**9 // 8)


def reading_ms_per_gb(threads: int) -> float:
    """Each thread reads a part of its own."""
    parts = np.array_split(gigabyte(), threads)
    with ThreadPoolExecutor(threads) as pool:
        return 1e3 * statistics.median(seconds_of(lambda: list(pool.map(np.max, parts))) for _ in range(7))


def folder_of(model: str) -> Path:
    """A downloaded model's folder, so that no row waits for the hub."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))


class Comparison:
    def __init__(self, options: argparse.Namespace, work: Path) -> None:
        self.options = options
        self.work = work
        self.tessera = options.build / "tessera"

    def flags(self, mode: str) -> list[str]:
        return ["--device=cpu", f"--threads={self.options.threads}"] + ["--quantize", mode] * (mode != "bf16")

    def shrunk(self, shape: Path) -> Path:
        config = read_shape(shape)
        for key in ("num_hidden_layers", "vocab_size"):
            config[key] = max(config[key] // self.options.shrink, 1)
        folder = self.work / shape.name
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config | {"bos_token_id": 0, "eos_token_id": 0}))
        return folder

    def used_bytes(self, model: object, mode: str, tokens: int) -> float:
        """Of the weights, and of the pages that hold so many tokens."""
        [plan] = json_lines(self.tessera, "info", model, "--json", "--dtype=bf16", *self.flags(mode))
        tokens += -tokens % plan["page_size"]
        return float(plan["weight_bytes"] + plan["kv_bytes"] * tokens / plan["kv_tokens"])

    def step_ms(self, shape: Path, gguf: Path, mode: str, load: Load) -> list[float]:
        """llama.cpp's time, Tessera's and, where memory is the limit, that of reading 1 GB, which drifts."""
        _, batch, length, new = load
        threads = self.options.threads

        def theirs() -> float:
            # Tessera warms up on the same load. llama.cpp runs a short one twice, and the second counts.
            batches = f"{batch},{batch}" if length < 512 else batch
            command = ["env", *PEER_ENVIRONMENT, self.options.llama_cpp / "llama-batched-bench", "-m", gguf]
            command += ["--load-mode", "none", "-t", threads, "-tb", threads, "-c", batch * (length + 256)]
            run = json_lines(*command, "-npl", batches, "-npp", length, "-ntg", new, "--output-format", "jsonl")[-1]
            return float(1e3 * (run["t_tg"] / new if new > 1 else run["t_pp"]))

        def ours() -> float:
            [run] = tessera_bench(self.options.build, shape, str(batch), (length, new), *self.flags(mode))
            return float(run["decode_step_ms" if new > 1 else "first_token_ms"])

        reading = [lambda: reading_ms_per_gb(threads)] if batch == 1 and new > 1 else []
        return medians(self.options.repeats, theirs, ours, *reading)

    def print_steps(self, shape: Path, mode: str, loads: list[Load]) -> None:
        gguf = self.work / "random.gguf"
        write_random_gguf(read_shape(shape), PEERS[mode], gguf)
        title = f"{shape.name}, {mode}, {self.options.threads} threads, ms"
        print(f"\n| {title} | llama.cpp {PEERS[mode]} | Tessera | Ratio | Of the read bandwidth |")
        print("|---|--:|--:|--:|--:|")
        for load in loads:
            theirs, ours, *ms_per_gb = self.step_ms(shape, gguf, mode, load)
            gb_per_s = self.used_bytes(shape, mode, load.prompt_tokens) / ours / 1e6
            reading = "".join(f"{gb_per_s * ms / 1e3:.0%} of {1e3 / ms:.0f} GB/s" for ms in ms_per_gb)
            print(f"| {load.title} | {theirs:.4g} | {ours:.4g} | {theirs / ours:.2f} | {reading} |", flush=True)

    def print_memory(self, shapes: list[Path], modes: list[str]) -> None:
        prompt_tokens, new_tokens = 256, 8
        print("\n| Memory, MB | Weights and KV pages in use | Peak | Peak over them |\n|---|--:|--:|--:|")
        name = Path(self.options.model).name
        for title, model in [*((shape.name, shape) for shape in shapes), (name, folder_of(self.options.model))]:
            for mode in modes:
                command = [self.tessera, "bench", model, "--dtype=bf16", "--batch=1", *self.flags(mode)]
                command += [f"--input-len={prompt_tokens}", f"--output-len={new_tokens}"]
                process = subprocess.Popen(
                    command + ["--random-weights"] * (model in shapes),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
                _, status, usage = os.wait4(process.pid, 0)
                if status != 0:
                    raise SystemExit(f"error: tessera bench failed on {model}")
                # The prefix cache keeps the pages of the warm-up.
                used, peak = self.used_bytes(model, mode, 2 * (prompt_tokens + new_tokens)), usage.ru_maxrss * 1024
                print(f"| {title}, {mode} | {used / 1e6:.0f} | {peak / 1e6:.0f} | {peak / used:.2f} |", flush=True)

    def print_first_token(self, modes: list[str]) -> None:
        folder = folder_of(self.options.model)

        def seconds(mode: str) -> float:
            command = [self.tessera, "run", folder, "Why is the sky blue?", "--max-tokens=1"]
            pipe = subprocess.PIPE
            started_at = time.perf_counter()
            with subprocess.Popen(command + self.flags(mode), stdout=pipe, stderr=pipe) as process:
                assert process.stdout
                first_byte, waited = process.stdout.read(1), time.perf_counter() - started_at
                notes = process.communicate()[1]
            if not first_byte:
                raise SystemExit(notes.decode())
            return waited

        print(f"\n| {Path(self.options.model).name} | From the start to a first token, s |\n|---|--:|")
        for mode in modes:
            print(f"| {mode} | {statistics.median(seconds(mode) for _ in range(self.options.repeats)):.2f} |")

    def tokenizing_ms(self, folder: Path, text: str) -> list[float]:
        """Tessera's time includes reading and writing JSON, but not its start, which an empty prompt measures."""
        from tokenizers import Tokenizer

        peer = Tokenizer.from_file(str(folder / "tokenizer.json"))

        def tokenize(prompt: str) -> Callable[[], bytes]:
            request = json.dumps({"prompt": prompt}).encode()
            return lambda: subprocess.check_output([self.tessera, "tokenize", folder], input=request)

        def theirs() -> list[int]:
            return list(peer.encode_batch_fast([text])[0].ids)

        ours, start = tokenize(text), tokenize(".")
        if json.loads(ours())["tokens"] != theirs():
            raise SystemExit(f"error: the tokenizers disagree on {folder}")
        return medians(
            self.options.repeats, lambda: 1e3 * seconds_of(theirs), lambda: 1e3 * (seconds_of(ours) - seconds_of(start))
        )

    def print_tokenizers(self) -> None:
        from pydoc_data.topics import topics

        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        text = self.options.text.read_text("utf-8-sig") if self.options.text else "".join(topics.values())
        text = (text * (10**6 // len(text) + 1))[: 10**6]
        print("\n| 1 MB of text on one thread, ms | tokenizers | Tessera | Ratio |\n|---|--:|--:|--:|")
        for model in self.options.tokenizer or [self.options.model]:
            theirs, ours = self.tokenizing_ms(folder_of(model), text)
            print(f"| {Path(model).name} | {theirs:.4g} | {ours:.4g} | {theirs / ours:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BENCH.parent / "build", help="holds tessera")
    parser.add_argument("--llama-cpp", type=Path, help="holds llama-batched-bench")
    parser.add_argument("--shape", type=Path, action="append", help="a folder with a Llama config.json; repeatable")
    parser.add_argument("--shrink", type=int, default=1, help="divides the layers and the vocabulary of each shape")
    parser.add_argument("--row", choices=[*LOADS, *OTHER_ROWS], action="append", help="repeatable")
    parser.add_argument("--mode", choices=PEERS, action="append", help="repeatable")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3, help="of each row")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the rows with no llama.cpp")
    parser.add_argument("--tokenizer", action="append", help="a model whose tokenizer is timed instead; repeatable")
    parser.add_argument("--text", type=Path, help="repeated to 1 MB; by default, Python's language reference")
    options = parser.parse_args()
    rows, modes = options.row or [*LOADS, *OTHER_ROWS], options.mode or list(PEERS)
    loads = [LOADS[row] for row in rows if row in LOADS]
    if loads and not options.llama_cpp:
        parser.error(f"--llama-cpp is needed for every row but {', '.join(OTHER_ROWS)}")
    if min(options.shrink, options.threads, options.repeats) < 1:
        parser.error("--shrink, --threads and --repeats must be at least 1")

    with tempfile.TemporaryDirectory() as work:
        comparison = Comparison(options, Path(work))
        shapes = [comparison.shrunk(shape) for shape in options.shape or [BENCH / "shapes/llama-3.2-1b"]]
        # A child's peak counts this process's so far, which the other rows raise.
        if "memory" in rows:
            comparison.print_memory(shapes, modes)
        for shape in shapes:
            for mode in modes if loads else []:
                comparison.print_steps(shape, mode, loads)
        if "first-token" in rows:
            comparison.print_first_token(modes)
        if "tokenizer" in rows:
            comparison.print_tokenizers()


if __name__ == "__main__":
    main()
