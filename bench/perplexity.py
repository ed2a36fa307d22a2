#!/usr/bin/env python3
"""Prints a Markdown table of a model's perplexity in each quantization mode, beside llmcompressor's AWQ and GPTQ.

Tessera scores every row, and both tools calibrate on the same windows. docs/quantization.md has the results.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path

CALIBRATION_CONTEXT = 512
GROUPS = ["--group-size", "64"]

# A row's name, the options of `tessera quantize` (or a method of llmcompressor), and those of the engine.
ROWS: list[tuple[str, list[str] | str, list[str]]] = [
    ("bf16", [], []),
    ("`fp8`", [], ["--quantize", "fp8"]),
    ("`w8a16`", [], ["--quantize", "w8a16", *GROUPS]),
    ("`int8`, round-to-nearest", [], ["--quantize", "int8"]),
    ("`int8`, SmoothQuant", ["--to", "int8", "--method", "smoothquant"], []),
    ("`int8`, SmoothQuant, static inputs", ["--to", "int8", "--method", "smoothquant", "--static-inputs"], []),
    ("FP8 cache", [], ["--kv-dtype", "fp8"]),
    ("INT8 cache", [], ["--kv-dtype", "int8"]),
    ("`w4a16`, round-to-nearest", [], ["--quantize", "w4a16", *GROUPS]),
    ("`w4a16`, AWQ", ["--to", "w4a16", *GROUPS, "--method", "awq"], []),
    ("`w4a16`, llmcompressor's AWQ", "awq", []),
    ("`w4a16`, GPTQ", ["--to", "w4a16", *GROUPS, "--method", "gptq"], []),
    ("`w4a16`, llmcompressor's GPTQ", "gptq", []),
]


def output_of(*command: object) -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(f"error: {command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def run_llmcompressor(method: str, out: Path, arguments: argparse.Namespace) -> None:
    """With its own defaults, but for the format: 4 bits in groups of 64, with zero points."""
    import torch
    import transformers
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier

    if not torch.cuda.is_available():
        # Its AWQ pins memory for a GPU even where there is none.
        torch.Tensor.pin_memory = lambda tensor: tensor
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    opening = tokenizer.encode("")
    ids = tokenizer.encode(arguments.calibration.read_text("utf-8-sig"), add_special_tokens=False)
    step = CALIBRATION_CONTEXT - len(opening)
    windows = [opening + ids[first : first + step] for first in range(0, len(ids), step)]
    count = min(len(windows), arguments.calibration_tokens // CALIBRATION_CONTEXT)
    chosen = [windows[index * len(windows) // count] for index in range(count)]
    dataset = Dataset.from_dict({"input_ids": chosen, "attention_mask": [[1] * len(window) for window in chosen]})

    scheme = preset_name_to_scheme("W4A16_ASYM", ["Linear"])
    scheme.weights.group_size = int(GROUPS[1])
    options = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    recipe = [GPTQModifier(**options)] if method == "gptq" else [AWQModifier(), QuantizationModifier(**options)]
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype="auto")
    oneshot(model=model, processor=tokenizer, dataset=dataset, recipe=recipe, num_calibration_samples=count)
    model.save_pretrained(out, save_compressed=True)
    tokenizer.save_pretrained(out)


def checkpoint_for(recipe: list[str] | str, work: Path, arguments: argparse.Namespace) -> Path | str:
    if not recipe:
        return str(arguments.model)
    name = f"llmcompressor-{recipe}" if isinstance(recipe, str) else "".join(recipe).strip("-")
    out = work / f"{name}-{arguments.calibration_tokens}"
    if out.exists():
        return out
    if isinstance(recipe, str):
        run_llmcompressor(recipe, out, arguments)
    else:
        text = ["--calibration", arguments.calibration, "--calibration-tokens", arguments.calibration_tokens]
        output_of(arguments.tessera, "quantize", arguments.model, out, *recipe, *text, "--context", CALIBRATION_CONTEXT)
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the text to score")
    parser.add_argument("calibration", type=Path, help="another text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tessera", type=Path, default=Path(__file__).resolve().parent.parent / "build/tessera")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--context", type=int, default=512, help="of scoring")
    parser.add_argument("--calibration-tokens", type=int, default=32768)
    parser.add_argument("--rows", default="", help="a regular expression that the names of the rows to run match")
    parser.add_argument("--keep", type=Path, help="a folder that keeps one model's checkpoints for the next run")
    arguments = parser.parse_args()

    print("| Mode | Perplexity | Against the first row |\n|---|--:|--:|", flush=True)
    first = None
    with tempfile.TemporaryDirectory() as scratch:
        for name, recipe, flags in ROWS:
            if not re.search(arguments.rows, name):
                continue
            model = checkpoint_for(recipe, arguments.keep or Path(scratch), arguments)
            options = ["--json", "--context", arguments.context, "--device", arguments.device, *flags]
            options += ["--kv-tokens", 32 * arguments.context]
            value = json.loads(output_of(arguments.tessera, "perplexity", model, arguments.text, *options))[
                "perplexity"
            ]
            first = first or value
            print(f"| {name} | {value:.2f} | {value / first - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
