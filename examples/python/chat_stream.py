"""Prints an answer as it is written, then asks for it again as JSON. Usage: chat_stream.py [MODEL]"""

import json
import sys

from tessera import LLM

llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
messages = [{"role": "user", "content": "What is the capital of France?"}]

for chunk in llm.stream(messages, temperature=0, max_tokens=16):
    print(chunk.text, end="", flush=True)
print()

schema = {"type": "object", "properties": {"capital": {"type": "string"}}, "required": ["capital"]}
[result] = llm.chat(messages, temperature=0, max_tokens=16, structured_outputs={"json": schema})
print(json.loads(result.text))
