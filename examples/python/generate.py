"""Continues a batch of prompts. Usage: generate.py [MODEL]"""

import sys

from tessera import LLM, SamplingParams

llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
prompts = ["The capital of France is", "One, two, three,"]

for result in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=12)):
    print(f"{result.prompt!r} -> {result.outputs[0].text!r}")
