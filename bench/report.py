#!/usr/bin/env python3
"""Checks and times Tessera on this GPU, then rewrites the tables and the chart of docs/performance.md.

The figures are kept in bench/results.json. Those that were published for another card stay as they are, and an H200
measures only its own.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import compare
import published
from compare import BENCH, STEP_MODES, STEP_SHAPES, Row
from report_pages import Results, chart, with_tables

RESULTS = BENCH / "results.json"
PAGE = BENCH.parent / "docs/performance.md"
CHART = BENCH.parent / "docs/performance.svg"
TEST_SHARDS = 10


def check(build: Path) -> None:
    """Holds every kernel to float64 and the whole engine to transformers."""
    shards = [
        (
            [build / "ops_test", "--gtest_filter=*cuda*"],
            {"GTEST_TOTAL_SHARDS": f"{TEST_SHARDS}", "GTEST_SHARD_INDEX": f"{i}"},
        )
        for i in range(TEST_SHARDS)
    ]

    def run(command: list[object], variables: dict[str, str]) -> None:
        result = subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)
        if result.returncode != 0:
            raise SystemExit(f"error: a check failed, so nothing was timed:\n{(result.stdout + result.stderr)[-3000:]}")
        print(result.stdout.splitlines()[-1], flush=True)

    with ThreadPoolExecutor(TEST_SHARDS + 1) as pool:
        steps = pool.submit(run, [sys.executable, BENCH / "check_steps.py", "--build", build], {})
        for each in [steps, *(pool.submit(run, [*command], variables) for command, variables in shards)]:
            each.result()


def deterministic_rows(build: Path) -> Iterator[Row]:
    for batch in (1, 256):
        plain, exact = (
            compare.tessera_bench(build, STEP_SHAPES[0], str(batch), (128, 128), *flags)[0]
            for flags in ([], ["--deterministic"])
        )
        yield (
            f"Batch {batch}",
            batch * 128e3 / plain["output_tokens_per_s"],
            batch * 128e3 / exact["output_tokens_per_s"],
        )


def tables(build: Path, card: str) -> Iterator[tuple[str, Iterable[Row]]]:
    """Each is measured as it is read. Those that need the whole card come before PyTorch takes some of it."""
    yield f"published {card}", published.rows(build, card)
    if card != "H100":
        return
    from gpu_ceilings import read_bytes_per_second
    from load_time import start_seconds

    yield "deterministic", deterministic_rows(build)
    for shape in STEP_SHAPES:
        for mode in STEP_MODES:
            yield f"steps {shape.name} {mode}", compare.step_rows(build, shape, mode)
    for mode in compare.GEMM_PEERS:
        yield f"gemm {mode}", compare.gemm_rows(build, mode)
    yield "attention", compare.attention_rows(build)
    yield "cache", compare.cache_rows(build, read_bytes_per_second())
    yield "start", [("Llama 3.1 8B, bf16", *start_seconds(build, STEP_SHAPES[0], []))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--build", type=Path, default=BENCH.parent / "build", help="holds tessera, ops_test and the benches"
    )
    parser.add_argument("--redraw", action="store_true", help="measure nothing, and use the figures that are kept")
    options = parser.parse_args()
    results: Results = json.loads(RESULTS.read_text())
    if not options.redraw:
        card = published.card()
        check(options.build)
        for name, rows in tables(options.build, card):
            results[name] = [(row, float(f"{theirs:.5g}"), float(f"{ours:.5g}")) for row, theirs, ours in rows]
            print(name, json.dumps(results[name], ensure_ascii=False), flush=True)
        lines = (f"  {json.dumps(name)}: {json.dumps(rows, ensure_ascii=False)}" for name, rows in results.items())
        RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    PAGE.write_text(with_tables(PAGE.read_text(), results))
    CHART.write_text(chart(results))


if __name__ == "__main__":
    main()
