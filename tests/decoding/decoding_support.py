"""A model as both Tessera and transformers run it, and what it means for the two to agree."""

import json
import subprocess
from dataclasses import dataclass

import pytest
import torch
import transformers

# PyTorch's threads spin while they wait for each other, which takes minutes on a busy machine.
torch.set_num_threads(1)

VOCABULARY = 96
TEXTS = ["The river rose, and the river rose, and", "Q: Name a colour.\nA:"]


@dataclass
class Subject:
    program: object
    name: str
    device: str
    model: transformers.PreTrainedModel
    prompts: list[list[int]]
    frequent_ids: list[int]  # as stop tokens, they end answers at many lengths

    @property
    def is_exact(self):
        """A GPU is tested in fp16, so there a close race may go either way."""
        return self.device == "cpu"

    @property
    def tolerance(self):
        """Of one log-probability."""
        return 2e-4 if self.is_exact else 0.05

    @property
    def end_ids(self):
        ids = self.model.generation_config.eos_token_id
        return ids if isinstance(ids, list) else [ids]

    def batch(self, requests, *flags):
        """Each request's choices, from one process."""
        dtype = "fp32" if self.is_exact else "fp16"
        command = [self.program, "batch", self.name, "-", f"--device={self.device}", f"--dtype={dtype}"]
        result = subprocess.run(
            [*command, "--max-context=128", *flags],
            input="".join(json.dumps({"temperature": 0} | request) + "\n" for request in requests),
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        return [json.loads(line)["choices"] for line in result.stdout.split("\n")[:-1]]

    def generate(self, prompt, model=None, **options):
        ids = torch.tensor([prompt])
        options = {"do_sample": False, "pad_token_id": 0, "output_scores": True, "output_logits": True} | options
        return (model or self.model).generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, **options
        )

    def check_greedy(self, choice, expected):
        """The choice has the tokens and the raw log-probabilities of what `generate` gave."""
        tokens = expected.sequences[0, -len(expected.scores) :].tolist()
        count = len(tokens)
        if not self.is_exact:
            leads = [-scores[0].topk(2).values.diff().item() for scores in expected.scores]
            count = next((i for i, lead in enumerate(leads) if lead < self.tolerance), count)
        if count == len(tokens):
            assert choice["token_ids"] == tokens
        assert choice["token_ids"][:count] == tokens[:count]
        logprobs = [row[0].log_softmax(-1)[token].item() for row, token in zip(expected.logits, tokens, strict=True)]
        assert choice["logprobs"]["token_logprobs"][:count] == pytest.approx(logprobs[:count], abs=self.tolerance)


def tiny_subject(program, family, device, folder):
    torch.manual_seed(5)
    common = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2}
    if family == "gpt2":
        config = transformers.GPT2Config(n_embd=128, n_layer=2, n_head=2, n_positions=128, **common)
    else:
        sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
        config = transformers.LlamaConfig(num_hidden_layers=2, max_position_embeddings=128, **sizes, **common)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    # One is longer than a page, so that beams share a whole page and part of another.
    prompts = [torch.randint(3, VOCABULARY, (length,)).tolist() for length in (70, 4)]
    return Subject(program, str(folder), device, model, prompts, list(range(10, 22)))


def published_subject(program, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    marks = [tokenizer.encode(mark)[0] for mark in ".,\n"]
    return Subject(program, name, "cpu", model, [tokenizer.encode(text) for text in TEXTS], marks)
