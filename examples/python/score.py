"""Ranks sentences by the model's raw logits, without generating. Usage: score.py [MODEL]"""

import sys

import numpy as np

from tessera import LLM

llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
sentences = ["The sun rises in the east.", "The sun rises in the spoon.", "The rises sun east the in."]

scores = []
for result in llm.generate(sentences, max_tokens=1, context_logits=True):
    logits = result.prompt_logits[:-1]  # torch.from_dlpack() would share this memory
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    scores.append(logprobs[np.arange(len(logits)), result.prompt_token_ids[1:]].sum())
    print(f"{scores[-1]:7.2f}  {result.prompt}")
print("Likeliest:", sentences[np.argmax(scores)])
