"""Published models, from a hub id to the last token, against transformers' greedy decoding."""

import json
import subprocess

import pytest
import torch
import transformers

# PyTorch's threads spin while they wait for each other, which takes minutes on a busy machine.
torch.set_num_threads(1)

NEW_TOKENS = 64
PROMPTS = [
    "The",
    "The capital of Australia is",
    "Once upon a time, in a lighthouse at the edge of the map,",
    "def merge_sorted(left, right):\n    ",
    "SELECT name, COUNT(*) FROM orders",
    "17 * 23 =",
    "1, 1, 2, 3, 5, 8, 13,",
    '{"city": "Lisbon", "population":',
    "Le chat dort sur le canapé parce que",
    "Übersetze ins Englische: Der Zug hat Verspätung.",
    "今天的天气很好，我们去",
    "Привет! Как дела?",
    "I love llamas 🦙🦙 because",
    "  leading spaces\tand a tab\r\nand a second line",
    "Q: Why is the sky blue?\nA:",
    "Write a haiku about compilers.",
    "Dear hiring manager,\n\nI am writing to",
    "<html><head><title>",
    "BREAKING: SCIENTISTS DISCOVER",
    "Summarise this log. " + " ".join(f"On day {day} the river rose by {day * 3} cm." for day in range(1, 7)),
]


@pytest.mark.hub
@pytest.mark.parametrize(
    "model_id",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        pytest.param("EleutherAI/pythia-70m", marks=pytest.mark.acceptance),
    ],
)
def test_greedy_tokens_in_fp32_are_those_of_transformers(model_id, tessera):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    requests, prompts = [], []
    for index, text in enumerate(PROMPTS):
        if tokenizer.chat_template and index % 2:
            messages = [{"role": "user", "content": text}]
            requests.append({"messages": messages})
            prompts.append(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
        else:
            requests.append({"prompt": text})
            prompts.append(tokenizer(text)["input_ids"])

    options = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    result = subprocess.run(
        [tessera, "batch", model_id, "-", "--device", "cpu", "--dtype", "fp32"],
        input="".join(json.dumps(request | options) + "\n" for request in requests).encode(),
        capture_output=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr.decode()
    responses = [json.loads(line) for line in result.stdout.splitlines()]
    assert [response["prompt_token_ids"] for response in responses] == prompts

    model = transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    padded = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
    expected = model.generate(**padded, do_sample=False, max_new_tokens=NEW_TOKENS, pad_token_id=tokenizer.pad_token_id)
    assert [response["choices"][0]["token_ids"] for response in responses] == expected[:, -NEW_TOKENS:].tolist()
