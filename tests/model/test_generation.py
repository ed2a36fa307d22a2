"""Families that ask something of the scheduler, through the whole engine: freed pages, chunks and prefix hits."""

import json
import subprocess

import chatglm_oracle
import pytest
import torch
import transformers
from variants import VARIANTS, write_checkpoint

torch.set_num_threads(1)

TOKENS = torch.randint(1, 333, [150], generator=torch.Generator().manual_seed(0)).tolist()
# They begin alike, and run two at a time. The first outgrows LongRoPE's short context, and the third starts beyond it.
PROMPTS = [TOKENS[:length] for length in (126, 60, 150, 100)]
NUM_NEW_TOKENS = 5


def check_generation(tessera, device, folder, step_tokens, last_logits):
    dtype, page_size, tolerance = ("fp32", 16, 1e-4) if device == "cpu" else ("fp16", 64, 0.05)
    options = {"max_tokens": NUM_NEW_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    command = [tessera, "batch", folder, "-", f"--device={device}", f"--dtype={dtype}", f"--page-size={page_size}"]
    result = subprocess.run(
        [*command, "--max-batch=2", f"--max-step-tokens={step_tokens}"],
        input="".join(json.dumps({"prompt": prompt, **options}) + "\n" for prompt in PROMPTS),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for prompt, line in zip(PROMPTS, result.stdout.splitlines(), strict=True):
        [choice] = json.loads(line)["choices"]
        tokens = choice["token_ids"]
        assert len(tokens) == NUM_NEW_TOKENS
        with torch.inference_mode():
            rows = [last_logits(torch.tensor(prompt + tokens[:i]), len(prompt)) for i in range(len(tokens))]
        expected = [row.log_softmax(0)[token].item() for row, token in zip(rows, tokens, strict=True)]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=tolerance), len(prompt)


@pytest.mark.parametrize("name", ["gemma3-multimodal", "mixtral", "phi3-longrope"])
def test_each_token_is_scored_as_by_a_fresh_pass_of_transformers(name, device, tessera, tmp_path):
    write_checkpoint(VARIANTS[name], tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    check_generation(tessera, device, tmp_path, 40, lambda ids, _: model(ids[None], use_cache=False).logits[0, -1])


def test_a_prompt_with_two_positions_is_neither_split_nor_shared(device, tessera, tmp_path):
    chatglm_oracle.write_checkpoint(tmp_path)
    check_generation(
        tessera, device, tmp_path, 150, lambda ids, size: chatglm_oracle.logits(tmp_path, torch.float32, ids, size)[-1]
    )
