#!/usr/bin/env python3
"""Holds the engine to transformers on the workloads that compare.py times, so that the same kernels and plans run.

Each shape keeps its widths but has two layers. The measure is the RMS error of sampled tokens' log-probabilities
against transformers in fp32. It may be 1.5 times that of transformers in bf16, rounded to FP8 where Tessera is.
"""

import argparse
import copy
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from compare import BENCH, DECODE_LOADS, PREFILL_LOADS, STEP_MODES, STEP_SHAPES

NEW_TOKENS = 96
CHECKED_SEQUENCES = 4  # of a batch
MOST_ERROR = 1.5
STEP_LOADS = sorted({*DECODE_LOADS, *PREFILL_LOADS})
# The flags, and the batches and prompt lengths, of each mode. The last is that of most published figures.
MODES = {
    **{mode: (flags, STEP_LOADS) for mode, flags in STEP_MODES.items()},
    "fp8 cache": (["--quantize=fp8", "--kv-dtype=fp8", "--max-batch=1024"], [(1024, 128), (64, 2048)]),
}


def through_fp8(x: torch.Tensor) -> torch.Tensor:
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return ((x / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


def rounded_to_fp8(model: Any, cache_too: bool) -> Any:
    model = copy.deepcopy(model)
    for name, module in model.model.layers.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = through_fp8(module.weight.data)
            module.register_forward_pre_hook(lambda _, inputs: through_fp8(inputs[0]))
        if cache_too and name.endswith(("k_proj", "v_proj")):
            module.register_forward_hook(lambda _, __, out: out.to(torch.float8_e4m3fn).to(out.dtype))
    return model


def log_probabilities(model: Any, prompts: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
    tokens = torch.cat([prompts, answers], 1).to(model.device)
    logits = model(tokens[:, :-1], logits_to_keep=NEW_TOKENS).logits
    return torch.log_softmax(logits.float(), -1).gather(-1, tokens[:, -NEW_TOKENS:, None])[..., 0].cpu()


def sample(engine: "subprocess.Popen[str]", prompts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens that Tessera samples after each prompt, and their log-probabilities."""
    assert engine.stdin and engine.stdout
    options = {"max_tokens": NEW_TOKENS, "temperature": 1, "seed": 0, "ignore_eos": True, "logprobs": 0}
    print(json.dumps({"prompt": prompts.tolist(), **options}), file=engine.stdin, flush=True)
    response = engine.stdout.readline()
    choices = json.loads(response or "{}").get("choices")
    if not choices:
        raise SystemExit(f"error: tessera batch answered {response!r}")
    return (
        torch.tensor([choice["token_ids"] for choice in choices]),
        torch.tensor([choice["logprobs"]["token_logprobs"] for choice in choices]),
    )


@torch.no_grad()
def worst_error(build: Path, shape: Path, device: str) -> float:
    """Over the modes and workloads, as a multiple of transformers' own."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(shape, num_hidden_layers=2)
    with torch.device(device):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    exact = copy.deepcopy(model).float()
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for mode, (flags, loads) in MODES.items():
            peer = model if mode == "bf16" else rounded_to_fp8(model, cache_too=mode == "fp8 cache")
            command = [str(build / "tessera"), "batch", folder, "-", f"--device={device}", "--kv-tokens=270000", *flags]
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as engine:
                for batch, length in loads:
                    prompts = torch.randint(config.vocab_size, (batch, length))
                    answers, ours = sample(engine, prompts)
                    checked = torch.linspace(0, batch - 1, min(batch, CHECKED_SEQUENCES)).long()
                    truth, theirs = (
                        log_probabilities(each, prompts[checked], answers[checked]) for each in (exact, peer)
                    )
                    errors.append((ours[checked] - truth).norm() / (theirs - truth).norm())
                    print(f"{shape.name}, {mode}, {batch} × {length}: {errors[-1]:.2f}", flush=True)
    return float(torch.stack(errors).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BENCH.parent / "build", help="holds tessera")
    parser.add_argument("--shape", type=Path, action="append", help="a folder with a Llama config.json; repeatable")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    for shape in options.shape or STEP_SHAPES:
        if not (error := worst_error(options.build, shape, options.device)) <= MOST_ERROR:
            raise SystemExit(f"error: on {shape.name}, Tessera's error is {error:.2f} times transformers' own")


if __name__ == "__main__":
    main()
